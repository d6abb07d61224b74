"""The stage in which a run died, from the tracebacks around the deciding line."""

import re
from collections.abc import Iterable, Iterator

from vrambench.logs.lines import LogLine, parse_line
from vrambench.spec import Stage

# Names from verl 0.1 to 0.9, the other frameworks, transformers and the engines.
# Stages nest (a wake-up inside generation,
# generation inside TRL's training step), so the first entry that a traceback matches wins.
_MARKS = (
    (Stage.ROLLOUT, r"(?s)in _fast_infer.*in offload_context"),  # ms-swift's `load_model` ends a rollout
    (
        Stage.INITIALIZING,
        r"init_model|init_workers|on_init_end|_build_rollout|_build_model|load_checkpoint|from_pretrained"
        r"|init_device|determine_(?:available_memory|num_available_blocks)|profile_run|capture_model"
        r"|_dummy_(?:sampler_)?run|warm_up_model|initialize_kv_cache|\bload_model\b|launch_server|_init_vllm"
        r"|from_engine_args|from_vllm_config|\bLLM\(|Trainer\(|accelerator\.prepare\(|failed to start"
        r"|core initialization failed|init_memory_pool|init_(?:cuda|device)_graphs|(?i:capture cuda graph)"
        r"|init_torch_distributed|\bScheduler\(|create_py_executor|(?:LLM|Trainer)\.__init__|load_vllm"
        r"|prepare_vllm|initialize_model_and_optimizer",
    ),
    (Stage.CHECKPOINT, r"save_checkpoint|\bsave_model\b|save_pretrained"),
    (
        Stage.WEIGHT_SYNC,
        r"broadcast_to_vllm|\bupdate_weight(?:_cuda_ipc)?\b|onload_(?:weights|kv)|"
        r"wake_up|in wakeup\b|resume_(?:memory_occupation|kv_cache)|\bin resume\b|rollout\.resume\("
        r"|\binit_cache_engine|update_weights|weight_update|reload_weights|update_named_param|update_params"
        r"|sync_(?:model_|rollout_|hybrid_)?weights|_move_model_to_vllm|rollout_mode|_lora_params"
        r"|per_tensor_(?:param|generator)|receive_weights|send_weights|load_dtensor_weights|in load_lora"
        r"|sharding_manager\S*, line \d+, in __enter__|prepare_rollout_engine",
    ),
    (Stage.VALIDATION, r"\b_validate\b|evaluation_loop|prediction_step"),
    (Stage.REFERENCE_LOGPROB, r"ref_log_prob|ref_per_token_logps|ref_policy|ReferenceModel\w*Actor"),
    (Stage.CRITIC_UPDATE, r'(?s)ppo_critic\.py", line \d+, in fit|in train_critic.*in train_one_step'),
    (Stage.CRITIC_VALUES, r'ppo_critic\.py", line \d+, in forward|in train_critic'),
    (Stage.OLD_LOGPROB, r'ppo_actor\.py", line \d+, in forward'),
    (Stage.ROLLOUT, r"RewardModel\w*Actor\.|compute_rm_score"),
    (Stage.CRITIC_UPDATE, r"update_critic|critic\w*[._]train_(?:mini_)?batch"),
    (Stage.CRITIC_VALUES, r"compute_values|critic\w*[._]infer_batch"),
    (Stage.ACTOR_UPDATE, r"update_actor|update_policy|compute_loss|compute_liger_loss|grpo_accumulated_loss"),
    (Stage.OLD_LOGPROB, r"compute_(?:old_)?log_prob|old_per_token_logps|_get_per_token_logps|infer_batch"),
    (
        Stage.ROLLOUT,
        r"generate_sequences|execute_model|sample_tokens|run_busy_loop|sleep_replicas|engine\.sleep\("
        r"|\.generate\(|\bin _?generate|release_memory_occupation|trainer_mode|event_loop_(?:normal|overlap)"
        r"|forward_batch_generation|_executor_loop|fast_generate|/generation/utils\.py"
        r"|release_rollout_engine|in _fast_infer",
    ),
    (
        Stage.ACTOR_UPDATE,
        r"(?:\b|run_)backward\b|optimizer[._]step|train_(?:mini_)?batch\b|training_step|/optim/"
        r"|train_one_step",
    ),
)
# A worker does not know why it was called; the driver's traceback, printed later, does.
_CALLERS: dict[Stage | None, tuple[Stage, ...]] = {
    Stage.ROLLOUT: (Stage.INITIALIZING, Stage.VALIDATION),
    Stage.WEIGHT_SYNC: (Stage.INITIALIZING,),
    Stage.OLD_LOGPROB: (Stage.REFERENCE_LOGPROB,),
    Stage.ACTOR_UPDATE: (Stage.CRITIC_UPDATE,),
}
# The models beside the policy that have options of their own. The first that matches wins.
_RESIDENTS = {
    "teacher": r"teacher_loop/teacher_model\.py",
    "reward engine": r'reward_loop/reward_model\.py|reward_loop\.py", line \d+, in compute_rm_score',
    "reward model": r"compute_rm_score",
}
_FRAME = re.compile(r'File "|", line \d+|\.py:\d+ in \w|❱')
# IPython 8 and 9: `File x.py:12, in Class.name(arguments)` and `Cell In[3], line 2`. IPython 7, and so
# Colab: `x.py in name(arguments)`. The arguments' names are left out, since they name other stages.
_NOTEBOOK_FRAME = re.compile(
    r"(?:(?:File|Cell|Input) (?!\")(.{1,400}?)(?::\d+|\]|, line \d+)(?:,|$)"
    r"|((?:[/~<.]|\w:).{0,400}?(?:\.py|>)|\S{1,400}\.py)(?= in \S.*\())"
    r"(?: line \d+,?)?(?: in ([\w.<>]+))?"
)
_ARROW = re.compile(r"-+> ?\d+ ")  # the line that ran, among its numbered neighbours
_PLACE = re.compile(
    r"ray::\w+\.\w+|(?:Invocation of|Call to) \w+ method|failed to start|core initialization failed"
    r"|(?i:request to \w+ (?:timed out|after|failed)|error for \w+|capture cuda graph failed)"
)
_START = "Traceback (most recent call last)"
_STEP = re.compile(r"step:\d+ - ")


