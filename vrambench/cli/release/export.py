"""`vrambench release export`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from vrambench.cli.common import JsonFlag
from vrambench.cli.release import making


def command(
    sources: making.SourcesArgument = None,
    output: making.OutputOption = Path("rlvrambench-export"),
    data: making.BaseOption = None,
    archive: Annotated[
        bool, typer.Option("--archive", help="Add the archive of logs, traces and seals.")
    ] = False,
    name: making.NameOption = None,
    repo: making.RepoOption = None,
    source_commit: making.CommitOption = None,
    credit: making.CreditOption = None,
    scrub: making.ScrubOption = None,
    keep: making.KeepOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Write a folder for `hf upload`: Parquet tables, a data set card, credit and licence."""
    from vrambench.release.build import Recipe, build_release
    from vrambench.release.describe import About
    from vrambench.release.scrub import Wishes

    about = About(name, repo, source_commit=source_commit, contributors=tuple(credit or ()))
    recipe = Recipe(
        tuple(sources or ()),
        data,
        about,
        Wishes(tuple(scrub or ()), tuple(keep or ())),
        archive=archive,
        card=True,
    )
    next_step = "Upload it with: " + shlex.join(
        ["hf", "upload", repo or "OWNER/NAME", str(output), ".", "--repo-type", "dataset"]
    )
    making.show(build_release(recipe, output), output, next_step, as_json=as_json)
