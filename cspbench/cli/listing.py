"""The commands that list what is installed."""

import json
from typing import Annotated

import typer
from rich.table import Table

from cspbench.catalog import imported_folder
from cspbench.cli.console import out, say
from cspbench.plugins import installed

AsJson = Annotated[bool, typer.Option("--json", help="Print a list of JSON objects.")]


def report_failures() -> None:
    for plugin, cause in installed().failures.items():
        say(f"The plugin {plugin} could not be loaded: {cause}")


def streams(as_json: AsJson = False) -> None:
    """List the streams."""
    report_failures()
    listed = installed().streams.values()
    missing = {
        stream.name: [source for source in stream.sources if not imported_folder(source)]
        for stream in listed
    }
    if as_json:
        objects = [
            {
                "name": stream.name,
                "summary": stream.summary,
                "cold_start": stream.cold_start,
                "default_recipe": stream.default_recipe,
                "default_input": stream.default_input,
                "sources": stream.sources,
                "missing_sources": missing[stream.name],
            }
            for stream in listed
        ]
        print(json.dumps(objects, indent=2))
        return
    table = Table("Stream", "Summary", "Data", box=None, pad_edge=False)
    for stream in listed:
        needed = ", ".join(missing[stream.name])
        table.add_row(stream.name, stream.summary, f"needs {needed}" if needed else "ready")
    out.print(table)
