"""slime's `train.py` and `train_async.py`: their flags, their checks and what they do with memory."""

import re
from dataclasses import replace
from types import MappingProxyType

from vrambench.catalog.versions import Release, release_of
from vrambench.config.settings import Setting, Source
from vrambench.frameworks.base import Framework, Match
from vrambench.frameworks.flagged import as_flag, with_flags
from vrambench.frameworks.slime import model, reader, unsupported, writer
from vrambench.frameworks.slime.config import (
    ASYNC,
    PAIRED,
    REMOVED,
    SWITCHES,
    SlimeConfig,
    config_of,
    with_custom_config,
)
from vrambench.frameworks.slime.rules import RULES
from vrambench.memory.behaviour import FRAMEWORKS, Behaviour, ExtrapolationError, Processes
from vrambench.memory.heads import SoftmaxLogits
from vrambench.spec import Versions

_TELLING = frozenset(
    {"hf-checkpoint", "rollout-num-gpus-per-engine", "sglang-mem-fraction-static", "ref-load"}
)
_TRAINING = frozenset({"rollout-batch-size", "actor-num-gpus-per-node", "colocate"})
# Those of each release's Docker image. 0.2.1 and 0.2.2 had nightly builds, near these.
_SGLANG: dict[Release, str] = {(0, 3, 1): "0.5.15.post1", (0, 3): "0.5.12.post1", (0, 2, 3): "0.5.9"}
_SGLANG |= {(0, 2, 2): "0.5.7", (0, 2, 1): "0.5.6", (): "0.5.5.post1"}
_MODEL_FILE = re.compile(r"script=incomplete: Sourced [^:]*: [^,]*\b(models/[\w.-]+\.sh) \(line \d+\)\.")
_GROUPS = re.compile(r"\b(?:PERF|SGLANG|ROLLOUT|GRPO|PPO|OPTIMIZER|MISC)_ARGS\b")
_BATCH = "--max-tokens-per-gpu or --micro-batch-size, or raise --context-parallel-size"
_OPTION_NAMES = {
    "engine": "SGLang",
    "utilization": "--sglang-mem-fraction-static",
    "tensor_parallel": "--rollout-num-gpus-per-engine",
    "sequences": "--sglang-max-running-requests",
    "sleep": "--offload-rollout",
    "offload": "--offload-train or --optimizer-cpu-offload",
    "pipeline_ends": "--decoder-first-pipeline-num-layers and --decoder-last-pipeline-num-layers",
    "split_sequence": "--sequence-parallel",
    **dict.fromkeys(("micro_batch", "logprob_batch", "reference_batch", "critic_batch"), _BATCH),
}


class Slime(Framework[SlimeConfig]):
    name, title = "slime", "slime"
    current = "0.3.1"
    extrapolation_error = ExtrapolationError(1000, 0.05)  # a judgement: its segments cannot expand
    derived = writer.DERIVED
    rules = RULES.listed
    engine_versions = MappingProxyType({"sglang": _SGLANG})
    removed_options = REMOVED
    option_names = _OPTION_NAMES
    command_mark = r"--hf-checkpoint\b"
    log_mark = r"/slime/(?:backends|ray|rollout|utils)/|MegatronTrainRayActor|SGLangEngine pid"
    processes_per_gpu = 3

    configure = staticmethod(config_of)
    model_in = staticmethod(model.model_in)
    read = staticmethod(reader.read)
    note_unsupported = staticmethod(unsupported.note_unsupported)
    options_for = staticmethod(writer.options_for)

    def behaviour(self, versions: Versions) -> Behaviour:
        """From `train.py`, `utils/ppo_utils.py`, and `actor.py` and `update_weight/` of `megatron_utils`."""
        release = release_of(versions.of(self.name))
        return Behaviour(
            head=SoftmaxLogits(clones=release < (0, 3, 1), always_scales=release < (0, 2, 4)),
            own_parallel_head=True,
            processes=Processes(
                sync_copies=3,  # a rank's part, the gathered parts, and those joined or flattened
                syncs_at_start=True,
                sleeps_whole=True,
                swaps_reference=True,
                margin_mib=1024 if (0, 2, 1) <= release < (0, 3, 1) else 0,
            ),
            engine_in_own_process=True,
            host_mib_per_gpu=8000,
            host_mib_per_node=8000,
            keeps_images_on_gpu=True,
            serves_checkpoint=True,
        )

    def detect(self, source: Source) -> Match:
        keys = [word.text[2:].partition("=")[0] for word in source.arguments if word.text.startswith("--")]
        typed = {*keys, *(setting.key for setting in source.settings)}
        names = {key.replace("_", "-") for key in typed}
        # Its tools for converting checkpoints take some of the same flags, and OpenRLHF's have underscores.
        if "actor-num-nodes" in typed or (names & _TELLING and names & _TRAINING):
            return Match.SURE
        return Match.LIKELY if names & _TELLING and not source.command else Match.NO

    def read_command(self, source: Source) -> Source:
        """A missing file of the model's arguments says nothing that the checkpoint does not."""
        source = with_custom_config(with_flags(source, SWITCHES))
        described = any(setting.key == "num_layers" for setting in source.settings)
        for part in () if described else source.unmodelled:
            if missing := _MODEL_FILE.fullmatch(part):
                note = (
                    f"{missing[1]} is not here. It is taken to hold the model's dimensions and nothing else; "
                    "to have it read, put it where the script sources it."
                )
                kept = tuple(each for each in source.unmodelled if each != part)
                source = replace(source, unmodelled=kept).extended(notes=[note])
        # Without the model's arguments too, this is a command that was copied out of its script.
        unset = _GROUPS.findall(" ".join(note for note in source.notes if "taken as empty" in note))
        if unset and not described:
            why = f"the flags in {', '.join(unset)} are not here, and are not counted. Give the whole script."
            source = source.extended(unmodelled=[f"arguments=unknown: {why}"])
        return source.extended([Setting(ASYNC, True, source.name)] if "async" in source.entry else [])

    def as_argument(self, override: str) -> str:
        key, _, value = override.partition("=")
        return f"--no-{key}" if key in PAIRED and value == "False" else as_flag(override, SWITCHES)


FRAMEWORKS.register("slime", Slime())
