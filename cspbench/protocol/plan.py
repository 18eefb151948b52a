"""Turns a user's `Config` into exactly what a run will do, before any model is loaded."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import get_args

from cspbench import backend, data
from cspbench.backend.models.families import family_of, is_quantized
from cspbench.contract.config import Config, Split
from cspbench.contract.method import Method
from cspbench.contract.recipes import RECIPES
from cspbench.data.orders import named_orders, order_name
from cspbench.data.selection import (
    databases_of,
    fingerprint,
    partial_tasks,
    row_limits,
    select_rows,
    with_shots,
)
from cspbench.errors import UserError, require_known
from cspbench.identity.files_read import FilesRead
from cspbench.identity.model_source import ModelSource, find_model, model_files
from cspbench.identity.source_code import code_digest, files_read_by
from cspbench.language import Language
from cspbench.llm import Engine, find_engine
from cspbench.options import flatten, resolve
from cspbench.plugins import find_method, installed
from cspbench.plugins.tracker import Tracker
from cspbench.records.result import Data, Result, Scored, Setup
from cspbench.records.store import RunFolder
from cspbench.values.database import Database
from cspbench.values.settings import CommonOptions, Family
from cspbench.values.stream import Example, InputStyle, Splits, Stream, Task

TestRows = Sequence[tuple[int, Example]]
"""Test rows, each after the position of its task."""


@dataclass(frozen=True)
class RunPlan:
    config: Config
    method: type[Method]
    language: Language
    options: CommonOptions
    model: ModelSource
    llm: Engine | None
    tasks: list[Splits]
    """In run order. `test` holds the rows that fill the matrix, which may be the dev rows."""
    setup: Setup
    trackers: list[type[Tracker]]

    @cached_property
    def databases(self) -> dict[str, Database]:
        return databases_of(self.tasks)

    @cached_property
    def files(self) -> FilesRead:
        """The method's data files, apart from the models and databases that `setup` covers."""
        models = [self.model.location, *(self.setup.options[x] for x in self.setup.option_files)]
        databases = [x.path for x in self.databases.values() if x.path]
        return files_read_by(self.method, [*(Path(x).expanduser() for x in models), *databases])

    def has_same_files(self, result: Result) -> bool:
        """Whether the data files that a run read are unchanged. One that never began read none."""
        has_begun = result.finished_tasks or result.diverged
        return not (has_begun and self.files.changed(result.files_read))

    def folder(self) -> RunFolder:
        """Return the folder that holds this run, or that will."""
        first = RunFolder.of(self.setup, Path(self.config.out).expanduser())
        return first.or_sibling(self.has_same_files)

    def task(self, position: int) -> Task:
        """Return what the method may learn from at this position."""
        splits, needs = self.tasks[position], self.method.needs
        limits = row_limits(self.setup.recipe, self.config.limit)
        is_capped = self.config.limit or RECIPES[self.setup.recipe].caps_synthetic_rows
        return Task(
            position=position,
            train=list(splits.train),
            dev=list(splits.dev),
            unlabelled=[row.question() for row in splits.unlabelled] if needs.unlabelled else [],
            limit=limits.train if limits and is_capped else None,
        )

    def test_rows(self, position: int) -> TestRows:
        """Return the test rows of every task so far, and of the next if the method has an FWT."""
        tasks = self.tasks[: position + 1 + self.setup.looks_ahead]
        return [(number, row) for number, task in enumerate(tasks) for row in task.test]


def make_plan(config: Config) -> RunPlan:
    method = find_method(config.method) if isinstance(config.method, str) else config.method
    stream = data.find_stream(config.stream) if isinstance(config.stream, str) else config.stream
    recipe, style = config.recipe or stream.default_recipe, config.input or stream.default_input
    _check(config, recipe, style)
    language = installed().language(stream.language)
    model = find_model(config.model or RECIPES[recipe].model)
    family = model_family(config)
    quantized = _has_own_model(config) and is_quantized(model.location)
    resolved = partial(
        resolve, method, recipe, family=family, quantized=quantized, language=language.name
    )
    options, defaults = resolved(config.options, llm=config.llm is not None), flatten(resolved({}))
    _check_declarations(method, defaults)
    _check_language(language, method.name, options, style)
    if options.required_family not in (None, family):
        raise UserError(
            f"With these options, {method.name} needs a {options.required_family} model, and "
            f"{model.name} is not one. Give one with --model."
        )
    trackers = list(map(installed().tracker, dict.fromkeys(config.track)))
    llm = _llm(config, method.name) if method.needs.llm or options.uses_llm else None

    data.ensure(stream.sources)
    all_tasks = stream.load()
    order = _order(config, stream, len(all_tasks))
    if config.shots and len(order) == 1:
        raise UserError("--shots applies to the tasks after the first, and this order has none.")
    limits = row_limits(recipe, config.limit)
    tasks = {
        number: select_rows(all_tasks[number], limits, config.split, style, language)
        for number in order
    }
    ordered = with_shots(list(tasks.values()), config.shots, config.split)
    _check_rows(stream, ordered, config.split)
    language.check_tasks(stream.name, tasks.values())

    setup = Setup(
        method=method.name,
        method_code=code_digest(method),
        options=flatten(options),
        overrides={key: value for key, value in flatten(options).items() if value != defaults[key]},
        always_shown=method.shown_options(language.name),
        needs=asdict(replace(method.needs, llm=llm is not None)),
        learns=method.learns,
        bound=method.is_bound or method.needs.task_id,
        stream=stream.name,
        language=language.name,
        order=order,
        order_name=order_name(order, stream, len(all_tasks)),
        task_names=[task.name for task in ordered],
        partial_tasks=partial_tasks(ordered),
        recipe=recipe,
        model=model.name,
        family=family,
        model_files=model.files,
        option_files=_option_files(flatten(options)),
        llm=llm.name if llm else None,
        llm_files=llm.files if llm else None,
        seed=config.seed,
        limit=config.limit,
        shots=config.shots,
        epochs=config.epochs,
        split=config.split,
        input=style,
        test_sizes=[len(task.test) for task in ordered],
        unlabelled=sum(len(task.unlabelled) for task in ordered if method.needs.unlabelled),
        data=Data(
            fingerprint=fingerprint(tasks, style, language),
            databases=language.file_digests(row for x in tasks.values() for row in x.rows()),
        ),
        versions={
            "backend": backend.VERSION,
            "scoring": language.version,
            **language.input_versions(style),
            **({"check": language.check_version} if options.decoding.check else {}),
        },
    )
    return RunPlan(config, method, language, options, model, llm, ordered, setup, trackers)


