"""The RLVRAMBench workloads: their caps, their batch settings and how long their texts really are."""

from dataclasses import dataclass

from vrambench.errors import InputError, suggest
from vrambench.spec import Lengths, Profile


@dataclass(frozen=True, slots=True)
class Workload:
    """The caps and batch settings are the study's; the profile holds for any cap."""

    name: str
    max_prompt: int
    max_response: int
    batch_size: int
    max_num_seqs: int
    logprob_micro_batch: int
    profile: Profile


# Profiles pool the three models whose token counts the study reports, so they describe the data set and
# no one model. The response figures are those before any cap: MATH's give the reported mean of about 380
# and a quarter of responses cut off at 512.
WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("gsm8k", 1024, 2048, 32, 64, 4, Profile(111, 271, 198, 110)),
        Workload("math", 512, 512, 64, 128, 8, Profile(104, 430, 460, 220)),
        Workload("code_standard", 640, 1024, 32, 64, 4, Profile(431, 284, 588, 160)),
        Workload("code_heavy_tail", 1536, 1024, 32, 64, 4, Profile(730, 355, 902, 190)),
    )
}
_ALIASES = {"longer_prompt_code": "code_heavy_tail"}


def resolve_workload(name: str) -> Workload:
    """The workload of that name, in any letter case."""
    key = name.strip().lower().replace("-", "_")
    key = _ALIASES.get(key, key)
    if key not in WORKLOADS:
        raise InputError(
            f"unknown workload {name!r}.{suggest(key, WORKLOADS)} The known ones are {', '.join(WORKLOADS)}."
        )
    return WORKLOADS[key]


def profile_of(lengths: Lengths) -> Profile | None:
    """A job's real lengths: its own profile, else its workload's, else unknown."""
    if lengths.profile is not None:
        return lengths.profile
    workload = WORKLOADS.get(lengths.workload or "")
    return workload.profile if workload else None
