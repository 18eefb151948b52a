"""Hashes a method's code, so that editing it starts a new run and never shows an old one."""

import ast
import inspect
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import CodeType
from typing import Any
from weakref import WeakKeyDictionary

from cspbench.files import digest

_modules: dict[str, tuple[object, bytes]] = {}
"""By file: the import that was last seen of it, and its text then."""
_classes: WeakKeyDictionary[type, Mapping[Path, bytes]] = WeakKeyDictionary()


def remember(cls: type) -> None:
    """Keep the text that a class was just made from. Its files may be edited while it lives."""
    if not (place := _place(cls)):
        return
    texts, scope = {}, str(place[2])
    for module in list(sys.modules.values()):
        names = getattr(module, "__dict__", {})
        file, spec = names.get("__file__"), names.get("__spec__")
        if not isinstance(file, str) or not file.startswith(scope):
            continue
        if (
            file.endswith(".py")
            and "site-packages" not in file[len(scope) :]
            and Path(file).is_file()
        ):
            if file not in _modules or _modules[file][0] is not spec:
                _modules[file] = spec, Path(file).read_bytes()
            texts[Path(file)] = _modules[file][1]
    _classes[cls] = texts


def code_digest(method: type) -> str:
    """Covers its module and what that imports from its own package, or from beside a single file.
    Comments, docstrings and layout do not count."""
    sources: dict[object, object] = {}
    for base in method.__mro__:
        if base.__module__ in ("cspbench.method", "abc", "builtins"):
            continue
        if place := _place(base):
            _read(*place, _classes.get(base, {}), sources)
        else:
            sources[base] = _live(base, base.__module__, set())
    return digest(list(sources.values()))


def _place(cls: type) -> tuple[Path, Path, Path] | None:
    """Its file, the folder that imports start from, and where its own code ends."""
    file = getattr(sys.modules.get(cls.__module__), "__file__", None)
    if not file or not (path := Path(file)).is_file():
        return None
    depth = cls.__module__.count(".") + (path.name == "__init__.py")
    root = path.parents[depth]
    if depth:
        return path, root, path.parents[depth - 1]
    return path, root, path if root.name == "site-packages" else root


def _read(
    path: Path, root: Path, scope: Path, texts: Mapping[Path, bytes], sources: dict[object, object]
) -> None:
    if path in sources:
        return
    tree = ast.parse(texts.get(path) or path.read_bytes())
    for node in ast.walk(tree):
        if isinstance(body := getattr(node, "body", None), list):
            body[:] = [statement for statement in body if not _is_docstring(statement)]
    sources[path] = ast.unparse(tree)
    for name in _imports(tree, path, root):
        for file in (name.with_suffix(".py"), name / "__init__.py"):
            # In a checkout, the harness itself lies beside a method's file.
            if file.is_relative_to(scope) and file.is_file() and not _is_harness(file):
                _read(file, root, scope, texts, sources)


def _is_harness(file: Path) -> bool:
    return file.is_relative_to(Path(__file__).parent)


def _is_docstring(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)


def _imports(tree: ast.Module, path: Path, root: Path) -> Iterator[Path]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (root.joinpath(*alias.name.split(".")) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            start = path.parents[node.level - 1] if node.level else root
            module = start.joinpath(*(node.module or "").split("."))
            yield from (module, *(module / alias.name for alias in node.names))


def _live(value: Any, notebook: str, seen: set[int]) -> object:
    """A notebook has no file, so this describes a value and what it reaches there, as JSON."""

    def each(values: Any) -> list[object]:
        return [_live(item, notebook, seen) for item in values]

    if value is None or isinstance(value, bool | int | float | str | bytes):
        return repr(value)
    if id(value) in seen:
        return None
    if isinstance(value, dict):
        return [each(pair) for pair in value.items()]
    if isinstance(value, list | tuple):
        return each(value)
    if isinstance(value, set | frozenset):
        return sorted(each(value), key=repr)
    if isinstance(value, CodeType):
        return [value.co_code.hex(), value.co_names, each(value.co_consts)]
    value = value.fget if isinstance(value, property) else getattr(value, "__wrapped__", value)
    if getattr(value, "__module__", None) != notebook:
        return None
    seen.add(id(value))
    if inspect.isfunction(value):
        scope = value.__globals__ | dict(inspect.getclosurevars(value).nonlocals)
        used = [scope[name] for name in _names(value.__code__) if name in scope]
        return each([value.__code__, value.__defaults__, value.__kwdefaults__, *used])
    members = vars(value) if isinstance(value, type) else {}
    own = {
        name: member
        for name, member in members.items()
        if inspect.isfunction(member) or not name.startswith("__")
    }
    return _live(own, notebook, seen)


def _names(code: CodeType) -> Iterator[str]:
    yield from (*code.co_names, *code.co_freevars)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
