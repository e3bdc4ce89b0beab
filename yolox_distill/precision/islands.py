"""Watching a pass layer by layer to find the layers that cannot run in half, and making them float32 islands.

Watching reads tensors on the host, so it is for checks only.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from yolox_distill.errors import UserError, exhausted_memory, first_line
from yolox_distill.precision.modes import Precision, active_autocasts
from yolox_distill.precision.pins import float32_function, floats_in, is_float32_island

_MAX_ROUNDS = 30
# One batch is a small sample, so a layer this near the limit is taken to pass it on some other.
_HEADROOM = 2.0

Pass = Callable[[Precision], object]


def largest_magnitude(tensors: Iterable[Tensor]) -> float:
    """Returns the largest absolute value, which is infinite if any value is not finite."""
    # `max` would first copy a channels-last tensor.
    peaks = [float(tensor.detach().abs().amax()) for tensor in tensors if tensor.numel()]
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
    """Returns the autograd nodes behind `tensors` that are not in `seen`, to which they are added."""
    found, pending = [], [tensor.grad_fn for tensor in tensors]
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            found.append(node)
            pending.extend(earlier for earlier, _ in node.next_functions)
    return found


@dataclass(frozen=True)
class IslandSearch:
    """The layers that were pinned to float32, and the records of a float32 pass and of the last pass in half."""

    islands: Mapping[str, str]  # why each new island was needed, by path
    float32: LayerWatch
    half: LayerWatch


def random_state_kept(device: torch.device) -> AbstractContextManager[None]:
    """Returns a context that restores torch's random state, on the CPU and on this device, when it ends."""
    return torch.random.fork_rng(devices=[device] if device.type == "cuda" else [])


@contextmanager
def state_kept(root: nn.Module, device: torch.device) -> Iterator[None]:
    """Puts back the buffers and the random state that a trial pass changes."""
    saved = [(buffer, buffer.clone()) for buffer in root.buffers()]
    try:
        with random_state_kept(device):
            yield
    finally:
        for buffer, value in saved:
            buffer.data.copy_(value)


def watch_pass(root: nn.Module, run: Pass, precision: Precision) -> tuple[LayerWatch, Exception | None]:
    """Runs one trial pass under watch, without changing any state. Returns what it raised, if anything."""
    with state_kept(root, precision.device), LayerWatch(root) as watch:
        try:
            run(precision)
        except Exception as error:
            # An island would only take more memory.
            if isinstance(error, UserError | torch.OutOfMemoryError) or exhausted_memory(error):
                raise
            return watch, error
    return watch, None


def make_islands(root: nn.Module, run: Pass, precision: Precision) -> IslandSearch:
    """Pins modules under `root` to float32 until `run` is as healthy in half as it is in float32."""
    reference, error = watch_pass(root, run, Precision(precision.device))
    if error:
        raise error
    if not precision.is_half:
        return IslandSearch({}, reference, reference)

    islands: dict[str, str] = {}

    def pin(path: str, reason: str) -> None:
        float32_function(root.get_submodule(path))
        islands[path] = reason

    limit = torch.finfo(precision.dtype).max
    for path, peak in reference.peaks.items():
        if limit / _HEADROOM < peak < torch.inf and not _within_island(root, path):
            pin(path, f"reaches {peak:.3g}, and {precision.name} ends at {limit:,.0f}")

    for _ in range(_MAX_ROUNDS):
        watch, error = watch_pass(root, run, precision)
        # Some layers, such as attention masks, hold infinities on purpose.
        overflow = next((path for path in watch.non_finite if path not in reference.non_finite), None)
        culprit = overflow if overflow is not None else watch.running
        if culprit is None:
            if error:
                raise error
            return IslandSearch(islands, reference, watch)
        if overflow is not None or error is None:
            reason = f"is the first to overflow {precision.name}"
        else:
            reason = f"raises in {precision.name}: {first_line(error)}"
        grown = _next_island(root, culprit)
        if grown is None:
            break
        pin(grown, reason)
        if overflow is None and grown == culprit:
            for twin in _same_operator(root, culprit):
                pin(twin, reason)

    first, reason = next(iter(islands.items()), (culprit, reason))
    raise UserError(
        f"This network does not run in {precision.name} on this device, even with float32 islands: {first} {reason}. "
        f"{'Try --bf16, or leave --fp16 off' if precision.dtype == torch.float16 else 'Leave --bf16 off'}."
    )


def _lineage(path: str) -> list[str]:
    """Returns `path` and its ancestors, nearest first, ending with the root's empty path."""
    parts = path.split(".") if path else []
    return [".".join(parts[:length]) for length in range(len(parts), -1, -1)]


def _within_island(root: nn.Module, path: str) -> bool:
    return any(is_float32_island(root.get_submodule(ancestor)) for ancestor in _lineage(path))


def _next_island(root: nn.Module, culprit: str) -> str | None:
    """Returns the culprit; or, where it is an island already, the nearest module around it."""
    for path in _lineage(culprit):
        module = root.get_submodule(path)
        if not is_float32_island(module) and not isinstance(module, nn.ModuleList | nn.ModuleDict):
            return path
    return None


def _same_operator(root: nn.Module, culprit: str) -> list[str]:
    """Returns the other leaves of a class that lacks a half kernel, so that each need not cost a pass of its own."""
    module = root.get_submodule(culprit)
    if any(module.children()) or type(module).__module__.startswith("torch.nn"):
        return []
    return [
        path for path, other in root.named_modules() if type(other) is type(module) and not _within_island(root, path)
    ]
