"""verl: its options to a job, and a job to its options."""

from vrambench.frameworks.verl.writer import entry_point, launch_arguments

__all__ = ["entry_point", "launch_arguments"]
