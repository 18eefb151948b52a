"""The `cspbench` command: each subcommand parses, calls the library and prints."""

import sys

import typer

from cspbench.cli import authoring, compare, data, listing, run, trained
from cspbench.cli.console import say
from cspbench.cli.score import score
from cspbench.errors import RunError, UserError

app = typer.Typer(
    help="A benchmark harness for continual text-to-SQL parsing.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(run.run)
app.command()(compare.compare)
app.command()(listing.methods)
app.command()(listing.streams)
app.add_typer(data.app, name="data")
app.command()(score)
app.command()(trained.show)
app.command()(trained.ask)
app.command()(trained.export)
app.command()(authoring.new_method)
app.command()(authoring.check)


def main() -> None:
    try:
        app()
    except UserError as error:
        say(f"Error: {error}")
        sys.exit(2)
    except (RunError, OSError) as error:
        say(f"Error: {error}")
        sys.exit(1)
