"""Pinning a function, a module or a custom autograd function to float32 or to the run's half type."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from fnmatch import fnmatchcase
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from yolox_distill.errors import UserError, suggestion
from yolox_distill.precision.modes import float32_region, half_region

Pinnable = TypeVar("Pinnable", bound=Callable[..., Any])


def map_floats(change: Callable[[Tensor], Tensor], value: Any) -> Any:
    """Returns `value` with each floating-point tensor changed, through tuples, lists, dicts and dataclasses."""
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


def float32_function(target: Pinnable) -> Pinnable:
    """Makes `target` run with autocast off and its floating-point inputs cast to float32.

    It takes a function, a method, a `torch.autograd.Function` class or a module, and works as a decorator.
    A module is changed in place and keeps its state-dict keys; its copies and pickles stay pinned.
    """
    return _pin(target, half=False)


def half_function(target: Pinnable) -> Pinnable:
    """Like `float32_function`, but casts to the run's half type. In a float32 run it changes nothing."""
    return _pin(target, half=True)


def is_float32_island(module: nn.Module) -> bool:
    forward = vars(module).get("forward")
    return isinstance(forward, _PinnedForward) and not forward.half


def pin_matching(root: nn.Module, patterns: Sequence[str], setting: str) -> None:
    """Makes a float32 island of each module whose path matches a shell-style pattern of `setting`."""
    modules = dict(root.named_modules())
    for pattern in patterns:
        matches = [module for path, module in modules.items() if fnmatchcase(path, pattern)]
        if not matches:
            shallow = [path for path in modules if path and path.count(".") <= max(pattern.count("."), 1)]
            raise UserError(f"{setting}: no module's path matches {pattern!r}. {suggestion(pattern, shallow)}")
        for match in matches:
            for module in _callable_parts(match):
                float32_function(module)


def _callable_parts(module: nn.Module) -> list[nn.Module]:
    """Returns the modules to pin. A list or dict of modules is never called itself, so its members are."""
    if isinstance(module, nn.ModuleList | nn.ModuleDict):
        return [part for child in module.children() for part in _callable_parts(child)]
    return [module]


def _pin(target: Any, half: bool) -> Any:
    if isinstance(target, nn.Module):
        target.forward = _PinnedForward(target, half)
        return target
    if isinstance(target, type):
        same_name = {"__module__": target.__module__, "__qualname__": target.__qualname__}
        if issubclass(target, torch.autograd.Function):
            return type(target.__name__, (target,), same_name | {"apply": staticmethod(_pin(target.apply, half))})
        if issubclass(target, nn.Module):
            return type(target.__name__, (target,), same_name | {"forward": _pin(target.forward, half)})

    @functools.wraps(target)
    def pinned(*args: Any, **kwargs: Any) -> Any:
        return _call(target, half, args, kwargs)

    return pinned


def _call(function: Callable[..., Any], half: bool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not half:
        with float32_region():
            return function(*_cast(args, torch.float32), **_cast(kwargs, torch.float32))
    with half_region() as dtype:
        if dtype is None:
            return function(*args, **kwargs)
        owner = args[0] if args and isinstance(args[0], nn.Module) else None
        with _half_parameters(owner, dtype) if owner is not None else nullcontext():
            return function(*_cast(args, dtype), **_cast(kwargs, dtype))


def _cast(value: Any, dtype: torch.dtype) -> Any:
    return map_floats(lambda tensor: tensor.to(dtype), value)


@contextmanager
def _half_parameters(module: nn.Module, dtype: torch.dtype) -> Iterator[None]:
    """Casts the module's own weights for the block, which autocast does only for operators that it knows."""
    originals = dict(module._parameters)
    # Normalisation layers take half input with float32 weights and statistics.
    if not any(buffer.is_floating_point() for buffer in module.buffers(recurse=False)):
        module._parameters.update(_cast(originals, dtype))
    try:
        yield
    finally:
        module._parameters.update(originals)


class _PinnedForward:
    """A module's pinned `forward`. It is no closure, so that deepcopy and pickle bind it to the module's copy."""

    def __init__(self, module: nn.Module, half: bool) -> None:
        self.module = module
        self.half = half

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return _call(type(self.module).forward, self.half, (self.module, *args), kwargs)
