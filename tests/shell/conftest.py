import shutil
import subprocess

import pytest

from tests.needs import need_programs
from vrambench.shell import evaluate_script


@pytest.fixture(scope="session")
def bash(tmp_path_factory):
    """Run a script of the tests' own in real bash, in an empty folder, with `show` printing its arguments."""
    need_programs("bash")
    folder = tmp_path_factory.mktemp("bash")
    prelude = r"""exec 9>&1 >/dev/null; set -f; shopt -s extglob; show() { printf '%s\0' "$@" $'\1' >&9; }"""

    def run(script, arguments=()):
        return subprocess.run(
            [shutil.which("bash"), "--norc", "-c", f"{prelude}\n{script}", "train.sh", *arguments],
            env={"PATH": "/usr/bin:/bin", "LC_ALL": "C"},
            cwd=folder,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=20,
        )

    return run


@pytest.fixture(scope="session")
def agree(bash):
    """Assert that each call of `show` gets the same arguments from the evaluator as from bash."""

    def check(script, arguments=()):
        real = bash(script, arguments)
        expected = [call.split("\0")[:-1] for call in real.stdout.split("\1\0")[:-1]]
        assert expected, real.stderr
        prelude = 'show() { command show "$@"; true; }; '
        commands = evaluate_script(prelude + script, "train.sh", arguments=arguments).commands
        shown = [command.words[1:] for command in commands if command.words[0].text == "show"]
        assert [[word.text for word in words] for words in shown] == expected
        assert not [word for words in shown for word in words if word.unknown]

    return check
