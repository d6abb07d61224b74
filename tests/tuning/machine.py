"""A made-up machine, whose runs are the shipped forecast plus a known amount."""

import os
import time
from dataclasses import replace

from vrambench.measure.launch import job_to_run
from vrambench.measure.record import Environment, RealisedLengths, Record, StageRecord
from vrambench.measure.store import load_run, new_attempt, timestamp, write_record
from vrambench.memory.constants import shipped
from vrambench.memory.forecast import forecast_once
from vrambench.spec import Profile, Run, State, state_of_peak

SCRIPT = """
python3 -m verl.trainer.main_ppo algorithm.adv_estimator=grpo \\
    data.train_files=mine.parquet data.val_files=mine.parquet data.train_batch_size=32 \\
    data.max_prompt_length=1024 data.max_response_length=2048 \\
    actor_rollout_ref.model.path=Qwen/Qwen2.5-3B-Instruct actor_rollout_ref.model.lora_rank=64 \\
    actor_rollout_ref.model.use_remove_padding=True actor_rollout_ref.actor.ppo_mini_batch_size=32 \\
    actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu=4 \\
    actor_rollout_ref.rollout.name=vllm actor_rollout_ref.rollout.n=2 \\
    actor_rollout_ref.rollout.tensor_model_parallel_size=1 actor_rollout_ref.rollout.max_model_len=3072 \\
    actor_rollout_ref.rollout.max_num_seqs=64 actor_rollout_ref.rollout.load_format=safetensors \\
    actor_rollout_ref.rollout.layered_summon=True actor_rollout_ref.rollout.gpu_memory_utilization=0.5 \\
    actor_rollout_ref.rollout.log_prob_micro_batch_size_per_gpu=2 \\
    trainer.n_gpus_per_node=2 trainer.nnodes=1 trainer.val_before_train=False "$@"
"""


def truth(job, extra_mib):
    """The forecast on a made-up machine, whose contexts take `extra_mib` more."""
    stack = shipped().stack(job)
    values = stack.values | {"contexts": stack.values["contexts"] + extra_mib}
    return forecast_once(job, replace(shipped(), stacks={job.device.name: replace(stack, values=values)}))


def a_run(job, extra_mib=0, run_id="run"):
    result = truth(job, extra_mib)
    if result.state is State.MEMORY_FAILURE:
        return Run(run_id, job, result.state, terminal_stage=result.limiting_stage)
    stages = {stage: part.peak_mib for stage, part in result.stages.items()}
    return Run(run_id, job, result.state, observed_peak_mib=result.peak_mib, stage_peaks_mib=stages)


def store(output, job, state, **fields):
    """Write a run's folder as the runner would."""
    folder, attempt = new_attempt(output)
    now = timestamp(time.time())
    known = {"run_id": f"run-{os.urandom(8).hex()}", "request_id": "request1-0", "rehearsal": False}
    record = Record(
        **known | fields,
        state=state,
        attempt=attempt,
        job=job,
        command=("python",),
        interval_ms=10.0,
        margin_mib=2048,
        started_at=now,
        ended_at=now,
        environment=Environment("node", "Linux", "3.12", 8, 500_000, {}, {}, {}),
    )
    write_record(folder, record)
    return load_run(folder)


class Runner:
    """Stands in for the runner, on the made-up machine of `truth`."""

    def __init__(self):
        self.extra_mib, self.profile, self.breaks, self.requests = 1500, Profile(120, 400, 200), 0, []

    def outcome(self, job):
        real = job if job.lengths.forced_response else job.changed({"lengths.profile": self.profile})
        return truth(real, self.extra_mib)

    def __call__(self, request, observer):
        self.requests.append(request)
        fields = {"request_id": request.id, "steps": request.steps}
        if request.device == "cpu":
            return store(request.output, request.job, State.WITHIN_MARGIN, rehearsal=True, **fields)
        job = job_to_run(request, None)
        if self.breaks:
            self.breaks -= 1
            return store(
                request.output,
                job,
                State.UNRESOLVED,
                failure_kind="exit_status",
                reason="It broke.",
                **fields,
            )
        result = self.outcome(job)
        if result.state is State.MEMORY_FAILURE:
            died = {"failure_kind": "torch_oom", "terminal_stage": result.limiting_stage.value}
            return store(request.output, job, result.state, **died, **fields)
        return store(
            request.output,
            job,
            state_of_peak(round(result.peak_mib), job.device.capacity_mib),
            observed_peak_mib=round(result.peak_mib),
            stages={
                stage.value: StageRecord(1.0, round(part.peak_mib)) for stage, part in result.stages.items()
            },
            lengths=RealisedLengths(self.profile.mean_prompt, self.profile.mean_response, 200),
            **fields,
        )
