"""The settings that tell jobs apart, as one flat row."""

from typing import Any

from vrambench.spec import Job

_TRAINER = ("algorithm", "lora_rank", "micro_batch", "batch_size", "param_offload")


def job_summary(job: Job) -> dict[str, Any]:
    """Columns to filter and group by; the job itself says everything."""
    return {
        "framework": job.framework,
        "model": job.model.name,
        "gpu": job.device.name,
        "gpus": job.gpus,
        "capacity_mib": job.device.capacity_mib,
        "margin_mib": job.margin_mib,
        "workload": job.lengths.workload,
        "max_prompt": job.lengths.max_prompt,
        "max_response": job.lengths.max_response,
        **{name: getattr(job.trainer, name, None) for name in _TRAINER},
        "samples": job.rollout.samples,
        "utilization": job.rollout.utilization,
        "sleep": job.rollout.sleep,
        "steps": job.schedule.steps,
    }
