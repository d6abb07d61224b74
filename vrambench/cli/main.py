"""The entry point. A command's module is imported only when that command runs.

Each module named in `COMMANDS` has either a function `command` or, for a group, a Typer `app`.
"""

import io
import os
import sys
from collections.abc import Sequence
from importlib import import_module

import typer

from vrambench._version import __version__
from vrambench.errors import VrambenchError, suggest

COMMANDS = (
    "predict",
    "plan",
    "diagnose",
    "measure",
    "calibrate",
    "tune",
    "inputs",
    "baseline",
    "evaluate",
    "replay",
    "leaderboard",
    "protocol",
    "release",
    "report",
)


def build_app(names: Sequence[str] = COMMANDS) -> typer.Typer:
    """The application with the named commands."""
    app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)

    @app.callback(context_settings={"help_option_names": ["-h", "--help"]})
    def about() -> None:
        """Will this RL training job fit on my GPUs? Start with: vrambench predict train.sh --gpu H100"""

    for name in names:
        module = import_module(f"vrambench.cli.{name}")
        if hasattr(module, "app"):
            app.add_typer(module.app, name=name)
        else:
            app.command(name)(module.command)
    return app


def main(arguments: Sequence[str]) -> int:
    """Run one command and return its exit code."""
    first = arguments[0] if arguments else "--help"
    if first == "--version":
        print(f"vrambench {__version__}")
        return 0
    try:
        if first not in COMMANDS and not first.startswith("-"):
            raise VrambenchError(f"no command {first!r}.{suggest(first, COMMANDS)} See vrambench --help.")
        app = build_app([first] if first in COMMANDS else COMMANDS)
        app(list(arguments) or [first], prog_name="vrambench")
    except VrambenchError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except SystemExit as exit_:
        return exit_.code if isinstance(exit_.code, int) else int(exit_.code is not None)
    return 0


def run() -> None:
    """The console script."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A name that the terminal's encoding lacks must not cost the user the answer.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        code = main(sys.argv[1:])
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader, such as `head`, has left; keep the interpreter from flushing into the closed pipe.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        code = 141
    sys.exit(code)
