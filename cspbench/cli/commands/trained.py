"""The commands that use a run: `show`, `ask` and `export`."""

import signal
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from cspbench.cli.console import out, say

RunPath = Annotated[Path, Argument(help="A run folder, or a folder that holds just one.")]
MovedModel = Annotated[
    str | None, Option(help="The pretrained model, if it is no longer where the run found it.")
]


def show(
    run: RunPath,
    wrong: Annotated[int, Option(min=0, help="The most questions to print.")] = 10,
    score: Annotated[
        str | None,
        Option(help="The score that decides, such as em or ex.", show_default="the run's first"),
    ] = None,
    task: Annotated[str | None, Option(help="Only this task's, by number or name.")] = None,
    forgotten: Annotated[
        bool, Option("--forgotten", help="The questions that were right and became wrong.")
    ] = False,
) -> None:
    """Print a run's matrix and training curves, and what it got wrong or forgot."""
    from cspbench.cli import showing
    from cspbench.records.store import find_run

    score = score or next(iter(find_run(run).result().scores), "em")
    print_run = showing.show_forgotten if forgotten else showing.show_run
    print_run(run, score, task, wrong)


def ask(
    run: RunPath,
    question: str,
    db: Annotated[
        Path | None, Option(help="For a run on SQL, the SQLite file to ask about. It is only read.")
    ] = None,
    context: Annotated[
        str, Option(help="For any other run, the question's context, as its rows gave one.")
    ] = "",
    task: Annotated[
        str | None, Option(help="The task's number or name, for a method that needs it.")
    ] = None,
    rows: Annotated[int, Option(min=0, help="The most rows to print.")] = 20,
    method: Annotated[
        str | None, Option(help="The method's file, which is executed.", show_default="the run's")
    ] = None,
    model: MovedModel = None,
    llm: Annotated[
        str | None, Option(metavar="URL|NAME", help="For a method that answers with an LLM.")
    ] = None,
    device: Annotated[str | None, Option(help="cpu, cuda or cuda:N.")] = None,
    check: Annotated[
        bool, Option(help="Prefer a beam that SQLite accepts, and repair its names and values.")
    ] = True,
) -> None:
    """Ask a trained run a question, and print its answer. SQL is also executed.

    If the query does not run, the reason replaces its rows, and the exit status is still 0.
    """
    from cspbench.asking import TrainedRun
    from cspbench.cli.showing import experts, line
    from cspbench.report import run_summary
    from cspbench.report.labels import plural

    trained = TrainedRun(run, method=method, model=model, llm=llm, device=device, check=check)
    reply = trained.ask(question, db, context=context, task=task)
    for note in reply.notes:
        say(f"Note: {run_summary.text(note)}")
    line(reply.answer, "bold")
    if reply.routing:
        line(f"Experts: {experts(trained.result, reply.routing)}")
    if not db:
        return
    out.print()
    if reply.rows is None:
        line(f"The query did not run: {reply.failure}.")
        return
    for row in reply.rows[:rows]:
        line(" | ".join("NULL" if value is None else str(value) for value in row))
    shown = f"{rows} of " if len(reply.rows) > rows else ""
    line(f"({shown}{len(reply.rows)} {plural('row', len(reply.rows))})", "dim")


def export(
    run: RunPath,
    folder: Annotated[Path, Argument(help="A new folder.")],
    model: MovedModel = None,
) -> None:
    """Write a run's models for transformers, and its experts for peft or adapters."""
    from cspbench import exporting
    from cspbench.report import run_summary

    # So that a terminated export still removes its draft.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    written = exporting.export(run, folder, model=model)
    table = run_summary.new_table(["Folder", "Kind", "Loads with"], [])
    for part in written.parts:
        table.add_row(part.path, part.kind, part.library)
    out.print(table)
    for note in written.notes:
        say(f"Note: {note}")
    say(f"\nRead and write their text through spelling.py, as {folder / 'README.md'} shows.")
