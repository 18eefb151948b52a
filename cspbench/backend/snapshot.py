"""Saves and restores what a run keeps between tasks, as JSON and safetensors."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import TypeAdapter
from torch import Tensor

from cspbench.backend.model import Backend
from cspbench.backend.weights import content_hash, detached, load_tensors, save_tensors
from cspbench.database import Database
from cspbench.errors import RunError, UserError
from cspbench.experts import Adapter, Expert, Fusion, Lora, Prompt, Route
from cspbench.files import write_text
from cspbench.lessons import Lesson, SoftTargets
from cspbench.stream import Example, Question

_RECORDS = {
    kind.__name__: kind
    for kind in (Question, Example, Lesson, Expert, Route, Lora, Adapter, Prompt, Fusion)
}
_COLLECTIONS: dict[str, Any] = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}
_SCHEMAS = TypeAdapter(dict[str, Database])


@dataclass(frozen=True)
class StateFiles:
    """A state that is ready to be written, and no longer changes with the method."""

    path: Path
    text: str
    new: dict[Path, dict[str, Tensor]]
    paths: list[Path]
    """All that it needs, with those that were already there."""

    def write(self) -> None:
        while self.new:  # Each copy is let go once it is on disk.
            save_tensors(*self.new.popitem())
        write_text(self.path, self.text)


class Snapshot:
    """A value turned to JSON, with its tensors and models set aside.

    Anything but a JSON scalar becomes `[type, content]`. A tensor, expert or model that is held
    in two places is stored once, and is still one object when it is restored.
    """

    def __init__(self, databases: Mapping[str, Database]) -> None:
        self._databases = databases
        self._numbers: dict[int, int] = {}
        self._objects: list[Any] = []
        self._alive: list[object] = []
        self._tensors: dict[str, Tensor] = {}
        self._expert_weights: set[int] = set()
        self._apart: dict[str, Mapping[str, Tensor]] = {}
        """Models and experts. Their files are named by content, so each is written once."""
        self._values: dict[str, Any] = {}
        self._schemas: dict[str, Database] = {}
        self.parameters = 0
        self.questions: set[tuple[str, str | None]] = set()
        """The examples and unlabelled questions that were met."""

    def add(self, name: str, value: object) -> None:
        self._values[name] = self._encode(value, name)

    def files(self, path: Path) -> StateFiles:
        """`path`, and the files beside it that it refers to."""
        apart = {path.with_name(file): tensors for file, tensors in self._apart.items()}
        new = {file: detached(tensors) for file, tensors in apart.items() if not file.exists()}
        new[rest := path.with_suffix(".safetensors")] = detached(self._tensors)
        schemas = _SCHEMAS.dump_python(self._schemas, mode="json")
        content = {"values": self._values, "objects": self._objects, "schemas": schemas}
        return StateFiles(path, json.dumps(content), new, [path, rest, *apart])

    def _encode(self, value: Any, where: str) -> Any:
        kind = type(value)
        if value is None or kind in (bool, int, float, str):
            return value
        if isinstance(value, Tensor | np.ndarray | np.number | np.bool_ | Expert | Backend):
            if id(value) not in self._numbers:
                self._objects.append(self._encode_object(value, where))
                self._numbers[id(value)] = len(self._objects) - 1
                self._alive.append(value)  # So that its id is not used again.
            return ["object", self._numbers[id(value)]]
        if kind in (*_COLLECTIONS.values(), SoftTargets):
            return [kind.__name__, [self._encode(item, where) for item in value]]
        if kind is dict:
            return ["dict", [[self._encode(x, where) for x in pair] for pair in value.items()]]
        if kind is Database and self._databases.get(value.id) == value:
            self._schemas[value.id] = value  # So that the state can be read without the stream.
            return ["Database", value.id]
        if kind in _RECORDS.values():
            return self._encode_record(value, where)
        raise UserError(
            f"{where} holds a {kind.__name__}, which cannot be saved. A state holds JSON values, "
            "tuples, sets, tensors, arrays, experts, backends, and the stream's examples."
        )

    def _encode_record(self, value: Any, where: str) -> list[Any]:
        if isinstance(value, Question):
            self.questions.add((value.input, getattr(value, "id", None)))
        content = {x.name: self._encode(getattr(value, x.name), where) for x in fields(value)}
        return [type(value).__name__, content]

    def _encode_object(self, value: Any, where: str) -> list[Any]:
        if isinstance(value, Expert):
            self._expert_weights.add(id(value.weights))
            return self._encode_record(value, where)
        if isinstance(value, Backend):
            return ["Backend", self._encode_model(value)]
        tensor = value if isinstance(value, Tensor) else torch.from_numpy(np.array(value))
        self.parameters += tensor.numel()
        how = {"cpu": tensor.is_cpu, "grad": tensor.requires_grad}
        if id(value) in self._expert_weights:
            file = f"expert-{content_hash(tensor)}.safetensors"
            self._apart[file] = {"weights": tensor}
            return ["Tensor", {"name": "weights", "file": file, **how}]
        name = str(len(self._tensors))
        self._tensors[name] = tensor
        if isinstance(value, Tensor):
            return ["Tensor", {"name": name, **how}]
        return ["ndarray" if isinstance(value, np.ndarray) else "number", name]

    def _encode_model(self, model: Backend) -> dict[str, Any]:
        parameters, current = model.parameters(), model.fingerprint()
        self.parameters += sum(parameter.numel() for parameter in parameters.values())
        file = None if current == model.pretrained_fingerprint else f"model-{current}.safetensors"
        if file:
            self._apart[file] = parameters
        return {
            "name": model.name,
            "pretrained": model.pretrained_fingerprint,
            "tuner": model.tuner,
            "file": file,
            "frozen": [name for name, x in parameters.items() if not x.requires_grad],
        }


class Restored:
    """The values of a written snapshot. `like` is a model of the run that is resuming."""

    def __init__(self, path: Path, like: Backend, databases: Mapping[str, Database]) -> None:
        self._path, self._like = path, like
        saved = json.loads(path.read_text(encoding="utf-8"))
        self._databases = {**_SCHEMAS.validate_python(saved.get("schemas", {})), **databases}
        self._tensors, _ = load_tensors(path.with_suffix(".safetensors"))
        self._objects: list[Any] = []
        for encoded in saved["objects"]:  # Each refers only to those before it.
            self._objects.append(self._decode(encoded))
        self.values = {name: self._decode(value) for name, value in saved["values"].items()}

    def _decode(self, encoded: Any) -> Any:
        if not isinstance(encoded, list):
            return encoded
        kind, content = encoded
        match kind:
            case "object":
                return self._objects[content]
            case "dict":
                return dict(tuple(self._each(pair)) for pair in content)
            case "Database":
                return self._databases[content]
            case "SoftTargets":
                return SoftTargets(*self._each(content))
            case "ndarray":
                return self._tensors[content].numpy()
            case "number":
                return self._tensors[content].numpy()[()]
            case "Tensor":
                device = "cpu" if content["cpu"] else self._like.runtime.hardware.device
                file = content.get("file")
                tensors = load_tensors(self._path.with_name(file))[0] if file else self._tensors
                return tensors[content["name"]].to(device).requires_grad_(content["grad"])
            case "Backend":
                return self._model(**content)
            case _ if kind in _COLLECTIONS:
                return _COLLECTIONS[kind](self._each(content))
        values = {name: self._decode(value) for name, value in content.items()}
        if kind == "Expert":
            values["weights"] = values["weights"].to(self._like.runtime.hardware.device)
        return _RECORDS[kind](**values)

    def _each(self, encoded: list[Any]) -> Iterator[Any]:
        return map(self._decode, encoded)

    def _model(
        self, name: str, pretrained: str, tuner: Any, file: str | None, frozen: list[str]
    ) -> Backend:
        same = pretrained == self._like.pretrained_fingerprint
        model = self._like.pretrained(None if same else name)
        if model.pretrained_fingerprint != pretrained:
            raise RunError(f"The weights of {name} have changed since this run began.")
        if tuner:
            from peft import PeftConfig

            model.add_tuner(PeftConfig.from_peft_type(**tuner))
        if file:
            model.load(load_tensors(self._path.with_name(file))[0])
        for key, parameter in model.parameters().items():
            parameter.requires_grad_(key not in frozen)
        return model
