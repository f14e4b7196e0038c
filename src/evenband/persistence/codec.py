"""The one codec: a model as a JSON tree, with its arrays and scikit-learn objects beside it.

A dataclass of exactly its field's declared type is a plain JSON object of its fields. Any other
value that JSON lacks is an object with a key that starts with `$`. Decoding imports and calls
nothing unless it is a declared type, one of `KINDS`, a torch layer, or trusted by the user.
"""

import math
import pkgutil
import sys
from collections.abc import Collection, Mapping, Sequence
from dataclasses import fields, is_dataclass
from functools import cache
from types import FunctionType, NoneType, UnionType
from typing import Any, Union, get_args, get_origin, get_type_hints

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from evenband.errors import EvenbandError
from evenband.persistence.kinds import KINDS

_KIND_BY_PATH = {path: kind for kind, path in KINDS.items()}
# Layers hold only numbers. They are built without calling any of their code.
_TORCH_LAYERS = "torch.nn.modules."
_MODULE_STATE = {"training", "_parameters", "_buffers", "_modules"}


class TreeEncoder:
    """Encodes values as JSON. `custom_names` collects the user's classes and functions."""

    def __init__(self) -> None:
        self.arrays: dict[str, NDArray[Any]] = {}
        self.estimators: list[Any] = []
        self.custom_names: set[str] = set()
        self.needs_torch = False
        # Each entry references its object, so that no later object can reuse that id.
        self._nodes: dict[int, tuple[int, dict[str, Any], Any]] = {}

    def encode(self, value: Any, declared_type: Any = None) -> Any:
        """Return the value as JSON. Its arrays and estimators are stored apart, by reference."""
        value = value.item() if isinstance(value, np.generic) else value
        if isinstance(value, float) and not math.isfinite(value):
            return {"$float": str(value)}
        if value is None or isinstance(value, int | float | str):
            return value
        if isinstance(value, np.ndarray):
            return {"$array": self._store_array(value)}
        if isinstance(value, pd.DataFrame):
            return {"$table": self._store_array(_serialise_table(value))}
        if isinstance(value, pd.Series):
            return {"$series": self._store_array(_serialise_table(value.to_frame(str(value.name))))}
        if isinstance(value, list | tuple):
            items = [self.encode(item, _get_item_type(declared_type)) for item in value]
            return items if isinstance(value, list) else {"$tuple": items}
        if isinstance(value, dict):
            items = [self.encode(item, _get_item_type(declared_type)) for item in value.values()]
            if all(isinstance(key, str) and not key.startswith("$") for key in value):
                return dict(zip(value, items, strict=True))
            return {"$dict": [[self.encode(k), item] for k, item in zip(value, items, strict=True)]}
        if isinstance(value, type | FunctionType):
            return {"$named": self._register_name(value)}
        if hasattr(value, "get_params"):
            self.estimators.append(value)
            return {"$estimator": len(self.estimators) - 1}
        return self._encode_object(value, _strip_optional(declared_type))

    def _store_array(self, array: NDArray[Any]) -> str:
        key = str(len(self.arrays))
        self.arrays[key] = np.array(array, order="C")
        return key

    def _encode_object(self, value: Any, declared_type: Any) -> dict[str, Any]:
        cls, torch = type(value), sys.modules.get("torch")
        if torch and isinstance(value, torch.Tensor):
            self.needs_torch = True
            return {"$tensor": self._store_array(value.detach().cpu().numpy())}
        if id(value) in self._nodes:
            number, node, _ = self._nodes[id(value)]
            node["$id"] = number
            return {"$same": number}
        node = {}
        self._nodes[id(value)] = len(self._nodes), node, value
        if cls is declared_type and is_dataclass(cls):
            node.update(self._encode_fields(value))
            return node
        name = self._register_name(cls)
        if torch and isinstance(value, torch.nn.Module):
            self.needs_torch = True
            bookkeeping = vars(torch.nn.Module()).keys() - _MODULE_STATE
            state = {key: item for key, item in vars(value).items() if key not in bookkeeping}
            node.update({"$module": name, "fields": self.encode(state)})
        elif name in KINDS:
            node.update({"$part": name, "fields": self._encode_fields(value)})
        elif hasattr(value, "__dict__") and cls.__reduce__ is vars(object)["__reduce__"]:
            node.update({"$object": name, "fields": self.encode(vars(value))})
        else:
            raise EvenbandError(f"The model holds a {name}, which cannot be saved without pickle.")
        return node

    def _encode_fields(self, value: Any) -> dict[str, Any]:
        types = _get_field_types(value.__class__)
        return {name: self.encode(getattr(value, name), types[name]) for name in types}

    def _register_name(self, definition: Any) -> str:
        if "<" in (name := get_import_path(definition)):
            raise EvenbandError(f"Cannot save {name}. Define it at the top level of a module.")
        if name not in _KIND_BY_PATH and not name.startswith(_TORCH_LAYERS):
            self.custom_names.add(name)
        return _KIND_BY_PATH.get(name, name)


