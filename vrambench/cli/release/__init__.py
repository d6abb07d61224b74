"""`vrambench release`: one module for each subcommand."""

import typer

from vrambench.cli.release import import_

app = typer.Typer(no_args_is_help=True, help="Import, build, verify and share releases of measured runs.")
app.command("import")(import_.command)
