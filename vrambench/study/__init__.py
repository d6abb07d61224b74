"""Studies whose predictions are fixed before their runs.

`opening.open_study` verifies a study's folder and gives its design, runs and counts, and
`collecting.results_of` scores it. A study is made by `drafting`, then `sealing`, then `running`.
"""
