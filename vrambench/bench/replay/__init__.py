"""The budgeted decision replay: which candidates does a rule approve after paying for a few screens?

`design` names the runs, `cases` gathers them, `rules` pay for screens and decide, and `scores` judges the
decisions against the hidden seeds. `panels` makes larger cases, `policies` holds the rules that choose their
own order, and `curves` scores any rule on any panel.
"""
