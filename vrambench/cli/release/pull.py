"""`vrambench release pull`."""

import sys
from dataclasses import replace
from typing import Annotated

import typer

from vrambench.cli.common import JsonFlag, print_json
from vrambench.cli.release.verify import show_checks
from vrambench.dataset.hub import DEFAULT_REPOSITORY, Repository
from vrambench.errors import InputError


def command(
    repo: Annotated[
        str, typer.Argument(metavar="[REPO]", help="A data set on the Hugging Face Hub, as OWNER/NAME.")
    ] = DEFAULT_REPOSITORY,
    revision: Annotated[
        str | None,
        typer.Option("--revision", metavar="REV", help="A branch, tag or commit; by default, main."),
    ] = None,
    archive: Annotated[
        bool, typer.Option("--archive", help="Also download the archives of raw evidence.")
    ] = False,
    path: Annotated[
        str | None, typer.Option("--path", metavar="DIR", help="The folder of the tables, if it has several.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Download, verify and import a data set, so that --data takes its name."""
    from vrambench.release.pull import DamagedError, pull_release
    from vrambench.report.console import printable

    if (repository := Repository.parse(repo)) is None:
        raise InputError(f"{repo!r:.200} is not a data set's name. Give it as OWNER/NAME.")
    if revision and repository.revision not in (None, revision):
        raise InputError(f"{repository} and --revision {revision} name two revisions. Give one.")
    repository = replace(repository, revision=revision or repository.revision)
    try:
        pulled = pull_release(
            repository, archive=archive, within=path, note=lambda text: print(text, file=sys.stderr)
        )
    except DamagedError as error:
        print(printable(f"error: {error}"), file=sys.stderr)
        if as_json:
            print_json({"status": "failed", "repository": repository.name, "error": str(error)})
        raise typer.Exit(1) from None
    if as_json:
        print_json(
            pulled.verification.to_dict()
            | {"repository": repository.name, "revision": pulled.commit, "downloaded": pulled.downloaded}
            | {"folder": str(pulled.folder), "archive": pulled.archive and str(pulled.archive)}
            | {"archives": list(map(str, pulled.archives)), "from_bundled_release": list(pulled.from_bundled)}
        )
        return
    show_checks(pulled.verification.checks)
    lines = [f"{'Pulled' if pulled.downloaded else 'Already pulled:'} {repository.name} at {pulled.commit}."]
    lines += [f"Archive: {path}" for path in pulled.archives]
    if pulled.from_bundled:
        lines += ["The download lacks these, so they were taken from the bundled release:"]
        lines += [f"  {part}" for part in pulled.from_bundled]
    print(printable("\n".join([*lines, f"Use it with --data {repository}"])))
