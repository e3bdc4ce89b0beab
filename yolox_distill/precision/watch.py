"""Watching a pass through a network, layer by layer. It reads tensors on the host, so it is for checks only."""

import math
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from yolox_distill.precision.modes import active_autocasts
from yolox_distill.precision.nested import floats_in


def largest_magnitude(tensors: Iterable[Tensor]) -> float:
    """Infinite if any value is not finite."""
    peaks = [float(tensor.detach().abs().max()) for tensor in tensors if tensor.numel()]
    return max((math.inf if math.isnan(peak) else peak for peak in peaks), default=0.0)


class LayerWatch:
    """While entered, records what each module under `root` does, forward and backward, by its path."""

    def __init__(self, root: nn.Module) -> None:
        self.root = root
        self.peaks: dict[str, float] = {}  # the largest magnitude that each leaf module takes, holds or gives
        self.non_finite: list[str] = []  # in the order in which they were seen
        self.saw_autocast: dict[str, bool] = {}  # whether every call of a module ran under autocast
        self._stack: list[str] = []
        self._in_backward: str | None = None
        self._nodes: set[Any] = set()
        self._handles: list[Any] = []

    @property
    def running(self) -> str | None:
        """The innermost module at work: after an exception, the one that raised."""
        return self._stack[-1] if self._stack else self._in_backward

    def __enter__(self) -> "LayerWatch":
        for path, module in self.root.named_modules():
            self._handles.append(module.register_forward_pre_hook(partial(self._enter, path)))
            self._handles.append(module.register_forward_hook(partial(self._leave, path)))
        return self

    def __exit__(self, *_: object) -> None:
        for handle in self._handles:
            handle.remove()
        self._nodes.clear()

    def _enter(self, path: str, module: nn.Module, inputs: Any) -> None:
        tensors = floats_in(inputs)
        # Whatever made these inputs, and is not yet accounted for, was the caller's own arithmetic.
        peak = self._account(self._stack[-1] if self._stack else None, tensors)
        self._stack.append(path)
        self.saw_autocast[path] = self.saw_autocast.get(path, True) and bool(active_autocasts())
        if tensors and not any(module.children()) and isinstance(inputs[0], Tensor):
            self.peaks[path] = max(self.peaks.get(path, 0.0), peak, largest_magnitude(module.parameters()))

    def _leave(self, path: str, module: nn.Module, _: Any, output: Any) -> None:
        peak = self._account(path, floats_in(output))
        if math.isinf(largest_magnitude(floats_in(list(module.buffers(recurse=False))))):
            self.non_finite.append(path)
        if path in self.peaks:
            self.peaks[path] = max(self.peaks[path], peak)
        self._stack.pop()

    def _account(self, owner: str | None, tensors: list[Tensor]) -> float:
        peak = largest_magnitude(tensors)
        if owner is not None and math.isinf(peak):
            self.non_finite.append(owner)
        for node in new_graph_nodes(tensors, self._nodes):
            if owner is not None and not hasattr(node, "variable"):
                self._handles.append(node.register_prehook(partial(self._enter_backward, owner)))
                self._handles.append(node.register_hook(partial(self._leave_backward, owner)))
        return peak

    def _enter_backward(self, path: str, _: Any) -> None:
        self._in_backward = path

    def _leave_backward(self, path: str, produced: Any, _: Any) -> None:
        self._in_backward = None
        if math.isinf(largest_magnitude(floats_in(produced))):
            self.non_finite.append(path)


def new_graph_nodes(tensors: Iterable[torch.Tensor], seen: set[Any]) -> list[Any]:
    """The autograd nodes behind `tensors` that are not in `seen`, to which they are added."""
    found, pending = [], [tensor.grad_fn for tensor in tensors]
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            found.append(node)
            pending.extend(earlier for earlier, _ in node.next_functions)
    return found
