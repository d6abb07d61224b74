"""Runs whose stages were timed: the study's, the field records', and those of a user's own logs."""

import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache

from vrambench.catalog.devices import speed_of
from vrambench.dataset.field import FieldRecord, load_field
from vrambench.dataset.field_jobs import job_of
from vrambench.files.locations import bundled
from vrambench.frameworks.verl.behaviour import VERL_TIMERS
from vrambench.spec import Job, Profile, Stage
from vrambench.timing.lengths import ASSUMED_PROMPT_SHARE
from vrambench.timing.stages import sequences_of
from vrambench.timing.work import work_of

STUDY_FILE = ("releases", "timing", "rlvrambench.jsonl")
STUDY = "RLVRAMBench"
STEP = "step"
# What a fork or an agent's environment leaves as it is.
TRAINER_PASSES = (Stage.OLD_LOGPROB, Stage.CRITIC_VALUES, Stage.CRITIC_UPDATE, Stage.ACTOR_UPDATE)
_STEADY = 2  # steps: any number but one has no warm-up


@dataclass(frozen=True)
class TimedRun:
    """`job` has the real lengths. `seconds` is by stage, and under "step" for the whole, with its rewards."""

    id: str
    source: str  # runs of one source share a cluster and a code base
    job: Job
    seconds: dict[str, float] = field(hash=False)
    syncs_in_rollout: bool = False  # as verl did before it had a timer for the weight sync

    @property
    def group(self) -> str:
        """What is left out together in a test: a source, or one of the study's models."""
        return f"{STUDY}: {self.job.model.name}" if self.source.startswith(STUDY) else self.source

    def as_timed(self, stages: Mapping[Stage, float]) -> dict[str, float]:
        """A forecast's stages, under this run's timers."""
        found = {stage.value: seconds for stage, seconds in stages.items()} | {STEP: sum(stages.values())}
        if self.syncs_in_rollout:
            found[Stage.ROLLOUT] += found.get(Stage.WEIGHT_SYNC, 0)
        return {name: found[name] for name in self.seconds if name in found}


@cache
def timed_runs() -> tuple[TimedRun, ...]:
    """Every bundled run that has times, a job, real lengths and a card of known speed."""
    return (*_study_runs(), *filter(None, map(timed_record, load_field())))


def _study_runs() -> Iterator[TimedRun]:
    """A line is a job, and the seconds of each of its runs."""
    for line in bundled(*STUDY_FILE).read_text(encoding="utf-8").splitlines():
        setting = json.loads(line)
        job = Job.from_dict(setting["job"])
        for run_id, seconds in setting["runs"].items():
            yield TimedRun(run_id, f"{STUDY} on {job.device.name}", job, seconds)


def timed_record(record: FieldRecord) -> TimedRun | None:
    """A field record's times. Of a fork or an agent, only the passes over the logged tokens count."""
    if record.task != "rl" or not record.timing or "suspect" in record.flags or not (job := job_of(record)):
        return None
    seconds = logged_seconds(record.timing, Stage if record.stock else TRAINER_PASSES, whole=record.stock)
    first = record.steps == 1 and "one_step" not in record.flags
    job = job.changed({"schedule.steps": 1 if first else max(_STEADY, record.steps or 0)})
    timed = as_it_was_timed(job, record.timing, record.lengths)
    if timed is None or not seconds:
        return None
    return TimedRun(record.id, record.source, timed, seconds, "update_weights_s" not in record.timing)


def logged_seconds(
    timing: Mapping[str, float], stages: Iterable[Stage] = Stage, *, whole: bool = True
) -> dict[str, float]:
    """By stage, from a log's or a record's `timing`."""
    names = {timer: stage.value for timer, stage in VERL_TIMERS.items() if stage in set(stages)}
    names |= {STEP: STEP} if whole else {}
    return {name: timing[f"{timer}_s"] for timer, name in names.items() if timing.get(f"{timer}_s", 0) > 0}


def as_it_was_timed(job: Job, timing: Mapping[str, float], lengths: Mapping[str, float]) -> Job | None:
    """The job at the lengths of the timed steps; None if nothing shows them, or its card's speed."""
    if job.trainer is None or speed_of(job.device) is None:
        return None
    sequences, response = sequences_of(job), timing.get("response_mean") or lengths.get("response_mean")
    tokens, prompt = _tokens(job, timing), lengths.get("prompt_mean")
    prompt = prompt or job.at("lengths.profile.mean_prompt")  # as a forecast of this log takes them
    if tokens and response and prompt:
        # An agent's every turn is a sample, so its steps are larger than its settings say.
        prompts = max(1, round(tokens / (prompt + response) / job.rollout.samples))
        if not 0.8 < prompts / job.trainer.batch_size < 1.25:
            job = job.changed({"trainer.batch_size": prompts})
    elif response:
        prompt = prompt or ASSUMED_PROMPT_SHARE * min(job.lengths.max_prompt, response)
    elif tokens:
        prompt = prompt or ASSUMED_PROMPT_SHARE * min(job.lengths.max_prompt, tokens / sequences)
        response = max(1.0, tokens / sequences - prompt)
    else:
        return None
    longest = (round(lengths.get(name, 0)) or None for name in ("prompt_max", "response_max"))
    profile = Profile(prompt, response, next(longest), longest_response=next(longest))
    return job.changed({"lengths.profile": profile})


def _tokens(job: Job, timing: Mapping[str, float]) -> float | None:
    """A step's tokens. A rate times the time that it was computed from gives them back, and not that time."""
    if tokens := timing.get("tokens_per_step"):
        return tokens
    if (rate := timing.get("throughput_tokens_per_gpu_s")) and "step_s" in timing:
        return rate * timing["step_s"] * job.gpus
    mfu, seconds, speed = timing.get("mfu_actor"), timing.get("update_actor_s"), speed_of(job.device)
    if not (mfu and seconds and speed):
        return None
    # verl's `flops_counter.py` counts the embedding too, and attention without its causal mask.
    work, sequences = work_of(job.model), sequences_of(job)
    linear, square = 3 * (work.layer_flops + 2 * work.head_flops), 3 * work.pair_flops
    each = mfu * seconds * speed.tflops * 1e12 * job.gpus / sequences
    return float(sequences * ((linear**2 + 4 * square * each) ** 0.5 - linear) / (2 * square or 1)) or None
