"""Why a run died, from its log."""

from vrambench.frameworks.logs.diagnosis import Diagnosis, Outcome
from vrambench.frameworks.logs.scanner import LogScanner, diagnose_file

__all__ = ["Diagnosis", "LogScanner", "Outcome", "diagnose_file"]
