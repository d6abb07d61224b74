"""Micro-batches and token budgets, in verl's three ways of giving them."""

from vrambench.config.options import Options
from vrambench.config.values import count, flag, optional
from vrambench.frameworks.verl.config import BatchKeys, Config


def size_key(options: Options, keys: BatchKeys) -> str | None:
    """The micro-batch option that the user gave last, if any."""
    return options.latest(keys.per_gpu, keys.overall or keys.per_gpu)


def read_batching(
    config: Config, keys: BatchKeys, stem: str, replicas: int, inherited: tuple[int | None, int | None] | None
) -> tuple[int | None, int | None]:
    """A pass's sequences per GPU and its token budget, for the fields `{stem}micro_batch` and so on.

    Both are None where the options say nothing but to do as the pass of `inherited` does.
    """
    options = config.options
    micro_batch = _micro_batch(config, keys, stem + "micro_batch", replicas)
    budget = None
    options.spelling[stem + "token_budget"] = keys.budget
    if options.get(keys.dynamic, flag):
        budget = options.take(stem + "token_budget", keys.budget, count)
        options.spelling[stem + "token_budget"] = keys.budget
    if micro_batch is not None:
        return micro_batch, budget
    if inherited and budget is not None and budget == inherited[1] and keys.budget not in options.given:
        return None, None
    if budget is None and not (inherited and options.origin(keys.per_gpu) != keys.per_gpu):
        taken = "the size of the pass before it" if inherited and inherited[1] is None else "1"
        options.assumed[stem + "micro_batch"] = (
            f"{keys.per_gpu} is not set, and verl does not start without it; {taken} is assumed."
        )
    return (1 if budget is None and inherited and inherited[1] is not None else None), budget


def _micro_batch(config: Config, keys: BatchKeys, path: str, replicas: int) -> int | None:
    options = config.options
    key = size_key(options, keys)
    options.spelling[path] = key or keys.per_gpu
    size = options.get(key, optional(count)) if key else None
    if size is None or options.get(keys.dynamic, flag):
        return size if size is None or key == keys.per_gpu else max(1, size // replicas)
    if keys.overall and options.has(keys.overall) and options.has(keys.per_gpu):
        other = keys.overall if key == keys.per_gpu else keys.per_gpu
        options.assumed[path] = f"{key} is taken, and not {other}."
    elif key == keys.overall:
        options.assumed[path] = f"{key}={size} counts all GPUs: {max(1, size // replicas)} on each."
    return size if key == keys.per_gpu else max(1, size // replicas)
