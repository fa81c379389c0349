"""Dataclasses to and from strict JSON."""

from __future__ import annotations

import dataclasses
import json
import math
import types
import typing
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, TypeVar

T = TypeVar("T")
_SCALARS = (str, int, float, bool, type(None))

#: Field metadata for a value that lives in memory only.
TRANSIENT = {"stored": False}


@cache
def _stored_fields(cls: type) -> tuple[str, ...]:
    return tuple(f.name for f in dataclasses.fields(cls) if f.metadata.get("stored", True))


def to_json(value: Any) -> Any:
    """Plain dicts, lists and scalars for a dataclass, or a container of them."""
    if isinstance(value, _SCALARS):
        return value
    if isinstance(value, (list, tuple)):
        return [to_json(item) for item in value]
    if isinstance(value, (dict, types.MappingProxyType)):
        return {key: to_json(item) for key, item in value.items()}
    cls: type = type(value)
    return {name: to_json(getattr(value, name)) for name in _stored_fields(cls)}


def from_json(cls: type[T], data: Any) -> T:
    """Build `cls` from plain data. Unknown keys are ignored; a wrong shape raises ValueError."""
    result: T = _reader(typing.cast(Any, cls))(data)
    return result


def _expect(data: Any, kind: type | tuple[type, ...]) -> Any:
    if not isinstance(data, kind):
        raise ValueError(f"unexpected {type(data).__name__} {str(data)[:40]!r}")
    return data


@cache
def _reader(hint: Any) -> Callable[[Any], Any]:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):
        return _union_reader(arguments)
    if origin is tuple:
        item = _reader(arguments[0])
        return lambda data: tuple(map(item, _expect(data, (list, tuple))))
    if origin in (dict, Mapping):
        item = _reader(arguments[1])
        return lambda data: {key: item(value) for key, value in _expect(data, dict).items()}
    if origin is typing.Literal:
        return lambda data: data if data in arguments else _expect(data, ())
    if isinstance(hint, type) and dataclasses.is_dataclass(hint):
        return _record_reader(hint)
    if hint in _SCALARS:
        return lambda data: _expect(data, (int, float) if hint is float else hint)
    return lambda data: data


def _union_reader(options: tuple[Any, ...]) -> Callable[[Any], Any]:
    *first, last = [_reader(option) for option in options if option is not type(None)]
    optional = type(None) in options

    def read(data: Any) -> Any:
        if data is None and optional:
            return None
        for reader in first:
            try:
                return reader(data)
            except ValueError:
                continue
        return last(data)

    return read


def _record_reader(cls: type) -> Callable[[Any], Any]:
    hints = typing.get_type_hints(cls)
    readers = {name: _reader(hints[name]) for name in _stored_fields(cls)}

    def read(data: Any) -> Any:
        values = {key: readers[key](value) for key, value in _expect(data, dict).items() if key in readers}
        try:
            return cls(**values)
        except TypeError as error:
            raise ValueError(f"incomplete {cls.__name__}: {error}") from None

    return read


def canonical(data: Any) -> bytes:
    """The bytes that digests are taken over: sorted keys, no spaces, ASCII."""
    return json.dumps(data, sort_keys=True, separators=(",", ":"), allow_nan=False).encode()


def encode(value: Any, *, indent: int | None = None) -> bytes:
    """One JSON value and a newline, with keys in their own order."""
    return json.dumps(to_json(value), indent=indent, allow_nan=False).encode() + b"\n"


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) != len(pairs):
        raise ValueError("a JSON object repeats a key")
    return result


def _finite(text: str) -> float:
    number = float(text)
    if not math.isfinite(number):
        raise ValueError(f"{text} is not a finite number")
    return number


_DECODER = json.JSONDecoder(object_pairs_hook=_unique, parse_constant=_finite, parse_float=_finite)


def decode(raw: bytes) -> Any:
    """Parse stored JSON. Repeated keys, NaN and infinities raise ValueError."""
    try:
        return _DECODER.decode(raw.decode())
    except RecursionError:
        raise ValueError("the JSON is nested too deeply") from None
