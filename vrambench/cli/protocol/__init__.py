"""`vrambench protocol`."""

import typer

from vrambench.cli.protocol import design, running, sealing

app = typer.Typer(
    no_args_is_help=True, help="Design, seal, run and score a study whose predictions come first."
)
app.command(cls=design.SeveralValues)(design.new)
app.command()(design.inputs)
app.command()(sealing.seal)
app.command()(sealing.timestamp)
app.command()(running.run)
app.command()(running.bundle)
app.command()(sealing.amend)
app.command()(running.status)
app.command()(running.collect)
app.command()(sealing.verify)
app.command("import")(design.import_)
