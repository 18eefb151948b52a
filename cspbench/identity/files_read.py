"""Records the data files that a method reads, so that editing one starts a new run.

An audit hook sees every file that Python opens. It cannot see what native code opens, such as
safetensors or pyarrow, so the files that options name count as read too.
"""

# pathlib raises on text that is too long to be a path, and an audit hook must never raise.
# ruff: noqa: PTH100, PTH110, PTH111, PTH112, PTH113, PTH208

import os
import site
import sys
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from types import FrameType
from typing import Any
from urllib.parse import unquote, urlparse

from cspbench.files import digest, file_digest, home

_METHOD_FOLDER = "<method>"
_HARNESS = str(Path(__file__).parents[1]) + os.sep
_EVENTS = {"open", "sqlite3.connect", "os.listdir", "os.scandir", "os.mkdir", "os.rename"}
_Stamp = tuple[tuple[str, int, int], ...]
"""The name, size and time of change of a file, or of each file in a folder."""


@dataclass
class _Log:
    read: set[tuple[Path, _Stamp]] = field(default_factory=set)
    listed: dict[Path, list[str]] = field(default_factory=dict)
    written: set[Path] = field(default_factory=set)

    def add(self, event: str, path: Path, arguments: tuple[Any, ...]) -> None:
        if event == "os.rename":
            self.written.add(_absolute(os.fsdecode(arguments[1])))
        elif event in ("os.listdir", "os.scandir"):
            self.listed[_absolute(path)] = os.listdir(path)
        elif os.path.isdir(path):
            return
        elif event == "os.mkdir" or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_CREAT)):
            self.written.add(_absolute(path))
        elif path.parent.suffix in (".dist-info", ".egg-info"):  # A library looks for its plugins.
            return
        elif path.suffix not in (".py", ".pyc") and path.name != ":memory:":  # Hashed as code.
            weights = path.parent.glob("*.safetensors") if path.name == "config.json" else ()
            self.read |= {(file, _stamp(file)) for file in (path, *weights)}


_on_import: dict[str, _Log] = defaultdict(_Log)
"""What each module's top-level code did, by the module's file."""
_recording: list["FilesRead"] = []


class FilesRead:
    """The files of one run, named relative to its method's folder or the working folder."""

    def __init__(self, method: type, sources: Collection[Path], ignored: Iterable[Path]) -> None:
        """`sources` are the method's modules, its own first. `ignored` are hashed elsewhere."""
        self._modules = {base.__module__ for base in method.__mro__} - {"cspbench.contract.method"}
        self._sources = set(map(str, sources))
        self._folder = _absolute(next(iter(sources)).parent if sources else ".")
        self._log = _Log()
        caches = (os.environ.get(x) for x in ("HF_HOME", "HF_HUB_CACHE", "XDG_CACHE_HOME"))
        system = "/proc", "/sys", "/etc", sys.prefix, sys.base_prefix, *site.getsitepackages()
        hidden = *Path.home().glob(".*"), Path.home() / ".cache"
        others: list[Path | str] = [*system, *hidden, *filter(None, caches), home() / "cache"]
        # Whether the files below each path are recorded. A file's nearest parent decides.
        self._is_tracked = dict.fromkeys(map(_absolute, others), False)
        self._is_tracked |= dict.fromkeys([Path.cwd(), *(x.parent for x in sources)], True)
        self._is_tracked |= dict.fromkeys(map(_absolute, ignored), False)

    @contextmanager
    def recording(self, options: object, out: Path) -> Iterator[None]:
        """Record what the method opens meanwhile, and the files and folders that options name."""
        # An option such as `root=.` names a folder that holds far more than the method's data.
        too_wide = {
            x for path in (*self._is_tracked, _absolute(out)) for x in (path, *path.parents)
        }
        for path in _paths_in(options, self._folder):
            if _absolute(path) not in too_wide:
                self._log.read.add((path, _stamp(path)))
                self._is_tracked[_absolute(path)] = True
        _recording.append(self)
        try:
            yield
        finally:
            _recording.remove(self)

    def hashes(self) -> dict[str, str]:
        """Return a hash of each file as it was read, without those that the run itself wrote."""
        found, logs = defaultdict(set), [self._log, *(_on_import[x] for x in self._sources)]
        listed = {folder: names for log in logs for folder, names in log.listed.items()}
        outputs = self._log.written | {x for path in self._log.written for x in path.parents}
        for path, stamp in set().union(*(log.read for log in logs)):
            places = (full := _absolute(path)), *full.parents
            is_output = full in outputs or not self._log.written.isdisjoint(places)
            counts = next((self._is_tracked[x] for x in places if x in self._is_tracked), True)
            if is_output or not counts or (not stamp and os.path.exists(path)):
                continue
            found[self._name(path)].add(_hash(path, stamp))
            if stamp and full.parent in listed:  # Notice new files with this suffix too.
                pattern = path.with_name(f"*{path.suffix}")
                found[self._name(pattern)].add(_listing(pattern, listed[full.parent]))
        return {name: "+".join(sorted(found[name])) for name in sorted(found)}

    def changed(self, recorded: Mapping[str, str]) -> list[str]:
        """List the `recorded` files that differ now, and any new one that an import has read."""
        now = self.hashes() | {name: self._hash_now(name) for name in recorded}
        return [name for name in now if now[name] != recorded.get(name)]

    def _hash_now(self, name: str) -> str:
        path = Path(os.path.normpath(name.replace(_METHOD_FOLDER, str(self._folder), 1)))
        if path.name.startswith("*") and os.path.isdir(path.parent):
            return _listing(path, os.listdir(path.parent))
        return _hash(path, _stamp(path))

    def _name(self, path: Path) -> str:
        if path.is_absolute() and path.drive == self._folder.drive:
            path = Path(_METHOD_FOLDER, os.path.relpath(path, self._folder))
        return path.as_posix()


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "exec":  # A module that is executed again reads its files again.
        _on_import.pop(getattr(arguments[0], "co_filename", ""), None)
    elif event in _EVENTS:
        with suppress(OSError, TypeError, ValueError):  # Such as a descriptor in place of a path.
            name = os.fsdecode("." if arguments[0] is None else arguments[0])
            name = unquote(urlparse(name).path) if name.startswith("file:") else name  # SQLite's.
            for log in _logs_of(sys._getframe().f_back, name):
                log.add(event, Path(name), arguments)


