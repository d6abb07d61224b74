"""Output that cannot be written, and names that a terminal would obey."""

import io
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.table import Table
from rich.text import Text

from vrambench.cli.common import guarded_streams, print_json
from vrambench.cli.main import COMMANDS, main
from vrambench.files.text import CONTROL
from vrambench.report.console import console

NAME = "a\x1b]0;title\x07\x1b[2J\x9b31m\u202eb"


class Full(io.StringIO):
    def write(self, text):
        raise OSError(28, "No space left on device")


@pytest.mark.parametrize(
    "arguments",
    [
        *([command, NAME] for command in ("predict", "plan", "diagnose", "evaluate", "calibrate", "report")),
        ["release", "verify", NAME],
        ["protocol", "status", NAME],
        ["replay", NAME],
        ["replay", f"--{NAME}"],
        [f"--{NAME}"],
    ],
)
def test_a_name_stays_text_in_an_error(cli, arguments):
    result = cli(*arguments)
    assert result.code == 2 and "title" in result.err and not CONTROL.search(result.err + result.out)


def test_a_name_stays_text_in_an_answer(cli, tmp_path):
    result = cli("baseline", "--output", tmp_path / NAME)
    assert "title" in result.out + result.err and not CONTROL.search(result.out + result.err)


def test_our_colours_pass_and_the_user_s_do_not(capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    table = Table.grid()
    table.add_row(Text(NAME, "green"))
    with guarded_streams():
        console().print(table)
    out = capsys.readouterr().out
    assert "\x1b[32m" in out and "\x1b[2J" not in out and "\x1b]" not in out


@given(text=st.text() | st.just(NAME + "\x7f"))
def test_json_keeps_every_character_and_shows_no_control(capsys, text):
    with guarded_streams():
        print_json({text: text})
    out = capsys.readouterr().out
    assert json.loads(out) == {text: text} and not CONTROL.search(out)


@pytest.mark.parametrize(
    "arguments", [["--version"], ["inputs"], ["predict", "--config", "c2"], *([c, "-h"] for c in COMMANDS)]
)
@pytest.mark.parametrize("stream", [Full(), None])
def test_output_that_cannot_be_written_is_one_line(capsys, monkeypatch, arguments, stream):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", stream)
        assert main(arguments) == 2
    assert capsys.readouterr().err.startswith("error: standard output cannot be written")


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_the_interpreter_adds_nothing_as_it_exits():
    command = [sys.executable, "-m", "vrambench", "--version"]
    outlet, inlet = os.pipe()
    os.close(outlet)
    with Path("/dev/full").open("w") as full, os.fdopen(inlet, "w") as left:
        done = [
            subprocess.run(command, stdout=to, stderr=subprocess.PIPE, check=False) for to in (full, left)
        ]
        assert subprocess.run(command, stdout=full, stderr=full, check=False).returncode == 2
    assert [(each.returncode, each.stderr.count(b"\n")) for each in done] == [(2, 1), (141, 0)]
