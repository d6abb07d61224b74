import io
import json
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.jobs import level
from tests.report.html.runs import make_run, stages_of
from vrambench.errors import InputError
from vrambench.files.locations import bundled
from vrambench.memory.forecast import forecast
from vrambench.report.html.kinds import recognise

SAVED = json.dumps(forecast(level()).to_dict(), indent=2)
SCRIPT = "python -m verl.trainer.main_ppo data.prompt_key=query_id actor_rollout_ref.rollout.n=4\n"


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        (SCRIPT, "job"),
        (SAVED, "saved forecast"),
        (SAVED[:900], "saved forecast"),
        ("My results\n\nQuery ID;Predicted State\nq;within_margin\n", "predictions"),
        ('{"query_id": 1, "predicted_state": 2, "interval_mib": 3, "limiting_stage": 4}', "predictions"),
        ('{"run_id": "a", "request_id": "b"}', "run"),
    ],
)
def test_the_content_tells_the_kind_and_the_name_does_not(tmp_path, text, kind):
    (tmp_path / "file.txt").write_text(text, encoding="utf-16")
    assert recognise(str(tmp_path / "file.txt")).kind == kind


@given(st.binary(max_size=200))
def test_any_bytes_are_recognised_or_refused(tmp_path, data):
    (tmp_path / "file").write_bytes(data)
    try:
        assert recognise(str(tmp_path / "file")).kind in ("job", "predictions")
    except InputError as error:
        assert "file" in str(error)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nothing.sh"], "nothing.sh: no such file"),
        (["empty"], "neither a run nor a study"),
        (["cut.json"], "cut.json, line"),
        (["saved.json", "--gpu", "H100"], "--gpu cannot apply to a saved forecast"),
        (["saved.json", "a.b=1"], "KEY=VALUE cannot apply"),
        (["saved.json", "run"], "Make a page for each"),
        (["run", "--worst-case"], "--worst-case cannot apply to a run"),
        (["run", "--output", "run/run.json"], "must end in .html"),
        (["run", "--output", "trace.png"], "only a forecast"),
        (["--gpu", "H100"], "name a launch script"),
        (["--config", "c2", "--track", "all"], "--track cannot apply to a job"),
        (["--config", "c2", "--output", "/dev/stdout", "--json"], "cannot share"),
        (["--track", "size"], "unknown track"),
        ([bundled("baselines", "leaderboard.json")], "holds scores"),
    ],
)
def test_bad_input(refused, arguments, message):
    Path("empty").mkdir()
    Path("saved.json").write_text(SAVED)
    Path("cut.json").write_text(SAVED[:900])
    if "run" in arguments:
        make_run(Path("run"), stages_of(0))
    assert message in refused(*arguments)


def test_an_input_is_never_overwritten(refused):
    Path("saved.html").write_text(SAVED)
    assert "would be overwritten" in refused("saved.html", "--output", "saved.html")
    assert Path("saved.html").read_text() == SAVED


def test_a_script_on_standard_input(report, no_charts, monkeypatch):
    script = SCRIPT.rstrip() + " actor_rollout_ref.model.path=Qwen/Qwen3-4B"
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(script.encode())))
    assert (
        report("-", "--gpu", "H100", "--gpus", "8").all("h1")[0].text.startswith("Qwen/Qwen3-4B on 8 x H100")
    )


def test_help_needs_no_drawing_library():
    code = (
        "import sys, vrambench.cli.report; sys.exit(any(m in sys.modules for m in ('matplotlib', 'jinja2')))"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
