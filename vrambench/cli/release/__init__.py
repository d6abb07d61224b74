"""`vrambench release`: one module for each subcommand."""

import typer

from vrambench.cli.release import build, extract, import_, pull, verify

app = typer.Typer(no_args_is_help=True, help="Import, build, verify and share releases of measured runs.")
app.command("import")(import_.command)
app.command("pull")(pull.command)
app.command("build")(build.build)
app.command("verify")(verify.command)
app.command("extract")(extract.command)
app.command("export")(build.export)
