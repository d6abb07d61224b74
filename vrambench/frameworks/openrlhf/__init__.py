"""OpenRLHF's `train_ppo_ray`: its flags, its checks and what it does with memory."""

from types import MappingProxyType

from vrambench.catalog.versions import Release, release_of
from vrambench.config.options import Options
from vrambench.config.settings import Source
from vrambench.errors import InputError
from vrambench.frameworks import vllm
from vrambench.frameworks.base import Framework, Match
from vrambench.frameworks.flagged import as_flag, with_flags
from vrambench.frameworks.openrlhf import reader, unsupported, writer
from vrambench.frameworks.openrlhf.config import REMOVED, SWITCHES, OpenRlhfConfig, config_of
from vrambench.frameworks.openrlhf.rules import RULES
from vrambench.frameworks.refusals import EngineUse
from vrambench.memory.behaviour import FRAMEWORKS, Behaviour, ExtrapolationError, Processes
from vrambench.memory.heads import UpcastLogits
from vrambench.spec import Job, Versions

_ENTRY = "train_ppo_ray"
_TELLING = frozenset(
    {"vllm_num_engines", "colocate_all_models", "colocate_actor_ref", "micro_rollout_batch_size"}
    | {"vllm.num_engines", "train.colocate_all", "actor.model_name_or_path", "ds.zero_stage"}
)
# What each release's `vllm` extra pins.
_VLLM: dict[Release, str] = {(0, 11, 1): "0.29.0", (0, 11): "0.27.1", (0, 10, 4): "0.22.1"}
_VLLM |= {(0, 10, 2): "0.19.1", (0, 9, 10): "0.19.0", (0, 9, 7): "0.18.0", (0, 9, 5): "0.17.0"}
_VLLM |= {(0, 9, 4): "0.16.0", (0, 9, 3): "0.15.0", (0, 9, 1): "0.13.0", (0, 9): "0.11.0"}
_VLLM |= {(0, 8, 11): "0.10.2", (0, 8, 8): "0.10.0", (0, 8, 6): "0.9.2", (0, 8, 5): "0.9.1"}
_VLLM |= {(0, 8, 4): "0.9.0.1", (0, 7, 5): "0.8.5.post1", (0, 7): "0.8.3", (0, 6, 3): "0.8.2", (): "0.7.2"}
_UPDATE = "--train.micro_batch_size (before 0.10.2, --micro_train_batch_size), or the token budget"
_FORWARD = "--rollout.micro_batch_size (before 0.10.2, --micro_rollout_batch_size), or its token budget"
_OPTION_NAMES = {
    "utilization": "vLLM's gpu_memory_utilization",
    "max_model_len": "max_len",
    "tensor_parallel": "vLLM's tensor_parallel_size",
    "engines": "vLLM's num_engines",
    "sleep": "--vllm.enable_sleep (before 0.10.2, --vllm_enable_sleep)",
    "offload": "--ds.enable_sleep or --ds.adam_offload (before 0.10.2, --deepspeed_enable_sleep or "
    "--adam_offload)",
    **dict.fromkeys(("micro_batch", "critic_batch"), _UPDATE),
    **dict.fromkeys(("logprob_batch", "reference_batch"), _FORWARD),
}


class OpenRlhf(Framework[OpenRlhfConfig]):
    name, title = "openrlhf", "OpenRLHF"
    current = "0.11.2"
    extrapolation_error = ExtrapolationError(1000, 0.05)  # a judgement: each process has its own context
    derived = writer.DERIVED
    rules = (*RULES.listed, *vllm.RULES.listed)
    engine_versions = MappingProxyType({"vllm": _VLLM})
    removed_options = REMOVED
    option_names = _OPTION_NAMES
    command_mark = r"-m openrlhf\.cli\.train_ppo_ray"
    log_mark = r"/openrlhf/|(?:Policy|Critic|Reference|Reward)Model(?:Ray)?Actor|ActorModelRayActor"
    processes_per_gpu = 5

    configure = staticmethod(config_of)
    read = staticmethod(reader.read)
    note_unsupported = staticmethod(unsupported.note_unsupported)
    options_for = staticmethod(writer.options_for)
    format_override = staticmethod(writer.format_override)

    def behaviour(self, versions: Versions) -> Behaviour:
        """From `models/actor.py`, `trainer/ppo_trainer.py` and `trainer/ray/{ppo_actor,vllm_engine}.py`."""
        release = release_of(versions.of(self.name))
        return Behaviour(
            head=UpcastLogits(sliced=release < (0, 7), compiles_entropy=release >= (0, 8, 3)),
            # A gathered weight, and its clone for CUDA's IPC.
            processes=Processes(sync_copies=2, updates_together=release >= (0, 9, 1)),
            host_mib_per_gpu=8000,
            host_mib_per_node=8000,
            engine_in_own_process=True,
            fused_optimizer=True,
            deep_sleep=False,
            wakes_weights_first=release >= (0, 9, 2),
            ring_attention=True,
        )

    def detect(self, source: Source) -> Match:
        if source.entry.removesuffix(".py").endswith(_ENTRY):
            return Match.SURE
        keys = {word.text[2:].partition("=")[0] for word in source.arguments}
        keys |= {setting.key for setting in source.settings}
        if source.entry.endswith("openrlhf.cli.train_ppo"):
            return Match.SURE
        return Match.LIKELY if keys & _TELLING and "openrlhf.cli." not in source.entry else Match.NO

    def read_text(self, text: str, name: str) -> Source | None:
        if "amespace(ref" not in text:
            return None
        from vrambench.frameworks.openrlhf.printed import read_log

        return read_log(text, name)

    def read_command(self, source: Source) -> Source:
        if source.entry.endswith("openrlhf.cli.train_ppo"):
            raise InputError(
                f"{source.name} is for OpenRLHF's train_ppo, which had no Ray and is not modelled; "
                f"{_ENTRY} is."
            )
        note = f"{source.entry} is not read; it is taken to do as OpenRLHF's {_ENTRY} does."
        return with_flags(source, SWITCHES).extended(notes=[] if _ENTRY in source.entry else [note])

    def as_argument(self, override: str) -> str:
        return as_flag(override, SWITCHES)

    def engine_use(self, job: Job, options: Options, release: Release) -> EngineUse:
        return EngineUse(job.rollout.sleep, serves=release >= (0, 9, 1), passes_limits=False)

    def is_whole_launch(self, source: Source) -> bool:
        return source.entry == f"openrlhf.cli.{_ENTRY}"


FRAMEWORKS.register("openrlhf", OpenRlhf())
