"""A trainer, an engine and a framework from outside the package. They stand for no real library."""

from vrambench.config.values import count, number
from vrambench.frameworks.base import Framework, Match
from vrambench.memory.behaviour import Behaviour
from vrambench.memory.engines.base import EngineMemory, RolloutEngine
from vrambench.memory.heads import WholeLogits
from vrambench.memory.terms import EXACT, MIB
from vrambench.memory.trainers.base import Footprint, TrainerBackend
from vrambench.spec import Lengths, Rollout, Trainer


class ToyTrainer(TrainerBackend):
    """Plain SGD on whole weights in 16 bits."""

    title = "Toy SGD"

    def footprint(self, role):
        mib = role.parameters * 2 / MIB
        return Footprint(weights_mib=mib, gradients_mib=mib, optimizer_mib=0)


class ToyEngine(RolloutEngine):
    """It takes its share of the card, and never gives it back."""

    title = "Toy Engine"

    def memory(self, job, beside):
        pool = [("engine_pool", job.rollout.utilization * job.device.capacity_mib, EXACT)]
        return EngineMemory(awake=pool, generating=[], asleep=pool)


class Toy(Framework):
    name, title, current = "toy", "Toy", "1.0"
    defaults = {"toy.share": 0.5, "toy.rows": 1, "toy.tokens": 512}  # noqa: RUF012
    option_names = {"micro_batch": "toy.rows"}  # noqa: RUF012
    log_mark = "/toy/"

    def detect(self, source):
        is_toy = source.entry == "toy.train" or any(each.key.startswith("toy.") for each in source.settings)
        return Match.SURE if is_toy else Match.NO

    def read(self, inputs):
        config = self.configure(inputs.settings, inputs.versions.of(self.name))
        take = config.options.take
        rows = take("trainer.micro_batch", "toy.rows", count)
        job = inputs.job(
            gpus=1,
            nodes=1,
            lengths=Lengths(128, take("lengths.max_response", "toy.tokens", count)),
            rollout=Rollout("toy_engine", utilization=take("rollout.utilization", "toy.share", number)),
            trainer=Trainer(batch_size=16, micro_batch=rows, strategy="toy_sgd", master_dtype="bf16"),
        )
        return job, config

    def options_for(self, job, config):
        return {
            "rollout.utilization": {"toy.share": job.rollout.utilization},
            "trainer.micro_batch": {"toy.rows": job.trainer.micro_batch},
            "lengths.max_response": {"toy.tokens": job.lengths.max_response},
        }

    def behaviour(self, versions):
        return Behaviour(head=WholeLogits("always"))


TRAINER, ENGINE, FRAMEWORK = ToyTrainer(), ToyEngine(), Toy()
