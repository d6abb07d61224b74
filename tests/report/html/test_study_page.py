import json
from pathlib import Path

import pytest

from tests.report.html.runs import run_slots

DESCRIPTION = "</p><script>alert(1)</script> & $x$"


@pytest.fixture
def study(cli, report):
    design = ("--config", "c2,c3,c5", "--gpu", "A100-40GB", "--predictor", "shipped,always_approve")
    assert cli("protocol", "new", "mine", *design, "--description", DESCRIPTION).code == 0
    return Path("mine")


def test_a_study_from_its_design_to_its_scores(cli, report, refused, study):
    page = report(study)
    assert "Not sealed" in page.text and DESCRIPTION in page.text and not page.all("svg")

    assert cli("protocol", "seal", study).code == 0
    run_slots(study, {"c2": 33_000, "c5": None})
    page = report(study / "protocol.json")
    assert "Sealed, and intact" in page.text and "2 of 3have a label" in page.text
    assert json.loads((study / "seal.json").read_text())["sha256"] in page.all("pre")[0].text
    scores = page.section("The sealed predictions").rows()
    assert list(scores)[1] == "shipped saw the targets"
    assert list(scores.values())[2][:4] == ["✕ 1", "0", "1 of 2", "1 of 1"]
    rows = page.section("Configurations").rows()
    assert rows["qwen25-3b-gsm8k-c2"][:3] == ["✓ within margin", "✓ ✓ ✓", "32.38"]
    assert "unresolved" in rows["qwen25-3b-gsm8k-c3"][0]
    assert "qwen25-3b-gsm8k-c5" in page.all("svg", "wide")[0].text and len(page.all("svg", "panel")) == 1

    log = next(study.glob("runs/*c5*/attempt-1/log.txt"))
    log.write_text("all went well")
    assert "was altered" in refused(study)


def test_a_rehearsed_study_shows_no_peak(cli, report, study, no_charts):
    assert cli("protocol", "seal", study).code == 0
    run_slots(study, {"c2": 17_000}, rehearsal=True)
    page = report(study)
    assert page.all("p", "notice")[0].text.startswith("No GPU measurement")
    assert "17,15" not in page.text and "Predicted against measured" not in page.text


def test_a_shipped_study_by_name_has_its_credit(report, no_charts):
    page = report("estimation")
    assert "not sealed by vrambench" in page.text and "Kobza" in page.section("Notes").text
    assert len(page.section("Configurations").rows()) == 13
