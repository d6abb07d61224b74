"""Stage marks for TRL's GRPO trainer.

They wrap the trainer's own methods. TRL's profiling contexts would leave out vLLM's wake-up and the backward
pass, and cannot tell the reference's log-probabilities from the old policy's.
"""

from collections.abc import Callable
from statistics import fmean
from typing import Any

from vrambench.frameworks.marks import stage, step_done
from vrambench.spec import Stage

StageOf = Callable[..., Stage | None]


def mark_trainer(trainer: Any) -> None:
    """Make one `GRPOTrainer` mark its stages and steps."""
    from transformers import TrainerCallback

    prompts: list[int] = []
    responses: list[int] = []

    def generated(result: Any) -> None:
        if trainer.model.training:
            prompts.extend(map(len, result[0]))
            responses.extend(map(len, result[1]))

    class Steps(TrainerCallback):  # type: ignore[misc]
        def on_step_end(self, arguments: Any, state: Any, control: Any, **_: Any) -> None:
            step_done(state.global_step, _lengths(prompts, responses))
            prompts.clear()
            responses.clear()

    def in_training(stage_of: StageOf) -> StageOf:
        """Evaluation goes through the same methods, and is one stage."""
        return lambda *arguments: stage_of(*arguments) if trainer.model.training else Stage.VALIDATION

    def syncing() -> Stage:
        """As under verl, the first sync belongs to the start-up."""
        return Stage.WEIGHT_SYNC if trainer.state.global_step else Stage.INITIALIZING

    rollout = in_training(lambda *_: Stage.ROLLOUT)
    _wrap(trainer, "_generate", rollout, generated)
    _wrap(
        trainer, "_get_per_token_logps_and_entropies", in_training(lambda model, *_: _pass_of(trainer, model))
    )
    _wrap(trainer, "compute_loss", in_training(lambda *_: Stage.ACTOR_UPDATE))
    _wrap(trainer, "_save_checkpoint", lambda *_: Stage.CHECKPOINT)
    if engine := getattr(trainer, "vllm_generation", None):
        _wrap(engine, "sync_weights", syncing)
        _wrap(engine, "generate", rollout)
    trainer.add_callback(Steps())


def _pass_of(trainer: Any, model: Any) -> Stage | None:
    """With adapters, the reference is the same model with them off, or with a frozen copy of them."""
    import torch

    if torch.is_grad_enabled():
        return None  # part of the loss
    bare = trainer.accelerator.unwrap_model(model)
    adapters_off = any(getattr(module, "disable_adapters", None) is True for module in bare.modules())
    reference = model is trainer.ref_model or adapters_off or getattr(bare, "active_adapter", None) == "ref"
    return Stage.REFERENCE_LOGPROB if reference else Stage.OLD_LOGPROB


def _lengths(prompts: list[int], responses: list[int]) -> dict[str, float]:
    if not prompts:  # the step reused an earlier generation
        return {}
    return {
        "mean_prompt": fmean(prompts),
        "mean_response": fmean(responses),
        "longest_prompt": max(prompts),
        "longest_response": max(responses),
    }


def _wrap(owner: Any, name: str, stage_of: StageOf, after: Callable[[Any], object] | None = None) -> None:
    method = getattr(owner, name)

    def marked(*arguments: Any, **keywords: Any) -> Any:
        if name := stage_of(*arguments):
            stage(name)
        result = method(*arguments, **keywords)
        if after:
            after(result)
        return result

    setattr(owner, name, marked)
