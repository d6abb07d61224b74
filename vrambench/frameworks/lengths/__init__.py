"""Real prompt and response lengths, from what a run logged or from its training data."""

from vrambench.frameworks.lengths.history import ObservedLengths, StepLengths
from vrambench.frameworks.lengths.read import read_lengths

__all__ = ["ObservedLengths", "StepLengths", "read_lengths"]
