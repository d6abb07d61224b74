import csv
import json
import subprocess
import sys

import pytest

import vrambench
from vrambench.errors import InputError
from vrambench.files.schema import check


def as_csv(rows, delimiter=",", header=("query_id", "predicted_state")):
    return "\n".join(delimiter.join(row) for row in [header, *(row.values() for row in rows)]) + "\n"


SAVED = {
    "json lines": lambda rows: "\n\n".join(map(json.dumps, rows)).encode(),
    "array": lambda rows: json.dumps(rows[::-1], indent=2).encode("utf-8-sig"),
    "excel": lambda rows: as_csv(rows, ";").replace("\n", "\r\n\r\n").encode("utf-8-sig"),
    "unicode text": lambda rows: as_csv(rows, "\t").encode("utf-16"),
    "titled": lambda rows: (
        "My predictions\n\n" + as_csv(rows, " , ", ("Query ID", "Predicted State"))
    ).encode(),
    "upper case": lambda rows: as_csv(rows).upper().replace("_M", " M").encode(),
}


@pytest.fixture
def file(tmp_path, copied):
    (tmp_path / "p.csv").write_text(as_csv(copied))
    return tmp_path / "p.csv"


@pytest.mark.parametrize("style", SAVED)
def test_any_saved_form_gets_the_same_score(cli, copied, file, style):
    file.write_bytes(SAVED[style](copied))
    assert cli("evaluate", file, "--json").json == vrambench.evaluate(copied)


def test_approved_failures_come_first_and_the_score_is_saved(cli, file, tmp_path):
    result = cli("evaluate", file, "--output", tmp_path / "new/score.json")
    assert result.out.startswith("Approved failures: 2 of 104\nCorrect: 352 of 400")
    check(json.loads((tmp_path / "new/score.json").read_text()), "scores", "the score")


def test_the_output_folder_has_a_line_for_each_query(cli, file, tmp_path):
    report = cli("evaluate", file, "--output-dir", tmp_path / "out", "--json").json
    assert json.loads((tmp_path / "out/scores.json").read_text()) == report
    rows = [json.loads(line) for line in (tmp_path / "out/queries.jsonl").read_text().splitlines()]
    mistakes = [row for row in rows if row["approved_memory_failure"]]
    assert (len(rows), sum(row["correct"] for row in rows)) == (400, 352)
    assert [(row["observed_state"], row["gpus"]) for row in mistakes] == [("memory_failure", 2)] * 2
    with (tmp_path / "out/queries.csv").open() as stream:
        assert [row["query_id"] for row in csv.DictReader(stream)] == [row["query_id"] for row in rows]


def test_a_whole_file_is_scored_under_one_track(cli, file):
    report = cli("evaluate", file, "--track", "Model-Transfer", "--json").json
    assert (report["overall"]["queries"], list(report["per_track"])) == (144, ["model_transfer"])


@pytest.mark.parametrize(
    ("spoil", "messages"),
    [
        (lambda rows: rows[7:], ["7 missing query ids: query-009a04c3b1a51935", "and 2 more"]),
        (lambda rows: [*rows, rows[0]], ["1 repeated query id", "line 2 and line 402"]),
        (lambda rows: [rows[0] | {"query_id": "q9"}, *rows[1:]], ["'q9' (line 2)", "1 missing"]),
        (lambda rows: [rows[0] | {"query_id": ""}], ["line 2: query_id is blank"]),
        (
            lambda rows: [rows[0] | {"predicted_state": "within_margn"}],
            ["line 2", "Did you mean within_margin"],
        ),
        (lambda rows: [row | {"predicted_state": "unresolved"} for row in rows], ["line 6", "395 more"]),
        (lambda rows: [], ["holds no predictions"]),
    ],
)
def test_bad_predictions_exit_2_and_write_nothing(cli, copied, file, tmp_path, spoil, messages):
    file.write_text(as_csv(spoil(copied)))
    result = cli("evaluate", file, "--output", tmp_path / "score.json", "--output-dir", tmp_path / "out")
    assert (result.code, result.out, list(tmp_path.iterdir())) == (2, "", [file])
    assert all(message in result.err for message in messages)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--track", "size_transfr"), "Did you mean size_transfer"),
        (("--track", "size_transfer"), "name it with --track"),
        (("--margin", "50000"), "below the GPU's 40960"),
        (("--data", "nowhere"), "no such folder"),
    ],
)
def test_bad_options(cli, file, arguments, message):
    result = cli("evaluate", file, *arguments)
    assert result.code == 2 and message in result.err


def test_the_predictions_are_never_overwritten(cli, file):
    before = file.read_bytes()
    assert (cli("evaluate", file, "--output", file).code, file.read_bytes()) == (2, before)


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ({"failure_probability": 1.5}, "from 0 to 1"),
        ({"interval_mib": [2, 1]}, "a low and a high end"),
        ({"interval_low_mib": 1}, "a low and a high end"),
        ({"predicted_peak_mib": float("inf")}, "must be a number"),
        ({"limiting_stage": "lunch"}, "the stages are"),
    ],
)
def test_bad_optional_figures(copied, extra, message):
    with pytest.raises(InputError, match=f"row 1: .*{message}"):
        vrambench.evaluate([copied[0] | extra, *copied[1:]])


def test_a_margin_relabels_the_targets(cli, file):
    report = cli("evaluate", file, "--margin", 0, "--json").json
    counts = [report["overall"][f"target_{state}"] for state in ("within_margin", "above_margin")]
    assert (report["margin_mib"], counts) == (0, [249 + 47, 0])


def test_standard_input_and_no_pandas(file):
    code = "import sys; from vrambench.cli.main import main; "
    code += "sys.exit(main(['evaluate', '-']) or 'pandas' in sys.modules)"
    done = subprocess.run(
        [sys.executable, "-c", code], input=file.read_bytes(), capture_output=True, check=True
    )
    assert b"352 of 400" in done.stdout
