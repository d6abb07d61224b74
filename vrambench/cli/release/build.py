"""`vrambench release build`."""

import shlex

from vrambench.cli.common import JsonFlag
from vrambench.cli.release import making


def command(
    output: making.OutputOption,
    sources: making.SourcesArgument = None,
    data: making.BaseOption = None,
    name: making.NameOption = None,
    repo: making.RepoOption = None,
    source_commit: making.CommitOption = None,
    credit: making.CreditOption = None,
    scrub: making.ScrubOption = None,
    keep: making.KeepOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Make release.json, a manifest and a .tar.zst from the bundled data and any studies or runs."""
    from vrambench.release.build import Recipe, build_release
    from vrambench.release.describe import About
    from vrambench.release.scrub import Wishes

    about = About(name, repo, source_commit=source_commit, contributors=tuple(credit or ()))
    recipe = Recipe(tuple(sources or ()), data, about, Wishes(tuple(scrub or ()), tuple(keep or ())))
    next_step = "Check it with: " + shlex.join(["vrambench", "release", "verify", str(output)])
    making.show(build_release(recipe, output), output, next_step, as_json=as_json)
