"""`vrambench release`."""

import shlex
import sys
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from vrambench.cli.common import JsonFlag, print_json
from vrambench.dataset.hub import DEFAULT_REPOSITORY, Repository
from vrambench.errors import InputError
from vrambench.files.text import printable

if TYPE_CHECKING:
    from vrambench.release.checks import ReleaseCheck

_BUILD = "Make release.json, a manifest and a .tar.zst from the bundled data and any studies or runs."
_EXPORT = "Write a folder for `hf upload`: Parquet tables, a data set card, credit and licence."
_SOURCES = "What to add: sealed studies, runs, folders of either, run tables, or other releases."
_IMPORTED = Path("rlvrambench-release")
_COUNTS = ("configurations", "labelled_configurations", "runs", "stage_peaks", "tasks", "queries")
Text = str | None
Texts = list[str] | None
_WORDS = {
    "passed": ("ok", "green"),
    "failed": ("FAILED", "bold red"),
    "skipped": ("not checked", "yellow"),
    "noted": ("note", "yellow"),
}
_SOURCE_HELP = (
    "A release, a pulled repository or the original study's release.json; by default, the bundled one."
)


def _option(flag: str, metavar: str, text: str, *short: str) -> Any:
    return typer.Option(flag, *short, metavar=metavar, help=text)


