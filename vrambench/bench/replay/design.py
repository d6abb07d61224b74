"""The replay's design: its cases by ids, and its limits."""

from dataclasses import dataclass
from typing import Any

from vrambench.dataset.published import Published
from vrambench.errors import InputError
from vrambench.files.schema import read_json


@dataclass(frozen=True, slots=True)
class CandidateDesign:
    """A slot is one planned run; its first attempt has the slot's id as its run id."""

    candidate_id: str
    donor: str  # a configuration id
    screen_slot: str
    evaluation_slots: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class CaseDesign:
    """Candidates stand in the order in which the study screened them."""

    case_id: str
    candidates: tuple[CandidateDesign, ...]


@dataclass(frozen=True, slots=True)
class Design:
    """An attempt may be replaced only after it failed for one of the `replacement_reasons`."""

    cases: tuple[CaseDesign, ...]
    budgets: tuple[int, ...]
    replacements_per_slot: int
    replacements_in_all: int
    replacement_reasons: tuple[str, ...]


def published_design(published: Published) -> Design | None:
    """The design in panels/decision_design.json, if the folder has it."""
    path = published.root / "panels" / "decision_design.json"
    if not path.is_file():
        return None
    document = read_json(path)
    try:
        return Design(
            cases=tuple(map(_case, document["cases"])),
            budgets=tuple(map(int, document["budgets_per_case"])),
            replacements_per_slot=int(document["max_replacements_per_slot"]),
            replacements_in_all=int(document["max_replacements_total"]),
            replacement_reasons=tuple(document["replacement_reasons"]),
        )
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path} is not the study's decision design ({error!r}). Fetch it again.") from None


def _case(case: Any) -> CaseDesign:
    slots = {candidate["candidate_id"]: candidate["slot_ids"] for candidate in case["candidates"]}
    if sorted(slots) != sorted(case["query_order"]):
        raise ValueError(f"the query order of {case['case_id']} does not name each candidate once")
    candidates = []
    for key in case["query_order"]:
        (screen,) = slots[key]["screen"]
        donor = case["donors"][key]["configuration_id"]
        candidates.append(CandidateDesign(key, donor, screen, tuple(slots[key]["evaluation"])))
    return CaseDesign(case["case_id"], tuple(candidates))
