"""`vrambench protocol`: one module for each subcommand."""

import typer

from vrambench.cli.protocol import (
    amend,
    bundle,
    collect,
    import_,
    inputs,
    new,
    run,
    seal,
    status,
    timestamp,
    verify,
)

app = typer.Typer(
    no_args_is_help=True, help="Design, seal, run and score a study whose predictions come first."
)
app.command("new", cls=new.SeveralValues)(new.command)
app.command("inputs")(inputs.command)
app.command("seal")(seal.command)
app.command("timestamp")(timestamp.command)
app.command("run")(run.command)
app.command("bundle")(bundle.command)
app.command("amend")(amend.command)
app.command("status")(status.command)
app.command("collect")(collect.command)
app.command("verify")(verify.command)
app.command("import")(import_.command)
