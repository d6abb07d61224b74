"""The server of the stand-in rollout. It stands apart so that its process need not import verl."""

import random
from types import SimpleNamespace


class Server:
    def __init__(self, length):
        self.length = length

    def generate(self, **_):
        """With the fields of verl's `TokenOutput`."""
        return SimpleNamespace(
            token_ids=[random.randrange(3, 256) for _ in range(self.length)],
            log_probs=[-1.0] * self.length,
            extra_fields={"global_steps": 0},
            routed_experts=None,
            stop_reason="completed",
            num_preempted=None,
        )

    def sleep(self):
        pass
