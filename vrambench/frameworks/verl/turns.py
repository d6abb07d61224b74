"""What turns and observations make of a job's lengths and batch, in verl and in two of its forks."""

import math
from dataclasses import replace

from vrambench.config.options import Options
from vrambench.config.settings import Source
from vrambench.config.values import count, flag, word
from vrambench.frameworks.verl.config import VerlConfig
from vrambench.frameworks.verl.defaults import ACTOR, ROLLOUT
from vrambench.spec import Job, Trainer

ENABLE, LOOP = ROLLOUT + "multi_turn.enable", ROLLOUT + "agent.default_agent_loop"
LOOP_FILE = ROLLOUT + "agent.agent_loop_config_path"
OWN_LOOPS = ("single_turn_agent", "tool_agent", "partial_single_turn_agent", "async_partial_tool_agent")
_SEARCH_R1 = ("data.max_obs_length", "data.max_start_length")
_VERL_AGENT = ("env.env_name", "env.max_steps", "env.rollout.n")
FORK_OPTIONS = frozenset({*_SEARCH_R1, *_VERL_AGENT, "max_turns", ROLLOUT + "n_agent"})


def fork_of(source: Source) -> tuple[str, str] | None:
    """The fork whose options these are, and the release of verl that it contains."""
    keys = {setting.key for setting in source.settings}
    if keys.intersection(_SEARCH_R1):
        return "Search-R1", "0.1"
    # It calls itself 0.3.1.dev, a build from shortly before 0.4.0, whose options it has.
    return ("verl-agent", "0.4.0") if keys.intersection(_VERL_AGENT) else None


def with_turns(job: Job, config: VerlConfig) -> Job:
    """The job with the sequences that its trainer really gets."""
    options = config.options
    if job.trainer and any(map(options.has, _SEARCH_R1)):
        job = _search_r1(job, job.trainer, options)
    elif job.trainer and any(map(options.has, _VERL_AGENT)):
        job = _verl_agent(job, job.trainer, options)
    elif (
        (options.has(ENABLE) and options.peek(ENABLE, flag, True))
        or "single_turn" not in options.value(LOOP, word, "single_turn")
        or options.has(LOOP_FILE)
    ):
        job = _agent_loop(job, config)
    else:
        return job
    if job.lengths.workload:
        options.assumed["lengths.workload"] = (
            f"The lengths of {job.lengths.workload} are those of single turns, so the caps are taken; "
            "--lengths gives a multi-turn run's own."
        )
    return job.changed({"rollout.multi_turn": True, "lengths.workload": None})


def _given(options: Options, key: str, default: int) -> int:
    return options.get(key, count) if options.has(key) else default


def _agent_loop(job: Job, config: VerlConfig) -> Job:
    """`tool_agent_loop.py` and SGLang's requests cut all turns to the response cap.

    The chat scheduler of 0.4 cuts nothing, so there only the engine's context ends a conversation.
    """
    options, lengths = config.options, job.lengths
    scheduled = config.release < (0, 5) and options.value(ROLLOUT + "mode", word, "") == "async"
    response = lengths.max_response
    if scheduled:
        response = max(response, (job.rollout.max_model_len or 0) - lengths.max_prompt)
    options.assumed["rollout.multi_turn"] = (
        f"All turns and tool outputs together take at most {response:,} tokens after the prompt, "
        f"where {'max_model_len ends them' if scheduled else 'verl cuts them off'}. "
        "The tools are taken to use none of these GPUs."
    )
    return job.changed({"lengths.max_response": response})


def _search_r1(job: Job, trainer: Trainer, options: Options) -> Job:
    """`llm_agent/generation.py`: a last answer follows the turns, and `max_prompt_length` cuts them all."""
    lengths, turns = job.lengths, _given(options, "max_turns", 10)
    turn = lengths.max_response + _given(options, "data.max_obs_length", 512)
    prompt = min(lengths.max_prompt, _given(options, "data.max_start_length", 256))
    response = min(lengths.max_prompt, turns * turn + lengths.max_response)
    # Prompts are repeated before the rollout, and a mini-batch counts the repeats.
    batch = trainer.batch_size * _given(options, ROLLOUT + "n_agent", 1)
    options.assumed["rollout.multi_turn"] = (
        f"As in Search-R1, {batch:,} trajectories are trained on, each of at most {prompt:,} tokens and "
        f"{response:,} more from {turns} turns. The retriever is taken to use none of these GPUs; if it "
        "does, give its share with --already-used."
    )
    if job.rollout.samples > 1:
        options.leave_out(
            ROLLOUT + "n", "Search-R1 multiplies each micro-batch by it; it repeats by n_agent."
        )
    lengths = replace(lengths, max_prompt=prompt, max_response=response)
    return replace(job, lengths=lengths, trainer=replace(trainer, batch_size=batch))


def _verl_agent(job: Job, trainer: Trainer, options: Options) -> Job:
    """`multi_turn_rollout/`: each turn is a sample within the caps, and copies make the batch divisible."""
    steps = _given(options, "env.max_steps", 50)
    group = max(1, options.value("env.rollout.n", int, 1))
    unit = math.lcm(job.gpus, trainer.mini_batch_size or 1)
    batch = -(-trainer.batch_size * group * steps // unit) * unit
    options.assumed["rollout.multi_turn"] = (
        f"As in verl-agent, each of up to {steps} turns is a sample within the caps: about {batch:,} in a "
        "step. The environments are taken to use none of these GPUs."
    )
    entropy = trainer.entropy_in_update or not options.has(ACTOR + "entropy_coeff")  # 0.001 by default there
    return replace(job, trainer=replace(trainer, batch_size=batch, entropy_in_update=entropy))