def _logs_of(frame: FrameType | None, name: str) -> list[_Log]:
    """Go up the stack to find whose call this is: a module's import, a method's, or neither."""
    # A method may have the harness read its rows, or load a model's folder.
    folders = ["catalog", "data", "readers", "sql"]
    folders += ["backend"] if name.endswith("config.json") else []
    helpers = tuple(_HARNESS + folder for folder in folders)
    while frame:
        file, module = frame.f_code.co_filename, frame.f_globals.get("__name__")
        if frame.f_code.co_name == "<module>" and not file.startswith("<"):
            return [_on_import[file]]
        if runs := [x for x in _recording if file in x._sources or module in x._modules]:
            return [run._log for run in runs]
        is_harness = file.startswith(_HARNESS) and not file.startswith(helpers)
        if is_harness or file == "<frozen importlib._bootstrap>":
            return []
        frame = frame.f_back
    return [run._log for run in _recording]  # A thread that a method may have started.


def _paths_in(value: object, folder: Path) -> Iterator[Path]:
    """Yield the paths that an option names. A bare word such as `adapter` is never a folder."""
    if isinstance(value, dict | list | tuple | set | frozenset):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _paths_in(item, folder)
    elif isinstance(value, str | Path) and str(value).isprintable():
        may_be_folder = isinstance(value, Path) or "/" in value
        places = (given := Path(os.path.expanduser(value))), folder / given
        found = [x for x in places if os.path.isfile(x) or (may_be_folder and os.path.isdir(x))]
        is_absent_file = given.suffix[1:].isalpha() and not os.path.exists(given)
        yield from found or ([given] if is_absent_file else [])  # It may be there next time.


def _absolute(path: Path | str) -> Path:
    return Path(os.path.abspath(path))


def _stamp(path: Path) -> _Stamp:
    files = sorted(path.rglob("*")) if os.path.isdir(path) else [path]
    stats = ((x.relative_to(path), x.stat()) for x in files if os.path.isfile(x))
    return tuple((name.as_posix(), stat.st_size, stat.st_ctime_ns) for name, stat in stats)


@cache
def _hash(path: Path, stamp: _Stamp) -> str:
    """Hash a file. If it was edited since it was read, no later run can match the hash."""
    with suppress(OSError):
        if stamp == _stamp(path):
            return digest([(name, file_digest(path / name)) for name, *_ in stamp])
    return digest(stamp)


def _listing(pattern: Path, names: Iterable[str]) -> str:
    return digest(sorted(name for name in names if Path(name).suffix == pattern.suffix))


sys.addaudithook(_audit)
