"""The budgeted decision replay: which candidates does a rule approve after paying for a few screens?

`design` names the runs, `cases` gathers them, `rules` decide, `charging` reveals and bills the screens,
and `scores` judges the decisions against the hidden seeds. `panels` makes larger cases, `policies` holds the
rules that choose their own order, `curves` scores any rule on any panel, and `stored` keeps that result.
"""
