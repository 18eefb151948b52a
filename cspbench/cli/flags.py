"""The flags that commands share, and the rule that none is given twice."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields
from functools import wraps
from inspect import Signature, signature
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option
from typer.core import TyperGroup

from cspbench.contract.config import Config, Split
from cspbench.contract.recipes import RECIPES
from cspbench.errors import UserError
from cspbench.options import parse_assignment, parse_assignments
from cspbench.plugins import installed
from cspbench.values.stream import InputStyle


def _completing(names: Callable[[], Iterable[str]]) -> Callable[[str], list[str]]:
    """Return a shell completer of these names. In a list with commas it completes the last."""

    def complete(incomplete: str) -> list[str]:
        before = "".join(incomplete.rpartition(",")[:2])
        return [before + name for name in names()]

    return complete


method_names = _completing(lambda: [*installed().methods, *map(str, Path().glob("*.py"))])
stream_names = _completing(lambda: installed().streams)

MethodArgument = Annotated[
    str,
    Argument(help="A name from `cspbench methods`, or a Python file.", autocompletion=method_names),
]
StreamFlag = Annotated[
    str, Option(help="A name from `cspbench streams`, or a folder.", autocompletion=stream_names)
]
ColdStart = Annotated[
    bool, Option("--cold-start", help="Use the stream's order that begins with a small task.")
]
OrderFlag = Annotated[
    str | None, Option(help="Task numbers such as 3,2,4, or a name from `cspbench streams`.")
]
ORDERS_HELP = "Any of warm, cold, random:N, 3-2-4, a named order, and published for all named ones."
Seeds = Annotated[str, Option("--seeds", "--seed", help="Such as 0,1,2.")]
GridFlag = Annotated[
    list[str] | None, Option(metavar="KEY=V1,V2", help="Values to try for an option of --set.")
]
ScoredSplit = Annotated[Split, Option(help="The rows that fill the matrix.")]
Model = Annotated[str | None, Option(help="A model's name or folder.", show_default="the recipe's")]
Assignments = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="An option from `cspbench methods METHOD`."),
]
Input = Annotated[
    InputStyle | None,
    Option(
        "--input",
        help="What is read with the question: the stream's own text, the full schema, or that "
        "with its keys and the cell values mentioned.",
        show_default="the stream's",
    ),
]


@dataclass(frozen=True)
class EachRun:
    """The flags of every command that makes runs."""

    recipe: Annotated[
        str | None,
        Option(
            help="quick, small, standard or paper.",
            show_default="the stream's",
            autocompletion=_completing(RECIPES.keys),
        ),
    ] = None
    model: Model = None
    assignments: Assignments = None
    limit: Annotated[int | None, Option(help="The most rows of each split of each task.")] = None
    shots: Annotated[
        int | None,
        Option(help="Give each task after the first this many training rows, and no dev rows."),
    ] = None
    epochs: Annotated[int | None, Option(help="The most epochs of any training stage.")] = None
    input: Input = None
    llm: Annotated[
        str | None,
        Option(metavar="URL|NAME", help="An OpenAI-compatible server, or a model to load."),
    ] = None
    device: Annotated[
        str | None, Option(help="cpu, cuda or cuda:N.", show_default="cuda if there is one")
    ] = None
    out: Annotated[Path, Option(help="Where run folders go.")] = Path("runs")
    discard_weights: Annotated[
        bool, Option("--discard-weights", help="Keep only the results and predictions of a run.")
    ] = False
    track: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="Send the training curves to a tracker, such as tensorboard."),
    ] = None

    def config(self, method: str = "", stream: str = "") -> Config:
        return Config(
            method,
            stream,
            recipe=self.recipe,
            model=self.model,
            options=parse_assignments(self.assignments or []),
            limit=self.limit,
            shots=self.shots,
            epochs=self.epochs,
            input=self.input,
            llm=self.llm,
            device=self.device,
            out=self.out,
            keep_weights=not self.discard_weights,
            track=tuple(self.track or ()),
        )


@dataclass(frozen=True)
class ManyRuns:
    """The flags that say where, and whether, a sweep's runs are made."""

    gpus: Annotated[str, Option(help="The local GPUs to use, such as 0,1.")] = ""
    per_gpu: Annotated[
        int | None,
        Option(
            "--per-gpu",
            "--jobs",
            min=1,
            max=256,
            help="Runs at once on each GPU or CPU.",
            show_default="1 on a GPU, and 1 for each core of a CPU",
        ),
    ] = None
    slurm: Annotated[bool, Option("--slurm", help="Submit a Slurm job array.")] = False
    sbatch: Annotated[
        list[str] | None, Option(metavar="KEY=VALUE", help="For Slurm, such as partition=gpu.")
    ] = None
    wait: Annotated[bool, Option(help="Whether to stay until Slurm's jobs have ended.")] = True
    missing: Annotated[
        bool, Option("--missing", help="Also skip the runs that the leaderboard has.")
    ] = False
    dry_run: Annotated[
        bool, Option("--dry-run", help="List the plan with its disk and time, and run nothing.")
    ] = False


