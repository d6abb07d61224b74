"""Tasks, scoring, the decision replay and the reference predictors."""
