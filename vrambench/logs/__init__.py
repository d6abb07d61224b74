"""Why a run died, from its log."""

from vrambench.logs.diagnosis import Diagnosis, OtherProcesses, Outcome, Owner
from vrambench.logs.scanner import LogScanner, diagnose_file

__all__ = ["Diagnosis", "LogScanner", "OtherProcesses", "Outcome", "Owner", "diagnose_file"]
