"""Checks what a result says of its method, its tuning and its costs. None of this needs data."""

from collections.abc import Mapping
from dataclasses import asdict, astuple, replace
from datetime import UTC, datetime
from functools import cache
from typing import get_args

from cspbench.contract.method import Method
from cspbench.contract.recipes import RECIPES
from cspbench.errors import UserError, unknown
from cspbench.identity.source_code import code_digest, is_comparable
from cspbench.options import flatten, resolve
from cspbench.plugins import installed
from cspbench.records.result import Result, Tuning
from cspbench.report import labels
from cspbench.report.metadata import added, is_checked, is_withdrawn
from cspbench.scoring.scorer import require_score
from cspbench.values.settings import CommonOptions
from cspbench.values.stream import InputStyle

_code_of = cache(code_digest)


def check_claims(result: Result) -> None:
    """Raise `UserError` if the result contradicts itself or the installed method of its name."""
    _check_settings(result)
    _check_counts(result)
    if result.tuning:
        _check_tuning(result, result.tuning)
    # A withdrawn record may be of an earlier design, which declared something else.
    if (method := installed().methods.get(result.method)) and not is_withdrawn(result):
        _check_method(result, method)


def require(result: Result, expected: Mapping[str, object], source: str) -> None:
    """Refuse a result unless these fields have the values that follow from `source`."""
    for name, value in expected.items():
        if (claimed := getattr(result, name)) != value:
            raise UserError(f"Its {name} is {claimed!r}, but {source} gives {value!r}.")


def _check_settings(result: Result) -> None:
    if result.recipe not in RECIPES:
        raise unknown("recipe", result.recipe, RECIPES)
    if not (style := next((x for x in get_args(InputStyle) if x == result.input), None)):
        raise unknown("input", result.input, get_args(InputStyle))
    input_versions = installed().language(result.language).input_versions(style)
    used = {"backend", "scoring", *input_versions, *(["check"] if is_checked(result) else [])}
    if extra := result.versions.keys() - used:
        raise UserError(f"Its versions have {min(extra)!r}, which {style} input does not use.")
    if result.model in (recipe.model for recipe in RECIPES.values()):
        require(result, {"family": "t5"}, "its model")
    if result.needs.get("task_id"):
        require(result, {"bound": True}, "being told the task")
    if bool(result.needs.get("llm")) != (result.llm is not None) or (
        result.llm is None and (result.llm_usage or result.llm_files)
    ):
        raise UserError("Its needs, llm and llm_usage disagree on whether it had an LLM.")
    _check_among_options(result, result.overrides, "overrides")
    require(result, {"error": None, "diverged": False}, "a complete run")
    if added(result) and not _is_past(added(result)):
        raise UserError(f"Its environment.added, {added(result)!r}, is not a past time in UTC.")


def _is_past(time: str) -> bool:
    try:
        when = datetime.fromisoformat(time)
    except ValueError:
        return False
    return when.tzinfo == UTC and when <= datetime.now(UTC)


def _check_counts(result: Result) -> None:
    if any(cap is not None and cap < 1 for cap in (result.limit, result.shots, result.epochs)):
        raise UserError("Its limit, shots and epochs must be at least 1.")
    if not all(0 <= (x or 0) < float("inf") for x in astuple(result.cost)):
        raise UserError("Its cost has a number that is negative or not finite.")
    for name in ("cut_answers", "rows_lacking_tables"):
        if not 0 <= (getattr(result, name) or 0) <= sum(result.test_sizes):
            raise UserError(f"Its {name} is not a count of its test rows.")
    if (kept := result.cost.stored_examples) and not result.needs.get("replay"):
        raise UserError(f"It kept {kept} examples, but its needs do not have replay.")


def _check_among_options(result: Result, values: Mapping[str, object], field: str) -> None:
    for key, value in values.items():
        if key not in result.options or result.options[key] != value:
            raise UserError(f"Its options do not have {key}={labels.as_set(value)}, from {field}.")


def _check_tuning(result: Result, tuning: Tuning) -> None:
    require_score(tuning.score, result.scores)
    points = [trial.options for trial in tuning.trials]
    if any(x.keys() != tuning.chosen.keys() or points.count(x) > 1 for x in points):
        raise UserError("Its tuning's trials are not different values of the chosen options.")
    if not (scores := tuning.dev_scores) or not all(0 <= round(x, 6) <= 100 for x in scores):
        raise UserError("Its tuning's dev scores are not percentages.")
    if tuning.chosen != next(x.options for x in tuning.trials if x.dev_score == max(scores)):
        raise UserError("Its tuning did not choose the first of its best trials.")
    _check_among_options(result, tuning.chosen, "tuning")


def _check_method(result: Result, method: type[Method]) -> None:
    source, is_installed_code = f"the method {method.name}", _has_code_of(result, method)
    if not is_installed_code:
        for other in installed().methods.values():
            if _has_code_of(result, other):
                raise UserError(f"Its method_code is that of {other.name}, not {method.name}.")

    uses_llm = result.llm is not None
    try:
        uses_llm = _resolved(result, method, {}).uses_llm
        for trial in result.tuning.trials if result.tuning else ():
            _resolved(result, method, trial.options)
    except UserError:
        if is_installed_code:  # Earlier code may have taken other options.
            raise
    needs = asdict(replace(method.needs, llm=method.needs.llm or uses_llm))
    # A need that was added later is absent from an earlier result, and counts as false.
    if (claimed := dict.fromkeys(needs, False) | result.needs) != needs:
        said, real = (labels.uses(x) or "nothing" for x in (claimed, needs))
        raise UserError(f"It says that it needs {said}, but {source} needs {real}.")

    expected: dict[str, object] = {
        "bound": method.is_bound or method.needs.task_id,
        "learns": method.learns,
    }
    if is_installed_code:
        expected |= {"title": method.title, "always_shown": method.shown_options(result.language)}
        expected |= {"other_model": method.own_model} if method.own_model else {}
    require(result, expected, source)


def _has_code_of(result: Result, method: type[Method]) -> bool:
    return is_comparable(result.method_code) and result.method_code == _code_of(method)


def _resolved(result: Result, method: type[Method], trial: Mapping[str, object]) -> CommonOptions:
    """Raise `UserError` if the method refuses a value of the result's options, or of a trial's.
    Options that no longer exist are skipped, since tables have a note on them."""
    known, llm = flatten(method.Options()), result.llm is not None
    options = {key: x for key, x in {**result.options, **trial}.items() if key in known}
    return resolve(
        method, result.recipe, options, llm=llm, family=result.family, language=result.language
    )
