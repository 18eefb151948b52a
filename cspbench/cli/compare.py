"""`cspbench compare`"""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Literal

import typer

from cspbench.cli.console import out, say
from cspbench.errors import UserError


def compare(
    paths: Annotated[
        list[Path] | None,
        typer.Argument(help="Run folders, or folders that hold them.", show_default="runs"),
    ] = None,
    form: Annotated[Literal["table", "json"], typer.Option("--format")] = "table",
) -> None:
    """Print a table of finished runs. Only like is ranked with like."""
    from cspbench import report
    from cspbench.report import terminal

    paths = paths or [Path("runs")]
    comparison = report.compare(paths)
    for reason in comparison.left_out:
        say(f"Left out: {terminal.text(reason)}")
    if not comparison.groups:
        raise UserError(f"There is no finished run in {', '.join(map(str, paths))}.")
    if form == "json":
        rows = [
            entry.result.model_dump(mode="json")
            | {
                "group": number,
                "folder": str(entry.folder.path),
                "metrics": {score: asdict(metrics) for score, metrics in entry.metrics.items()},
            }
            for number, group in enumerate(comparison.groups)
            for entry in group.entries
        ]
        print(json.dumps(rows))
        return
    versions = {str(group.entries[0].result.versions) for group in comparison.groups}
    for group in comparison.groups:
        out.print(terminal.conditions(group.entries[0].result), style="bold")
        if len(versions) > 1:
            out.print(terminal.text(f"Versions: {group.entries[0].result.versions}"))
        out.print(terminal.group_table(group))
        if group.shared_databases_only:
            out.print("EX is over the databases that all of these runs had.")
        out.print()
    out.print("Scores are EM/EX, in percent.")
