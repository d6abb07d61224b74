"""`vrambench release build`, and `release export`, which adds a card and by default has no archive."""

import shlex
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from vrambench.cli.common import JsonFlag, print_json

if TYPE_CHECKING:
    from vrambench.release.build import Built

_BUILD = "Make release.json, a manifest and a .tar.zst from the bundled data and any studies or runs."
_EXPORT = "Write a folder for `hf upload`: Parquet tables, a data set card, credit and licence."
_SOURCES = "What to add: sealed studies, runs, folders of either, run tables, or other releases."

Text = str | None
Texts = list[str] | None


def _option(flag: str, metavar: str, text: str, *short: str) -> typer.models.OptionInfo:
    option: typer.models.OptionInfo = typer.Option(flag, *short, metavar=metavar, help=text)
    return option


def _command(*, for_hub: bool) -> Callable[..., None]:
    def command(
        output: Annotated[Path, _option("--output", "DIR", "A new or empty folder, or a release.", "-o")],
        sources: Annotated[Texts, typer.Argument(metavar="SOURCES", help=_SOURCES)] = None,
        data: Annotated[
            Text, _option("--data", "DIR", "The release to start from, if not the bundled.")
        ] = None,
        archive: Annotated[
            bool, typer.Option(help="Whether to archive logs, traces and seals.")
        ] = not for_hub,
        name: Annotated[Text, _option("--name", "NAME", "Its name; by default, from its hash.")] = None,
        repo: Annotated[Text, _option("--repo", "OWNER/NAME", "The Hub repository that it is for.")] = None,
        commit: Annotated[
            Text, _option("--source-commit", "HASH", "The commit to record as its source.")
        ] = None,
        credit: Annotated[Texts, _option("--credit", "TEXT", "Who measured the added runs.")] = None,
        scrub: Annotated[Texts, _option("--scrub", "WORD", "One more name or path to remove.")] = None,
        keep: Annotated[Texts, _option("--keep", "WORD", "A name that may stay.")] = None,
        as_json: JsonFlag = False,
    ) -> None:
        from vrambench.release.build import Recipe, build_release
        from vrambench.release.describe import About
        from vrambench.release.scrub import Wishes
        from vrambench.report.console import printable

        about = About(name, repo, source_commit=commit, contributors=tuple(credit or ()))
        wishes = Wishes(tuple(scrub or ()), tuple(keep or ()))
        built = build_release(Recipe(tuple(sources or ()), data, about, wishes, archive, for_hub), output)
        if as_json:
            figures = {"added_runs": built.added_runs, "duplicate_runs": built.duplicate_runs}
            print_json({"output": str(output), **figures, "notes": built.notes} | built.document)
            return
        place = shlex.quote(str(output))
        upload = f"Upload it with: hf upload {repo or 'OWNER/NAME'} {place} . --repo-type dataset"
        next_step = upload if for_hub else f"Check it with: vrambench release verify {place}"
        print(printable("\n".join([*_summary(built, output), *built.notes, next_step])))

    command.__doc__ = _EXPORT if for_hub else _BUILD
    return command


def _summary(built: "Built", output: Path) -> list[str]:
    document = built.document
    size = f"{document['runs']:,} runs of {document['configurations']:,} configurations"
    lines = [f"Wrote {document['release']} to {output}: {size}."]
    if built.added_runs or built.duplicate_runs:
        lines.append(f"Runs added: {built.added_runs:,}. Duplicates dropped: {built.duplicate_runs:,}.")
    if archive := document["archive"]:
        size = f"{document['archive_members']:,} files, {archive['size_bytes'] / 1e6:,.1f} MB"
        lines.append(f"Archive: {archive['path']} ({size}).")
    if document["scrubbed_files"]:
        lines.append(
            f"Files that names were removed from: {document['scrubbed_files']:,}. "
            "Look through them before you publish, with `vrambench release extract`."
        )
    return lines


build, export = _command(for_hub=False), _command(for_hub=True)