def grouped(command: Callable[..., None]) -> Callable[..., None]:
    """Decorate a command, so that each field of its `EachRun` and `ManyRuns` becomes a flag."""
    own = signature(command).parameters
    groups = {name: x.annotation for name, x in own.items() if x.annotation in (EachRun, ManyRuns)}

    @wraps(command)
    def gather(**given: object) -> None:
        for name, group in groups.items():
            given[name] = group(**{field.name: given.pop(field.name) for field in fields(group)})
        command(**given)

    flags = [x for name, x in own.items() if name not in groups]
    flags += [x for group in groups.values() for x in signature(group).parameters.values()]
    vars(gather).update(__signature__=Signature(flags))
    gather.__annotations__ = {flag.name: flag.annotation for flag in flags}
    return gather


def items(text: str) -> list[str]:
    """Split at commas, except inside an option's [list], and drop repeated items."""
    found = (item.strip() for item in re.split(r",(?![^\[\]]*\])", text))
    return list(dict.fromkeys(filter(None, found)))


def numbers(flag: str, text: str) -> list[int]:
    try:
        return list(dict.fromkeys(map(int, items(text))))
    except ValueError:
        raise UserError(f"{flag} takes numbers such as 0,1, not {text!r}.") from None


def task_order(order: str | None) -> list[int] | str | None:
    """Return the task numbers that `--order` lists, or the name that it gives."""
    if order is None or re.fullmatch(r"[^\W\d][\w.-]*", order):
        return order
    try:
        return list(map(int, order.replace(",", " ").split()))
    except ValueError:
        raise UserError(
            f"--order takes task numbers such as 3,2,4, or a name, not {order!r}."
        ) from None


def grid_values(texts: list[str] | None) -> dict[str, list[object]]:
    grid: dict[str, list[object]] = {}
    for text in texts or ():
        key, _, values = (part.strip() for part in text.partition("="))
        if not (key and items(values)):
            raise UserError(f"--grid takes KEY=V1,V2, not {text!r}.")
        if key in grid:
            raise UserError(f"--grid has {key} twice. Give its values together, with commas.")
        grid[key] = [parse_assignment(f"{key}={value}")[1] for value in items(values)]
    return grid


class EachFlagOnce(TyperGroup):
    """Refuses `--seed 1 --seed 2` in every command. The parser would silently keep the last."""

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        resolved = super().resolve_command(ctx, args)
        command: Any
        _, command, words = resolved
        while isinstance(command, TyperGroup) and words:
            command, words = command.get_command(ctx, words[0]), words[1:]
        if command and not ctx.resilient_parsing:  # It is resilient during shell completion.
            # A mistake of another kind is left to the real parse, which explains it.
            trial = command.context_class(command, resilient_parsing=True)
            *_, given = command.make_parser(trial).parse_args(list(words))
            for flag in given:
                if given.count(flag) > 1 and not flag.multiple:
                    raise UserError(f"{'/'.join(flag.opts)} is given more than once. Give one.")
        return resolved