class TreeDecoder:
    """The inverse of `TreeEncoder`. `trusted` names the user's code that it may import."""

    def __init__(
        self,
        arrays: Mapping[str, NDArray[Any]],
        estimators: Sequence[Any],
        trusted: Collection[str],
    ) -> None:
        self._arrays, self._estimators, self._trusted = arrays, estimators, trusted
        self._objects: dict[int | None, Any] = {}

    def decode(self, node: Any, declared_type: Any = None) -> Any:
        """Return the value that a node of the JSON tree stands for."""
        item_type = _get_item_type(declared_type)
        match node:
            case list():
                return [self.decode(item, item_type) for item in node]
            case {"$float": str(text)}:
                return float(text)
            case {"$array": key}:
                return self._arrays[key]
            case {"$table": key}:
                return deserialise_table(self._arrays[key])
            case {"$series": key}:
                return deserialise_table(self._arrays[key]).iloc[:, 0]
            case {"$tuple": items}:
                return tuple(self.decode(items, declared_type))
            case {"$dict": pairs}:
                return {self.decode(key): self.decode(item, item_type) for key, item in pairs}
            case {"$named": name}:
                return self._resolve(name)
            case {"$estimator": index}:
                return self._estimators[index]
            case {"$tensor": key}:
                import torch

                return torch.from_numpy(self._arrays[key])
            case {"$same": number}:
                return self._objects[number]
            case {"$part": kind}:
                value = self._build_dataclass(pkgutil.resolve_name(KINDS[kind]), node["fields"])
            case {"$module": _} | {"$object": _}:
                value = self._build_object(node)
            case dict() if is_dataclass(cls := _strip_optional(declared_type)):
                value = self._build_dataclass(cls, node)
            case dict():
                return {key: self.decode(item, item_type) for key, item in node.items()}
            case _:
                return node
        self._objects[node.get("$id")] = value
        return value

    def _build_dataclass(self, cls: Any, record: dict[str, Any]) -> Any:
        types = _get_field_types(cls)
        return cls(**{k: self.decode(item, types[k]) for k, item in record.items() if k != "$id"})

    def _build_object(self, node: dict[str, Any]) -> Any:
        name = node.get("$module") or node["$object"]
        instance = object.__new__(self._resolve(name))
        if "$module" in node:
            import torch

            if not isinstance(instance, torch.nn.Module):
                raise ValueError(f"{name} is not a network")
            torch.nn.Module.__init__(instance)
        elif name not in self._trusted:
            raise ValueError(f"{name} would skip its validation")
        vars(instance).update(self.decode(node["fields"]))
        return instance

    def _resolve(self, name: str) -> Any:
        if name in KINDS:
            return pkgutil.resolve_name(KINDS[name])
        if name in self._trusted:
            try:
                return pkgutil.resolve_name(name)
            except (ImportError, AttributeError) as error:
                raise EvenbandError(f"The model needs {name}, which cannot be imported.") from error
        if name.startswith(_TORCH_LAYERS):
            import torch

            layer = getattr(torch.nn, name.rpartition(".")[2], None)
            if isinstance(layer, type) and get_import_path(layer) == name:
                return layer
        raise make_trust_error([name])


def get_import_path(definition: Any) -> str:
    """Return the import path of a class or function. A string is returned unchanged."""
    if isinstance(definition, str):
        return definition
    return f"{definition.__module__}.{definition.__qualname__}"


def make_trust_error(names: Collection[str]) -> EvenbandError:
    """Return the error for a model that names code which the user has not trusted."""
    return EvenbandError(
        f"The model uses code that is not evenband's: {', '.join(sorted(names))}. If you trust "
        f"it, load it with trusted={sorted(names)}, or with --trust for each name."
    )


def deserialise_table(content: NDArray[np.uint8]) -> pd.DataFrame:
    """Return the table in an Arrow stream."""
    return pa.ipc.open_stream(content.tobytes()).read_pandas()


def _serialise_table(frame: pd.DataFrame) -> NDArray[np.uint8]:
    """Return the table as an Arrow stream. A column of mixed types becomes text."""
    mixed = [
        name
        for name, column in frame.items()
        if column.dtype == object and pd.api.types.infer_dtype(column).startswith("mixed")
    ]
    table = pa.Table.from_pandas(frame.astype(dict.fromkeys(mixed, "str")))
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return np.frombuffer(sink.getvalue(), np.uint8)


@cache
def _get_field_types(cls: Any) -> dict[str, Any]:
    types = get_type_hints(cls)
    return {field.name: types[field.name] for field in fields(cls)}


def _strip_optional(declared_type: Any) -> Any:
    """Return X for `X | None`. Any other type is returned unchanged."""
    if get_origin(declared_type) in (UnionType, Union):
        members = [member for member in get_args(declared_type) if member is not NoneType]
        return members[0] if len(members) == 1 else None
    return declared_type


def _get_item_type(declared_type: Any) -> Any:
    """Return the type of a list's or a tuple's items, or of a mapping's values."""
    arguments = [each for each in get_args(_strip_optional(declared_type)) if each is not Ellipsis]
    return arguments[-1] if arguments else None
