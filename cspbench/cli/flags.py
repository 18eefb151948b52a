"""The flags that `run` and `sweep` share."""

from pathlib import Path
from typing import Annotated

from typer import Option

from cspbench.config import Split
from cspbench.stream import InputStyle

Recipe = Annotated[
    str | None, Option(help="quick, standard or paper.", show_default="the stream's")
]
Model = Annotated[str | None, Option(help="A T5's name or folder.", show_default="the recipe's")]
Assignments = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="An option from `cspbench methods METHOD`."),
]
Limit = Annotated[int | None, Option(help="The most rows of each split of each task.")]
Epochs = Annotated[int | None, Option(help="The most epochs of any training stage.")]
ScoredSplit = Annotated[Split, Option(help="The rows that fill the matrix. Tune on dev.")]
Input = Annotated[
    InputStyle | None,
    Option("--input", help="The schema text that is read.", show_default="the stream's"),
]
Llm = Annotated[
    str | None, Option(metavar="URL|NAME", help="An OpenAI-compatible server, or a model to load.")
]
Device = Annotated[
    str | None, Option(help="cpu, cuda or cuda:N.", show_default="cuda if there is one")
]
Out = Annotated[Path, Option(help="Where run folders go.")]
