import pytest
from hypothesis import given
from hypothesis import strategies as st

from vrambench.logs import LogScanner

SHARE = "actor_rollout_ref.rollout.gpu_memory_utilization"
OFFLOAD = "actor_rollout_ref.actor.fsdp_config.param_offload"


def oom(*others, own=None, named=True):
    """An 80 GiB card with 1 GiB free. The others have ids from 901."""
    own = 79 - sum(others) if own is None else own
    listed = "".join(
        f"Process {pid} has {gib:.2f} GiB memory in use. " for pid, gib in enumerate(others, 901)
    )
    me = "Including non-PyTorch memory, this process" if named else "Process 77"
    return (
        "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total capacity "
        f"of 80.00 GiB of which 1024.00 MiB is free. {listed}{me} has {own:.2f} GiB memory in use. "
        f"Of the allocated memory {own - 1:.2f} GiB is allocated by PyTorch, and 200.00 MiB is reserved by "
        "PyTorch but unallocated."
    )


def at(path, function):
    return f'  File "/code/{path}.py", line 9, in {function}\n    work()'


def overrides(*settings):
    return f"Error executing job with overrides: {list(settings)}"


def diagnosis(*parts):
    scanner = LogScanner()
    scanner.feed("\n".join(parts) + "\n")
    return scanner.diagnosis()


TRL, UPDATE, SYNC = at("trl/x", "compute_loss"), at("verl/x", "update_actor"), at("verl/x", "update_weights")
HIP = (
    "torch.OutOfMemoryError: HIP out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total capacity of "
    "64.00 GiB of which 0 bytes is free. Of the allocated memory {} GiB is allocated by PyTorch, and "
    "1.00 GiB is reserved by PyTorch but unallocated."
)
NPU = (
    "RuntimeError: NPU out of memory. Tried to allocate 2.00 GiB (NPU 0; 61.00 GiB total capacity; 9.00 GiB "
    "already allocated; 9.00 GiB current active; 1.00 GiB free; 10.00 GiB reserved in total by PyTorch)."
)
VLLM = (
    "ValueError: Free memory on device ({}/80.0 GiB) on startup is less than desired GPU memory utilization"
)


@pytest.mark.parametrize(
    ("parts", "owner", "gib"),
    [
        ([TRL, oom(50)], "outside", 50),
        ([TRL, oom(50, named=False)], "outside", 50),
        ([TRL, oom(own=20)], "outside", 59),
        ([TRL, HIP.format(20)], "outside", 40),
        ([at("verl/x", "init_model"), at("verl/x", "_build_model_optimizer"), oom(50)], "outside", 50),
        ([overrides(f"{SHARE}=0.4"), SYNC, oom(60)], "outside", 60),
        ([overrides(f"{SHARE}=0.8"), UPDATE, oom(30)], "outside", 30),
        ([overrides(f"{OFFLOAD}=True"), VLLM.format(20)], "outside", 60),
        ([oom(50)], "unknown", 50),
        ([NPU], "unknown", 47),
        ([UPDATE, oom(50)], "unknown", 50),
        ([overrides(f"{SHARE}=0.6"), UPDATE, oom(48)], "unknown", 48),
        ([SYNC, oom(30, 30)], "unknown", 60),
        ([overrides(f"{OFFLOAD}=False"), VLLM.format(50)], "unknown", 30),
        ([SYNC, oom(50)], "job", 50),
        ([overrides(f"{SHARE}=0.6"), SYNC, oom(50)], "job", 50),
        ([overrides("actor_rollout_ref.rollout.free_cache_engine=False"), UPDATE, oom(40)], "job", 40),
        (["(EngineCore_DP0 pid=901) ready", UPDATE, oom(40)], "job", 40),
        ([at("verl/x", "run"), at("vllm/x", "execute_model"), oom(30)], "job", 30),
        ([overrides(f"{OFFLOAD}=True"), VLLM.format(70)], "job", 10),
    ],
)
def test_whose_the_rest_of_the_card_is(parts, owner, gib):
    found = diagnosis(*parts)
    assert (found.outcome, found.other_processes.owner) == ("memory_failure", owner)
    assert found.other_processes.held_mib == gib * 1024
    assert f"{gib}.0 GiB" in found.notes[0]
    assert found.advice[0].startswith("Another process holds") == (owner == "outside")
    assert any("nvidia-smi" in sentence for sentence in found.advice) == (owner != "job")


@pytest.mark.parametrize(
    "parts",
    [
        [TRL, oom()],
        [TRL, oom(named=False)],
        [TRL, oom(*[0.6] * 15)],
        [TRL, oom(own=20)[:150]],
        [TRL, HIP.format(58)],
        [UPDATE, oom(3)],
        [VLLM.format(75)],
    ],
)
def test_a_card_that_the_process_filled_itself(parts):
    found = diagnosis(*parts)
    assert (found.outcome, found.other_processes, found.notes) == ("memory_failure", None, ())


@given(st.integers(60, 200), st.integers(9, 70))
def test_wrapping_does_not_change_the_figures(width, gib):
    line = oom(gib)
    found = diagnosis(TRL, *(line[start : start + width] for start in range(0, len(line), width)))
    assert found.other_processes.to_dict() == {"held_mib": gib * 1024, "pids": [901], "owner": "outside"}


def test_another_vendors_total_names_no_gpu():
    assert diagnosis(NPU).gpu_total_mib is None


NO_CACHE = "ValueError: No available memory for the cache blocks."
DRIVER = "Traceback (most recent call last):"


@pytest.mark.parametrize(
    ("parts", "stage", "first"),
    [
        (
            (NO_CACHE, DRIVER, at("verl/teacher_loop/teacher_model", "_initialize_llm_servers")),
            "initializing",
            "Raise distillation.teacher_models.NAME.inference.gpu_memory_utilization",
        ),
        (
            (oom(), DRIVER, at("verl/reward_loop/reward_loop", "compute_rm_score")),
            "rollout",
            "Lower reward.reward_model.rollout.gpu_memory_utilization",
        ),
        (
            (at("verl/workers/fsdp_workers", "compute_rm_score"), oom()),
            "rollout",
            "Lower reward_model.micro_batch_size_per_gpu",
        ),
    ],
)
def test_a_resident_that_fails_gets_its_own_options(parts, stage, first):
    found = diagnosis(*parts)
    assert found.stage == stage and found.advice[0].startswith(first)
    assert SHARE not in " ".join(found.advice) and "not the policy" in " ".join(found.notes)
