"""The tracks on field records: each source is forecast from the records of all the others."""
