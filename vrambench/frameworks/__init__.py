"""Users' files to jobs, jobs to launch arguments, and logs to diagnoses."""
