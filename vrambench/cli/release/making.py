"""What `release build` and `release export` share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from vrambench.cli.common import print_json

if TYPE_CHECKING:
    from vrambench.release.build import Built

Texts = list[str] | None
SourcesArgument = Annotated[
    Texts,
    typer.Argument(
        metavar="[SOURCES]...",
        help="What to add: sealed studies, runs, folders of either, run tables, or other releases.",
        show_default=False,
    ),
]
OutputOption = Annotated[
    Path,
    typer.Option("--output", "-o", metavar="DIR", help="A new or empty folder, or a release to replace."),
]
BaseOption = Annotated[
    str | None,
    typer.Option("--data", metavar="DIR", help="The release to start from, in place of the bundled one."),
]
NameOption = Annotated[
    str | None, typer.Option("--name", metavar="NAME", help="The release's name; by default, from its hash.")
]
RepoOption = Annotated[
    str | None, typer.Option("--repo", metavar="OWNER/NAME", help="The Hub repository that it is meant for.")
]
CommitOption = Annotated[
    str | None, typer.Option("--source-commit", metavar="HASH", help="The commit to record as its source.")
]
CreditOption = Annotated[
    Texts, typer.Option("--credit", metavar="TEXT", help="Who measured the added runs. May be repeated.")
]
ScrubOption = Annotated[
    Texts, typer.Option("--scrub", metavar="WORD", help="One more name or path to remove. May be repeated.")
]
KeepOption = Annotated[
    Texts, typer.Option("--keep", metavar="WORD", help="A word that looks like a name, and may stay.")
]


def show(built: "Built", output: Path, next_step: str, *, as_json: bool) -> None:
    """Say what was written, and what was left out."""
    from vrambench.report.console import printable

    document = built.document
    if as_json:
        figures = {"added_runs": built.added_runs, "duplicate_runs": built.duplicate_runs}
        print_json({"output": str(output), **figures, "notes": built.notes} | document)
        return
    lines = [
        "Wrote {release} to {0}: {runs:,} runs of {configurations:,} configurations.".format(
            output, **document
        )
    ]
    if built.added_runs or built.duplicate_runs:
        lines.append(f"Runs added: {built.added_runs:,}. Duplicates dropped: {built.duplicate_runs:,}.")
    if archive := document["archive"]:
        size = f"{document['archive_members']:,} files, {archive['size_bytes'] / 1e6:,.1f} MB"
        lines.append(f"Archive: {archive['path']} ({size}).")
    if document["scrubbed_files"]:
        lines.append(
            f"Files that names were removed from: {document['scrubbed_files']:,}. "
            "Look through them before you publish: vrambench release extract."
        )
    print(printable("\n".join([*lines, *built.notes, next_step])))
