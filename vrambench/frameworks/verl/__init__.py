"""verl's configuration, read into a job and written back."""

from vrambench.frameworks.verl.behaviour import verl_behaviour
from vrambench.frameworks.verl.writer import entry_point, launch_arguments
from vrambench.memory.behaviour import FRAMEWORKS, Behaviour
from vrambench.spec import Versions

__all__ = ["entry_point", "launch_arguments"]


class Verl:
    title = "verl"
    launcher = "vrambench.frameworks.verl.launcher:LAUNCHER"
    extrapolation_error = None

    def behaviour(self, versions: Versions) -> Behaviour:
        return verl_behaviour(versions.verl)


FRAMEWORKS.register("verl", Verl())
