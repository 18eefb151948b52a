"""`cspbench run`"""

import signal
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from cspbench.cli import console
from cspbench.cli.listing import report_failures
from cspbench.config import Config, Split
from cspbench.errors import RunError, UserError
from cspbench.options import parse_assignment
from cspbench.stream import InputStyle


def run(
    method: Annotated[str, Argument(help="A name from `cspbench methods`, or a Python file.")],
    stream: Annotated[str, Option(help="A name from `cspbench streams`, or a folder.")],
    cold_start: Annotated[
        bool, Option("--cold-start", help="Use the stream's order that begins with a small task.")
    ] = False,
    order: Annotated[str | None, Option(help="Task numbers, such as 3,2,4.")] = None,
    recipe: Annotated[
        str | None, Option(help="quick, standard or paper.", show_default="the stream's")
    ] = None,
    model: Annotated[
        str | None, Option(help="A T5's name or folder.", show_default="the recipe's")
    ] = None,
    seed: int = 0,
    assignments: Annotated[
        list[str] | None,
        Option("--set", metavar="KEY=VALUE", help="An option from `cspbench methods METHOD`."),
    ] = None,
    limit: Annotated[int | None, Option(help="The most rows of each split of each task.")] = None,
    epochs: Annotated[int | None, Option(help="The most epochs of any training stage.")] = None,
    split: Annotated[Split, Option(help="The rows that fill the matrix. Tune on dev.")] = "test",
    style: Annotated[
        InputStyle | None,
        Option("--input", help="The schema text that is read.", show_default="the stream's"),
    ] = None,
    llm: Annotated[
        str | None,
        Option(metavar="URL|NAME", help="An OpenAI-compatible server, or a model to load."),
    ] = None,
    device: Annotated[
        str | None, Option(help="cpu, cuda or cuda:N.", show_default="cuda if there is one")
    ] = None,
    out: Annotated[Path, Option(help="Where run folders go.")] = Path("runs"),
) -> None:
    """Run a method on a stream. Repeating a command finishes what is missing."""
    from cspbench import protocol
    from cspbench.cli.progress import Display
    from cspbench.report import terminal

    report_failures()
    config = Config(
        method,
        stream,
        cold_start=cold_start,
        order=None if order is None else _task_numbers(order),
        recipe=recipe,
        model=model,
        seed=seed,
        options=dict(map(parse_assignment, assignments or [])),
        limit=limit,
        epochs=epochs,
        split=split,
        input=style,
        llm=llm,
        device=device,
        out=out,
    )
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        finished = protocol.run(config, Display())
    except KeyboardInterrupt:
        raise RunError(
            "Interrupted. The same command resumes from the last finished task."
        ) from None
    console.say("")
    for part in terminal.summary(finished.result):
        console.out.print(part)
    console.say(f"Saved in {finished.folder.path}")


def _task_numbers(order: str) -> list[int]:
    try:
        return [int(number) for number in order.replace(",", " ").split()]
    except ValueError:
        raise UserError(f"--order takes task numbers such as 3,2,4, not {order!r}.") from None