def find_stage(before: bytes, after: bytes) -> Stage | None:
    """`before` ends with the deciding line, and `after` follows it."""
    earlier = _lines(before)
    writer = earlier[-1].process if earlier else ()
    # Ray drops lines that another process has just printed, so one traceback may have several writers.
    own = _first_stage(reversed(_tracebacks(_this_step([x for x in earlier if x.process == writer]))))
    stage = own or _first_stage(reversed(_tracebacks(_this_step(earlier))))
    later = list(_stages(_tracebacks(_lines(after))))
    if stage is None:
        return later[0] if later else None
    return next((caller for caller in later if caller in _CALLERS.get(stage, ())), stage)


def frames_of(before: bytes, after: bytes = b"") -> list[str]:
    """The frames of the traceback that ends at the deciding line, and then of those that follow."""
    return [_tracebacks(_this_step(_lines(before)))[-1], *_tracebacks(_lines(after))]


def find_resident(before: bytes, after: bytes) -> str | None:
    """The model that failed, if it is not the policy. Only the driver's traceback tells engines apart."""
    frames = "\n".join(frames_of(before, after))
    return next((name for name, mark in _RESIDENTS.items() if re.search(mark, frames)), None)


def _lines(text: bytes) -> list[LogLine]:
    """Logs that were stored as JSON have their line ends and quotes escaped."""
    plain = text.replace(b"\\n", b"\n").replace(b'\\"', b'"')
    return [line for line in map(parse_line, plain.splitlines()) if line.text]


def _this_step(lines: list[LogLine]) -> list[LogLine]:
    steps = [index for index, line in enumerate(lines) if _STEP.match(line.text)]
    return lines[steps[-1] + 1 :] if steps else lines


def _tracebacks(lines: list[LogLine]) -> list[str]:
    """The frames of each traceback. Other lines name stages too, in settings and timings."""
    tracebacks: list[list[str]] = [[]]
    in_frame: dict[tuple[str, ...], bool] = {}
    for line in lines:
        if _START in line.text:
            tracebacks.append([])
        frame = bool(_FRAME.search(line.text))
        if cell := _NOTEBOOK_FRAME.match(line.text):
            name, frame = cell[3] or "", False
            tracebacks[-1] += [f'File "{cell[1] or cell[2]}", line 0, in {name.rpartition(".")[2]}', name]
        elif frame or _ARROW.match(line.text) or (in_frame.get(line.process) and not _STEP.match(line.text)):
            tracebacks[-1].append(line.text)
        else:
            tracebacks[-1] += _PLACE.findall(line.text)
        in_frame[line.process] = frame
    return ["\n".join(frames) for frames in tracebacks]


def _stages(tracebacks: Iterable[str]) -> Iterator[Stage]:
    for frames in tracebacks:
        if stage := next((stage for stage, marks in _MARKS if re.search(marks, frames)), None):
            yield stage


def _first_stage(tracebacks: Iterable[str]) -> Stage | None:
    return next(_stages(tracebacks), None)
