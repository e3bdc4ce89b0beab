"""Reaching the floating-point tensors inside a layer's arguments and results."""

import dataclasses
from collections.abc import Callable
from typing import Any

from torch import Tensor


def map_floats(change: Callable[[Tensor], Tensor], value: Any) -> Any:
    """`value` with each floating-point tensor changed, through tuples, lists, dicts and dataclasses."""
    if isinstance(value, Tensor):
        return change(value) if value.is_floating_point() else value
    if isinstance(value, tuple | list):
        items = [map_floats(change, item) for item in value]
        if all(new is old for new, old in zip(items, value, strict=True)):
            return value
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, dict):
        return {key: map_floats(change, item) for key, item in value.items()}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value) if field.init}
        changed = {name: new for name, new in map_floats(change, fields).items() if new is not fields[name]}
        return dataclasses.replace(value, **changed) if changed else value
    return value


def floats_in(value: Any) -> list[Tensor]:
    found: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    map_floats(note, value)
    return found
