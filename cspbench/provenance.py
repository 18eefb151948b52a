"""Identifies the code and the model of a run, so that changing either starts a new one."""

import ast
import inspect
import json
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import CodeType

from cspbench.errors import UserError
from cspbench.files import digest, file_digest
from cspbench.method import Method

_MODEL_FILES = (".json", ".safetensors", ".bin", ".model")


@dataclass(frozen=True)
class ModelSource:
    name: str
    location: str
    files: str | None = None
    """A hash of the files, where the model is a folder."""
    rounded_to: str | None = None


def find_model(name_or_folder: str) -> ModelSource:
    folder = Path(name_or_folder).expanduser().resolve()
    if not folder.is_dir():
        return ModelSource(name_or_folder, name_or_folder)
    paths = sorted(path for path in folder.iterdir() if path.suffix in _MODEL_FILES)
    files = digest([file_digest(path) for path in paths])
    if not (note := folder / "origin.json").exists():
        return ModelSource(folder.name, str(folder), files)
    try:
        origin = json.loads(note.read_bytes())
        return ModelSource(str(origin["name"]), str(folder), files, origin.get("rounded_to"))
    except (ValueError, KeyError, TypeError):
        raise UserError(f'{note} must be a JSON object with the model\'s "name".') from None


def code_digest(method: type[Method]) -> str:
    """A hash of a method's modules and of those they import from their own package.
    Comments, docstrings and layout do not count."""
    sources: dict[object, object] = {}
    for base in method.__mro__[: method.__mro__.index(Method)]:
        file = getattr(sys.modules.get(base.__module__), "__file__", None)
        if file and Path(file).is_file():
            path = Path(file)
            depth = base.__module__.count(".") + (path.name == "__init__.py")
            _read(path, path.parents[depth], sources)
        else:  # Defined in a notebook.
            functions = filter(inspect.isfunction, vars(base).values())
            sources[base] = [_bytecode(function.__code__) for function in functions]
    return digest(list(sources.values()))


def _read(path: Path, root: Path, sources: dict[object, object]) -> None:
    if path in sources:
        return
    tree = ast.parse(path.read_bytes())
    for node in ast.walk(tree):
        if isinstance(body := getattr(node, "body", None), list):
            body[:] = [statement for statement in body if not _is_docstring(statement)]
    sources[path] = ast.unparse(tree)
    for imported in _imports(tree, path, root):
        _read(imported, root, sources)


def _is_docstring(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)


def _imports(tree: ast.Module, path: Path, root: Path) -> Iterator[Path]:
    package = root / path.relative_to(root).parts[0]
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names = [root.joinpath(*alias.name.split(".")) for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            start = path.parents[node.level - 1] if node.level else root
            module = start.joinpath(*(node.module or "").split("."))
            names = [module, *(module / alias.name for alias in node.names)]
        else:
            continue
        for name in names:
            for file in (name.with_suffix(".py"), name / "__init__.py"):
                if file.is_relative_to(package) and file.is_file():
                    yield file


def _bytecode(code: CodeType) -> list[object]:
    constants = [_bytecode(x) if isinstance(x, CodeType) else repr(x) for x in code.co_consts]
    return [code.co_code.hex(), code.co_names, constants]
