"""`vrambench protocol`: one module for each subcommand."""

import typer

from vrambench.cli.protocol import import_

app = typer.Typer(no_args_is_help=True, help="Studies whose predictions are sealed before their runs.")
app.command("import")(import_.command)
