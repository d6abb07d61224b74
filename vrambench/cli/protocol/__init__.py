"""`vrambench protocol`."""

import typer

from vrambench.cli.protocol import design, running, sealing

app = typer.Typer(
    no_args_is_help=True, help="Design, seal, run and score a study whose predictions come first."
)
app.command(cls=design.SeveralValues)(design.new)
for command in (design.inputs, sealing.seal, sealing.timestamp, running.run, running.bundle):
    app.command()(command)
for command in (sealing.amend, running.status, running.collect, sealing.verify):
    app.command()(command)
app.command("import")(design.import_)
