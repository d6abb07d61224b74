"""Running a job and recording its memory. What a framework needs is in its `frameworks` folder.

`request.Request` says what to run. `runner.measure` runs one, and `campaign.measure_all` many, here or on
Slurm. `store` finds and loads run folders, and judges one again from its raw evidence. `trace.read_trace`
and `stages.read_spans` give its memory and stages over time.

Nothing is imported here, because the sampler's process should start quickly and stay small.
"""
