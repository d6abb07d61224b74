"""The fewest trial runs that find a job's largest setting.

`candidates` lists the settings, `beliefs` says what is known of each, `policy` picks the next to measure,
and `session` measures. The replay scores `policy` as it stands.
"""
