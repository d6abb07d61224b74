"""Tables of runs: loading, importing and labelling."""
