"""Launching TRL for a measurement, and the small job that stands in for any on the CPU."""

import json
import os
import sys
from collections.abc import Iterable, Sequence
from dataclasses import replace

from vrambench.catalog import study
from vrambench.catalog.versions import installed_version
from vrambench.config.hydra_syntax import format_value
from vrambench.config.settings import Setting, Source, merged
from vrambench.errors import InputError
from vrambench.frameworks.inputs import JobRequest
from vrambench.frameworks.launching.launcher import FrameworkLauncher, Launch, LaunchContext, Problem
from vrambench.frameworks.launching.software import software_checks
from vrambench.frameworks.launching.variables import QUIET
from vrambench.frameworks.request import read_job
from vrambench.frameworks.trl.writer import launch_config, launch_shape, trainer_arguments
from vrambench.spec import Device, Job, Lengths, ModelShape, Reading, Rollout, Trainer, Versions

TINY_MODEL = ModelShape(
    name="tiny-random-llama",
    model_type="llama",
    hidden_size=64,
    intermediate_size=128,
    layers=2,
    heads=4,
    kv_heads=2,
    head_dim=16,
    vocab_size=512,
    tied_embeddings=True,
    max_positions=1024,
)
_PROMPTS = 2
_SAMPLES = 2
_PROMPT_TOKENS = 256  # room for a chat template and a short question
_RESPONSE_TOKENS = 16
_LORA_RANK = 8


class TrlLauncher(FrameworkLauncher):
    def launch(self, context: LaunchContext) -> Launch:
        """Our own GRPO script, with the job's settings."""
        job, steps = context.job, context.job.schedule.steps
        if trainer_arguments(job):
            raise InputError(
                "of TRL's trainers only GRPO without tools is launched from its settings; "
                "give your own command, as in vrambench measure --output DIR -- python train.py."
            )
        on_cpu, samples = job.device.vendor == "cpu", job.rollout.samples
        settings = dict(launch_config(job)) | {
            "model_name_or_path": str(context.model or job.model.name),
            "dataset_name": str(context.prompts),
            "output_dir": str(context.work),
            "max_steps": steps,
            "save_strategy": "steps" if job.schedule.checkpoint else "no",
            "eval_strategy": "steps" if job.schedule.validation else "no",
            "save_steps": steps,
            "eval_steps": steps,
            "per_device_eval_batch_size": samples * max(1, 8 // samples),  # TRL's 8, in whole groups
            "logging_steps": 1,
            "report_to": "none",
            "shuffle_dataset": False,
            "use_cpu": on_cpu,
        }
        if context.seed is not None:
            settings["seed"] = context.seed
        ranks = [
            "-m",
            "torch.distributed.run",
            f"--nproc-per-node={job.gpus}",
            f"--master-port={context.port}",
        ]
        command = (sys.executable, *(ranks if job.gpus > 1 else ()), "-m", "vrambench.frameworks.trl.train")
        variables = {
            **QUIET,
            "MASTER_PORT": str(context.port),
            "TRITON_CACHE_DIR": os.environ.get("TRITON_CACHE_DIR") or str(context.scratch / "triton"),
        }
        if on_cpu:
            variables["OMP_NUM_THREADS"] = "1"  # on so little work, threads mostly wait for each other
        return Launch(
            (*command, json.dumps(settings)),
            variables,
            job.model.name,
            on_gpus=not on_cpu,
            shares_memory=job.gpus > 1 or job.rollout.engine == "vllm",
            saves_only_adapters=bool(job.trainer and job.trainer.lora_rank),
        )

    def checks(self, context: LaunchContext, launch: Launch) -> dict[str, Iterable[Problem]]:
        install = "'.[trl]' 'trl[vllm]'" if context.job.rollout.engine == "vllm" else "'.[trl]'"
        return software_checks(context, launch, ["trl", "peft"], install, compiles=False)

    def command_line(self, job: Job, source: Source, settings: Sequence[Setting]) -> Sequence[str]:
        stock = source.entry in ("", "trl grpo") or source.entry.endswith(".sh")
        words = ["trl.scripts.grpo" if stock else source.entry]
        for key, value in ((one.key, one.value) for one in merged(settings).values()):
            if value is not None and key != "config":
                words += [f"--{key}", *map(str, value if isinstance(value, list) else [value])]
        return words

    def needs_checkpoint(self, job: Job) -> bool:
        """Our script makes random weights on the device, which is far quicker, unless they are sharded, or
        loaded by their path by vLLM or as the reference."""
        second_copy = job.trainer is None or (job.trainer.reference and not job.trainer.lora_rank)
        sharded = job.gpus > 1 or (job.trainer is not None and job.trainer.strategy != "ddp")
        return job.rollout.engine != "transformers" or sharded or second_copy

    def read_level(self, asked: JobRequest) -> Reading:
        """A level's batches, adapters and vLLM's share as TRL's options, and then the user's overrides."""
        level = read_job(replace(asked, framework=None, overrides=(), trl_version=None)).job
        as_trl = level.changed({"framework": "trl", "versions": Versions(), "trainer.strategy": "ddp"})
        options = tuple(
            f"{key}={format_value(value)}"
            for key, value in (launch_config(as_trl) | launch_shape(as_trl)).items()
        )
        workload = asked.workload or study.DEFAULT_WORKLOAD
        return read_job(replace(asked, config=None, workload=workload, overrides=options + asked.overrides))

    def rehearsal(self, job: Job, host: Device, *, keep_model: bool) -> Job:
        """GRPO without vLLM, on four short sequences a step. Of the job it keeps what decides which
        stages run: whether there are adapters and a reference."""
        trainer = job.trainer or Trainer()
        lengths = job.lengths
        return Job(
            framework="trl",
            model=job.model if keep_model else TINY_MODEL,
            device=host,
            gpus=1,
            lengths=Lengths(
                min(lengths.max_prompt, _PROMPT_TOKENS), min(lengths.max_response, _RESPONSE_TOKENS)
            ),
            versions=Versions(trl=installed_version("trl")),
            rollout=Rollout(engine="transformers", samples=_SAMPLES, sleep=False),
            trainer=Trainer(
                batch_size=_PROMPTS,
                micro_batch=_PROMPTS * _SAMPLES,
                reference=trainer.reference,
                lora_rank=min(trainer.lora_rank, _LORA_RANK),
                strategy="ddp",
                compute_dtype="fp32",
                gradient_checkpointing=False,
            ),
            margin_mib=min(job.margin_mib, host.capacity_mib // 2),
        )


LAUNCHER = TrlLauncher()