def import_(
    folder: Annotated[
        Path, typer.Argument(metavar="DIR", help="The published benchmark/ folder, or the one above it.")
    ],
    output: Annotated[Path, _option("--output", "DIR", "Where to write the release.", "-o")] = _IMPORTED,
    tasks: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Where to write the tasks; by default, in the release.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Check the published RLVRAMBench tables and convert them to a release, for use with --data."""
    from vrambench.bench.importing import import_published
    from vrambench.release.describe import Contents, describe_import

    imported = import_published(folder, output, tasks)
    document = describe_import(output, Contents(imported.dataset, imported.suite), tasks)
    counts = {key: document[key] for key in _COUNTS}
    counts |= {
        "confirmed_labels": imported.confirmed_labels,
        "unconfirmed_labels": imported.unconfirmed_labels,
    }
    if as_json:
        print_json({"output": str(output), **counts})
        return
    print(
        "Wrote {runs:,} runs of {configurations:,} configurations ({labelled_configurations:,} labelled) and "
        "{tasks:,} tasks to {output}.".format(output=output, **counts)
    )
    if imported.confirmed_labels:
        print(f"{imported.confirmed_labels} published labels were recomputed from their runs, and agree.")
    if imported.unconfirmed_labels:
        print(f"{imported.unconfirmed_labels} labels are taken as published: no runs.csv has their runs.")


def pull(
    repo: Annotated[
        str, typer.Argument(metavar="[REPO]", help="A data set on the Hugging Face Hub, as OWNER/NAME.")
    ] = DEFAULT_REPOSITORY,
    revision: Annotated[
        Text, _option("--revision", "REV", "A branch, tag or commit; by default, main.")
    ] = None,
    archive: Annotated[
        bool, typer.Option("--archive", help="Also download the archives of raw evidence.")
    ] = False,
    path: Annotated[Text, _option("--path", "DIR", "The folder of the tables, if it has several.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Download, verify and import a data set, so that --data takes its name."""
    from vrambench.release.pull import DamagedError, pull_release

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
    _show_checks(pulled.verification.checks)
    lines = [f"{'Pulled' if pulled.downloaded else 'Already pulled:'} {repository.name} at {pulled.commit}."]
    lines += [f"Archive: {path}" for path in pulled.archives]
    if pulled.from_bundled:
        lines += ["The download lacks these, so they were taken from the bundled release:"]
        lines += [f"  {part}" for part in pulled.from_bundled]
    print(printable("\n".join([*lines, f"Use it with --data {repository}"])))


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
        from vrambench.release.scrub import ScrubOptions

        about = About(name, repo, source_commit=commit, contributors=tuple(credit or ()))
        scrubbing = ScrubOptions(tuple(scrub or ()), tuple(keep or ()))
        built = build_release(Recipe(tuple(sources or ()), data, about, scrubbing, archive, for_hub), output)
        if as_json:
            figures = {"added_runs": built.added_runs, "duplicate_runs": built.duplicate_runs}
            print_json({"output": str(output), **figures, "notes": built.notes} | built.document)
            return
        document, place = built.document, shlex.quote(str(output))
        size = f"{document['runs']:,} runs of {document['configurations']:,} configurations"
        lines = [f"Wrote {document['release']} to {output}: {size}."]
        if built.added_runs or built.duplicate_runs:
            lines.append(f"Runs added: {built.added_runs:,}. Duplicates dropped: {built.duplicate_runs:,}.")
        if packed := document["archive"]:
            size = f"{document['archive_members']:,} files, {packed['size_bytes'] / 1e6:,.1f} MB"
            lines.append(f"Archive: {packed['path']} ({size}).")
        if document["scrubbed_files"]:
            lines.append(
                f"Files that names were removed from: {document['scrubbed_files']:,}. "
                "Look through them before you publish, with `vrambench release extract`."
            )
        upload = f"Upload it with: hf upload {repo or 'OWNER/NAME'} {place} . --repo-type dataset"
        next_step = upload if for_hub else f"Check it with: vrambench release verify {place}"
        print(printable("\n".join([*lines, *built.notes, next_step])))

    command.__doc__ = _EXPORT if for_hub else _BUILD
    return command


def verify(
    source: Annotated[
        str | None, typer.Argument(metavar="[DIR]", help=_SOURCE_HELP, show_default=False)
    ] = None,
    strict: Annotated[
        bool, typer.Option("--strict", help="Fail also if a check lacks a file, such as the archive.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Check a release's schema, hashes and counts, and compute its labels and baseline scores again."""
    from vrambench.release.verify import verify_release

    verification = verify_release(source)
    skipped = len(verification.with_status("skipped"))
    passed = verification.passed and not (strict and skipped)
    if as_json:
        print_json(verification.to_dict() | {"status": "passed" if passed else "failed"})
    else:
        _show_checks(verification.checks)
        unmade = f"; checks that could not be made: {skipped}" if skipped else ""
        verdict = "passed" if passed else "failed"
        print(printable(f"{verification.release or verification.place}: {verdict}{unmade}."))
    raise typer.Exit(0 if passed else 1)


def _show_checks(checks: Iterable["ReleaseCheck"]) -> None:
    """One row for each check."""
    from rich.table import Table
    from rich.text import Text

    from vrambench.report.console import console

    table = Table.grid(padding=(0, 2))
    for wraps in (False, False, True):
        table.add_column(no_wrap=not wraps, overflow="fold")
    for check in checks:
        table.add_row(Text(*_WORDS[check.status]), Text(printable(check.name)), Text(printable(check.detail)))
    console().print(table)


def extract(
    source: Annotated[
        str, typer.Argument(metavar="DIR", help="A release, or a repository pulled with --archive.")
    ],
    output: Annotated[Path, _option("--output", "DIR", "A new or empty folder.", "-o")],
    as_json: JsonFlag = False,
) -> None:
    """Unpack a release's archive, checking every file against the manifest."""
    from vrambench.release.opened import extract_release, open_release
    from vrambench.release.verify import release_place

    release = open_release(release_place(source))
    extract_release(release, output)
    files = release.document["archive_members"]
    if as_json:
        print_json({"output": str(output), "release": release.document["release"], "files": files})
    else:
        print(printable(f"Checked and unpacked {files:,} files to {output}."))


app = typer.Typer(no_args_is_help=True, help="Import, build, verify and share releases of measured runs.")
app.command("import")(import_)
app.command("pull")(pull)
app.command("build")(_command(for_hub=False))
app.command("verify")(verify)
app.command("extract")(extract)
app.command("export")(_command(for_hub=True))
