"""Small inputs from public reports and from the libraries' source, each with its right answer."""

import json
from pathlib import Path

import pytest

CASES = Path(__file__).resolve().parents[2] / "shared" / "inputs" / "cases"


@pytest.mark.parametrize(
    "folder",
    sorted(case for kind in ("verdicts", "models", "readers") for case in CASES.glob(f"{kind}/*/")),
    ids=lambda folder: folder.name,
)
def test_the_answer_is_right(folder, cli, monkeypatch):
    case = json.loads((folder / "case.json").read_text())
    monkeypatch.chdir(folder)
    result = cli(*case["args"], "--json")
    if result.code == 2 and "or_refused_naming" in case:
        assert case["or_refused_naming"] in result.err
        return
    assert result.code == 0, result.err
    for key, right in case["expect"].items():
        assert result.json[key] in (right if isinstance(right, list) else [right]), case["why"]
