"""`seal.json`: the hashes of all that was fixed before the first run."""

from dataclasses import dataclass, field
from typing import Literal

from vrambench.study.code import Code

NO_PROOF_OF_TIME = (
    "A local hash cannot prove when it was made. Publish it before the first run, or have it stamped: "
    "vrambench protocol timestamp DIR --authority URL"
)


@dataclass(frozen=True, slots=True)
class SealedPredictor:
    """One method's predictions. Each has a hash of its own, so that an edited one can be named."""

    origin: Literal["rule", "file"]
    source: str  # the rule's name, or the file's
    predictions_sha256: dict[str, str]  # by configuration id
    models_sha256: dict[str, str] = field(default_factory=dict)  # by file


@dataclass(frozen=True, slots=True)
class Seal:
    """`files_sha256` is of files' bytes; every other hash is of canonical JSON."""

    frozen_at_utc: str
    protocol_sha256: str
    matrix_sha256: str
    target_configurations: int
    planned_processes: int
    predictors: dict[str, SealedPredictor]
    files_sha256: dict[str, str]
    code: Code
    numerical_environment: dict[str, str]
    sources_sha256: str | None = None  # of the measurements that the rules were given
    prompts_sha256: str | None = None  # of the bytes of the prompts' file, if the design names one
    sha256: str = ""  # of all the above; every run and ledger entry leads back to it
