"""Running a job and recording its memory.

`request.Request` says what to run. `runner.measure` runs one, and `campaign.measure_all` many, here or on
Slurm. `store` finds and loads run folders, `outcome.rebuild_outcome` judges one from its raw evidence,
and `trace.read_trace` and `stages.read_spans` give its memory and stages over time.

Nothing is imported here, because the sampler's process should start quickly and stay small.
"""
