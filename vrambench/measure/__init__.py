"""Running a job and recording its memory."""
