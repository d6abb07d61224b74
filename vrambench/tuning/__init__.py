"""The fewest trial runs that find a job's largest setting. The replay scores `policy` as it stands."""
