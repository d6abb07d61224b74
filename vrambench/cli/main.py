"""The entry point. A command's module is imported only when that command runs.

A command's module has either a function `command` or, for a group, a Typer `app`.
"""

import gc
import io
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import typer
from typer.core import TyperCommand, TyperGroup

from vrambench._version import __version__
from vrambench.cli.common import OutputError, guarded_streams
from vrambench.errors import VrambenchError, suggest
from vrambench.files.text import printable

COMMANDS = (
    "predict",
    "plan",
    "diagnose",
    "web",
    "measure",
    "calibrate",
    "tune",
    "contribute",
    "inputs",
    "baseline",
    "evaluate",
    "replay",
    "leaderboard",
    "protocol",
    "release",
    "report",
)
_IN_BENCHMARK = ("inputs", "baseline", "evaluate")  # functions of the one module `benchmark`


@contextmanager
def _printable_usage_errors() -> Iterator[None]:
    """Typer quotes the user's arguments on a console of its own. Its errors' class varies by version."""
    try:
        yield
    except Exception as error:
        if hasattr(error, "format_message") and hasattr(error, "message"):
            error.message = printable(error.message)
        raise


class _Commands(TyperGroup):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        with _printable_usage_errors():
            return super().parse_args(ctx, args)

    def invoke(self, ctx: Any) -> Any:
        with _printable_usage_errors():
            return super().invoke(ctx)


class _TakesFlags(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """A flag that is like none of the command's own may be the framework's, as `plan` prints them."""
        try:
            return super().parse_args(ctx, list(args))
        except Exception as error:
            name = getattr(error, "option_name", "")
            is_slip = getattr(error, "possibilities", None) and "_" not in name
            if type(error).__name__ != "NoSuchOption" or is_slip or not name.startswith("--"):
                raise
        ctx.ignore_unknown_options = True
        return super().parse_args(ctx, args)


def build_app(names: Sequence[str] = COMMANDS, passes_flags: bool = False) -> typer.Typer:
    """The application with the named commands. With `passes_flags`, unknown flags are a script's own."""
    app = typer.Typer(
        cls=_Commands, add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False
    )

    @app.callback(context_settings={"help_option_names": ["-h", "--help"]})
    def about() -> None:
        """Will this RL training job fit on my GPUs? Start with: vrambench predict train.sh --gpu H100"""

    for name in names:
        module = import_module(f"vrambench.cli.{'benchmark' if name in _IN_BENCHMARK else name}")
        if hasattr(module, "app"):
            app.add_typer(module.app, name=name)
        else:
            kind = _TakesFlags if name in ("predict", "plan") else None
            command = app.command(name, cls=kind, context_settings={"ignore_unknown_options": passes_flags})
            command(getattr(module, name if name in _IN_BENCHMARK else "command"))
    return app


def main(arguments: Sequence[str]) -> int:
    """Run one command and return its exit code."""
    with guarded_streams():
        try:
            code = _command(arguments)
            sys.stdout.flush()
        except OutputError as error:
            if error.reader_left:  # such as `head`; a shell reports SIGPIPE so
                return 141
            print(f"error: standard output cannot be written: {error}.", file=sys.stderr)
            return 2
    return code


def _command(arguments: Sequence[str]) -> int:
    first = arguments[0] if arguments else "--help"
    if first == "--version":
        print(f"vrambench {__version__}")
        return 0
    try:
        if first not in COMMANDS and not first.startswith("-"):
            raise VrambenchError(f"no command {first!r}.{suggest(first, COMMANDS)} See vrambench --help.")
        has_script = first in ("predict", "plan") and any(each.endswith(".py") for each in arguments)
        app = build_app([first] if first in COMMANDS else COMMANDS, has_script)
        app(list(arguments) or [first], prog_name="vrambench")
    except VrambenchError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except OSError as error:
        if error.filename is None:
            raise
        print(f"error: {error.filename}: {error.strerror}.", file=sys.stderr)
        return 2
    except SystemExit as exit_:
        return exit_.code if isinstance(exit_.code, int) else int(exit_.code is not None)
    return 0


def run() -> None:
    """The console script."""
    gc.set_threshold(100_000)  # modules are most of what a command makes, and none of them is garbage
    # A standard stream that was closed would give its number to the next file that is opened.
    while (spare := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(spare, True)
    os.close(spare)
    sys.stdin = sys.stdin or io.TextIOWrapper(io.BytesIO())
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A name that the terminal's encoding lacks must not cost the user the answer.
        sys.stdout.reconfigure(errors="backslashreplace")
    code = main(sys.argv[1:])
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:
            # Or the interpreter would try again as it exits, and complain.
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    gc.freeze()  # or the interpreter searches every module for cycles as it exits
    sys.exit(code)
