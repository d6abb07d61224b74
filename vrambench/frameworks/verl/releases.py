"""Which release of verl printed a configuration. verl prints no version, but each release adds keys."""

from collections.abc import Collection

_SECTION = "actor_rollout_ref."
# Some that each release added to `trainer/config/ppo_trainer.yaml`, newest first. A checkout between two
# releases has a part of the later one's and a fork may borrow a few, so a release counts if most are there.
_ADDED = {
    "0.9.1": "rollout.router_config_path",
    "0.9.0": "rollout.seed rollout.full_determinism actor.policy_loss.dro_beta",
    "0.8.0": "rollout.disaggregation.enabled rollout.multi_turn.function_tool_path "
    "rollout.checkpoint_engine.custom_backend_module",
    "0.7.1": "rollout.checkpoint_engine.backend rollout.scheduling_policy actor.use_prefix_grouper",
    "0.7.0": "actor.tau_pos model.tiled_mlp.enabled rollout.logprobs_mode",
    "0.6.1": "rollout.prometheus.enable model.lora_adapter_path rollout.prometheus.port",
    "0.6.0": "rollout.expert_parallel_size rollout.agent.default_agent_loop actor.freeze_vision_tower",
    "0.5.0": "rollout.agent.num_workers rollout.trace.backend rollout.multi_turn.max_parallel_calls",
    "0.4.1": "actor.policy_loss.loss_mode model.custom_chat_template rollout.multi_turn.max_user_turns",
    "0.4.0": "rollout.mode rollout.multi_turn.enable model.trust_remote_code",
    "0.3.0.post1": "rollout.val_kwargs.n actor.use_torch_compile rollout.max_model_len",
    "0.2.0.post2": "actor.ppo_micro_batch_size_per_gpu rollout.log_prob_micro_batch_size_per_gpu "
    "rollout.enable_chunked_prefill",
    "0.1": "hybrid_engine",
}
# In every release, and never worth setting together: only a whole configuration has them all.
_ALWAYS = ("hybrid_engine", "actor.ppo_epochs", "actor.shuffle", "model.external_lib", "rollout.do_sample")


def release_of_keys(keys: Collection[str]) -> str | None:
    """The release that a whole configuration is nearest to; None for a part of one."""
    if not all(_SECTION + key in keys for key in _ALWAYS):
        return None
    return next(
        release
        for release, added in _ADDED.items()
        if 2 * sum(_SECTION + key in keys for key in added.split()) > len(added.split())
    )