def model_family(config: Config) -> Family:
    """Return the model's family. A recipe's model is a T5, so that needs no network."""
    return family_of(find_model(str(config.model)).location) if _has_own_model(config) else "t5"


def _has_own_model(config: Config) -> bool:
    return bool(config.model) and config.model not in [x.model for x in RECIPES.values()]


def _option_files(options: Mapping[str, object]) -> dict[str, str]:
    texts = {key: value for key, value in options.items() if isinstance(value, str) and value}
    return {key: files for key, value in texts.items() if (files := model_files(value))}


def _llm(config: Config, method: str) -> Engine:
    if config.llm is None:
        raise UserError(
            f"With this recipe and these options, {method} needs an LLM. Give --llm the address "
            "of an OpenAI-compatible server, or the name of a model."
        )
    return find_engine(config.llm, config.device) if isinstance(config.llm, str) else config.llm


def _check(config: Config, recipe: str, style: str) -> None:
    require_known("recipe", recipe, RECIPES)
    require_known("split", config.split, get_args(Split))
    require_known("input", style, get_args(InputStyle))
    for flag in ("limit", "shots", "epochs"):
        if (number := getattr(config, flag)) is not None and number < 1:
            raise UserError(f"--{flag} must be at least 1, not {number}.")
    limits = row_limits(recipe, config.limit)
    if config.shots and limits and config.shots > limits.train:
        cause = "--limit" if config.limit else f"the {recipe} recipe"
        raise UserError(
            f"--shots {config.shots} is more than the {limits.train} training rows that {cause} "
            "keeps of a task. Give fewer shots, or a higher --limit."
        )
    if config.cold_start and config.order is not None:
        raise UserError("--cold-start and --order both set the order. Give one.")


def _check_language(language: Language, method: str, options: CommonOptions, style: str) -> None:
    if "em" not in language.scores:
        raise UserError(f"The scores of the language {language.name} must include 'em'.")
    if taken := {*Scored.model_fields, *dir(Scored)} & set(language.scores):
        raise UserError(f"A score cannot be called {min(taken)!r}, which predictions already have.")
    if (needed := options.required_language) not in (None, language.name):
        raise UserError(
            f"With these options, {method} needs a {needed} stream, and this one is in the "
            f"language {language.name}. {options.language_reason}".strip()
        )
    for setting, is_on, hook in (
        ("--input values", style == "values", "with_input"),
        ("decoding.check", options.decoding.check, "choose_answer"),
    ):
        if is_on and getattr(type(language), hook) is getattr(Language, hook):
            raise UserError(f"{setting} would do nothing: {language.name} has no `{hook}`.")


def _check_declarations(method: type[Method], options: Collection[str]) -> None:
    """Refuse an unknown name in a method's declarations, where it would do nothing."""
    for name in method.recipes:
        require_known(f"recipe in {method.name}'s recipes", name, RECIPES)
    for declaration in ("always_shown", "without_sql"):
        for name in getattr(method, declaration):
            require_known(f"option in {method.name}'s {declaration}", name, options)


def _order(config: Config, stream: Stream, count: int) -> list[int]:
    if config.cold_start:
        if stream.cold_start is None:
            raise UserError(f"{stream.name} has no cold-start order. Give one with --order.")
        return list(stream.cold_start)
    if isinstance(config.order, str):
        named = named_orders(stream, count)
        require_known(f"order of {stream.name}", config.order, named)
        order = list(named[config.order])
    else:
        order = list(range(count) if config.order is None else config.order)
    if not order:
        raise UserError("The order has no tasks.")
    for number in order:
        if not 0 <= number < count:
            raise UserError(f"{stream.name} has tasks 0 to {count - 1}, and no task {number}.")
        if order.count(number) > 1:
            raise UserError(f"--order has task {number} more than once.")
    return order


def _check_rows(stream: Stream, tasks: Sequence[Splits], split: Split) -> None:
    for task in tasks:
        for name, rows in (("train", task.train), (split, task.test)):
            if not rows:
                why = ", which `tune` and --split dev score" if name == "dev" else ""
                if task.missing_files:
                    why += f". Its data lacks {', '.join(task.missing_files)}"
                raise UserError(f"Task {task.name} of {stream.name} has no {name} rows{why}.")
    ids = [row.id for task in tasks for row in task.test]
    if len(set(ids)) != len(ids):
        raise UserError(f"The examples of {stream.name} do not all have different ids.")
