"""Where a network's tensors are quantised, which of them share a range, and which channels can be rescaled.

All of it is read from one run of the network, so it holds for custom networks too. An operator that is not known here
leaves its tensors in float and their channels as they are.
"""

import copy
import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from yolox_distill.models.blocks import fold_batch_norm
from yolox_distill.structures import network_input

FIXED = 0  # the number of the scale that stays 1

_KINDS = {
    "relu": "relu",
    **dict.fromkeys(("relu6", "hardtanh"), "relu6"),
    **dict.fromkeys(("leaky_relu", "gated_silu"), "leaky"),
    "silu": "silu",
    **dict.fromkeys(("add", "iadd", "radd"), "sum"),
    **dict.fromkeys(("cat", "concat", "concatenate"), "join"),
    **dict.fromkeys(("max_pool2d", "view_as", "contiguous", "clone", "float", "to", "dropout", "dropout2d"), "copy"),
    **dict.fromkeys(("avg_pool2d", "adaptive_avg_pool2d", "interpolate"), "mean"),
}
# Inputs beyond these give the activation's same output, so a range may end there.
_LIMITS = {"silu": (-8.0, math.inf), "relu": (0.0, math.inf), "relu6": (0.0, 6.0)}
_NO_LIMITS = (-math.inf, math.inf)


class Site(NamedTuple):
    """A place where a tensor is quantised: a convolution's input, or any module's output."""

    path: str
    side: Literal["input", "output"]


@dataclass(frozen=True)
class Role:
    """What the network does with the tensor at a site."""

    scales: list[int]  # the number of each channel's scale. Channels that are added have the same one.
    group: int  # Sites of one group have one range, since their integers are only copied from one to the other.
    rounds: bool  # False where the tensor arrives quantised
    limits: tuple[float, float]  # beyond which the activation that follows tells no values apart
    readers: list[Site]  # the convolutions that read a ReLU which follows, if nothing else does


Dataflow = dict[Site, Role]


@dataclass(eq=False)
class _Node:
    """One tensor, and the operation that made it."""

    kind: str
    width: int
    inputs: list["_Node"]
    layer: str | None = None  # the path of the convolution or BatchNorm that made it
    returned_by: list[str] = field(default_factory=list)  # innermost first
    readers: list["_Node"] = field(default_factory=list)


class Partition:
    """Disjoint sets, which are numbered in the order in which they are asked for."""

    def __init__(self) -> None:
        self.parents: dict[Hashable, Hashable] = {}
        self.numbers: dict[Hashable, int] = {}

    def root(self, item: Hashable) -> Hashable:
        while item in self.parents:
            parent = self.parents[item]
            self.parents[item], item = self.parents.get(parent, parent), parent
        return item

    def unite(self, first: Hashable, second: Hashable) -> None:
        if (first := self.root(first)) != (second := self.root(second)):
            self.parents[first] = second

    def number(self, item: Hashable) -> int:
        return self.numbers.setdefault(self.root(item), len(self.numbers))


class _Recorder(TorchFunctionMode):
    """Notes each of torch's functions that makes or changes a tensor."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        norms = {path: norm for path, norm in network.named_modules() if type(norm) is nn.BatchNorm2d and norm.affine}
        self.layers = {id(layer.weight): path for path, layer in (convolutions(network) | norms).items()}
        self.nodes: list[_Node] = []
        self.calls: Counter[str] = Counter()
        self.known: dict[int, tuple[Tensor, _Node]] = {}  # It holds the tensors, so that no id is used again.

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "").strip("_")
        result = func(*args, **kwargs)
        given = _tensors((args, kwargs))
        for tensor in given[:1] if name in ("setitem", "item", "tolist", "numpy") else _tensors(result):
            layer = next((self.layers[id(one)] for one in given if id(one) in self.layers), None)
            if layer and name in ("conv2d", "batch_norm"):
                kind, read = "conv" if name == "conv2d" else "norm", given[:1]
            else:
                kind, layer = _kind(name, args, kwargs, tensor), None
                read = given if kind in ("sum", "join", "other") else given[:1]
            self.note(tensor, _Node(kind, _width(tensor), [self.node_of(one) for one in read], layer))
        return result

    def node_of(self, tensor: Tensor) -> _Node:
        if id(tensor) not in self.known:
            self.note(tensor, _Node("other", _width(tensor), []))
        return self.known[id(tensor)][1]

    def note(self, tensor: Tensor, node: _Node) -> None:
        self.known[id(tensor)] = tensor, node
        self.nodes.append(node)
        for one in node.inputs:
            one.readers.append(node)

    def note_return(self, path: str, _: nn.Module, __: object, output: object) -> None:
        self.calls[path] += 1
        if id(output) in self.known:
            self.known[id(output)][1].returned_by.append(path)


def _tensors(values: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


def _width(tensor: Tensor) -> int:
    return tensor.shape[1] if tensor.dim() == 4 else 0


def _kind(name: str, args: tuple[Any, ...], kwargs: dict[str, Any], result: Tensor) -> str:
    """Returns what a function does to feature maps, or "other"."""
    kind, widths = _KINDS.get(name, "other"), [_width(one) for one in _tensors((args, kwargs))]
    if not (_width(result) and widths and all(widths) and result.dtype == torch.float32):
        return "other"
    if kind == "join":
        return kind if len(widths) == 1 or sum(widths) == _width(result) else "other"
    if set(widths) != {_width(result)} or (kind == "sum" and len(widths) != 2):
        return "other"
    if name == "hardtanh" and (kwargs.get("min_val"), kwargs.get("max_val")) != _LIMITS["relu6"]:
        return "other"
    return "copy" if name == "interpolate" and kwargs.get("mode") == "nearest" else kind


def convolutions(network: nn.Module) -> dict[str, nn.Conv2d]:
    """Returns the layers that can be quantised, by their paths."""
    layers = network.named_modules()
    return {path: layer for path, layer in layers if type(layer) is nn.Conv2d and layer.padding_mode == "zeros"}


def folded_copy(network: nn.Module) -> nn.Module:
    """Returns a frozen copy in eval mode, with BatchNorm folded in."""
    network = copy.deepcopy(network).eval()
    fold_batch_norm(network)
    return network.requires_grad_(False)


@torch.no_grad()
def dataflow(network: nn.Module, images: Tensor, *, rounds_silu: bool = False) -> Dataflow:
    """Returns the sites of a network with folded BatchNorm, in the order in which it runs them.

    Args:
        images: Input in uint8, of which the first is run.
        rounds_silu: SiLU gives integers too, as on an NPU. Otherwise it runs in float.
    """
    recorder = _Recorder(network)
    with ExitStack() as stack:
        for path, module in network.named_modules():
            stack.enter_context(module.register_forward_hook(partial(recorder.note_return, path)))
        with recorder:
            network(network_input(images[:1]))

    groups, quantised = Partition(), set[_Node]()
    sites: dict[Site, list[_Node]] = {}
    in_float = ("other",) if rounds_silu else ("other", "silu")
    for node in recorder.nodes:
        arrives_quantised = quantised.issuperset(node.inputs)
        module = node.layer or next((path for path in node.returned_by if recorder.calls[path] == 1), None)
        if node.kind == "conv" and module:
            sites.setdefault(Site(module, "input"), []).extend(node.inputs)
        if arrives_quantised and (node.kind in ("copy", "join") or _is_fused_relu(node)):
            quantised.add(node)
            for one in node.inputs:
                groups.unite(one, node)
        elif module and (node.layer or (arrives_quantised and node.kind not in in_float)):
            quantised.add(node)
            sites.setdefault(Site(module, "output"), []).append(node)

    scales = _shared_scales(recorder.nodes, sites.values())
    for site, nodes in sites.items():
        for node in quantised.intersection(nodes):
            groups.unite(site, node)
    return {
        site: Role(
            [scales.number((nodes[0], channel)) for channel in range(nodes[0].width)],
            groups.number(site),
            site.side == "output" or not quantised.issuperset(nodes),
            _limits(nodes, rounds_silu) if site.side == "output" else _NO_LIMITS,
            _readers(nodes, sites),
        )
        for site, nodes in sites.items()
    }


def _is_fused_relu(node: _Node) -> bool:
    """Returns whether this is a ReLU that its input's range performs, by starting at 0."""
    if node.kind not in ("relu", "relu6"):
        return False
    return node.inputs[0].kind in ("conv", "norm", "sum") and len(node.inputs[0].readers) == 1


def _limits(nodes: list[_Node], rounds_silu: bool) -> tuple[float, float]:
    kind, *others = {node.readers[0].kind if len(node.readers) == 1 else "other" for node in nodes}
    return _NO_LIMITS if others or (kind == "silu" and rounds_silu) else _LIMITS.get(kind, _NO_LIMITS)


def _readers(nodes: list[_Node], sites: dict[Site, list[_Node]]) -> list[Site]:
    if len(nodes) > 1 or [one.kind for one in nodes[0].readers] != ["relu"]:
        return []
    (relu,) = nodes[0].readers
    found = [Site(one.layer or "", "input") for one in relu.readers]
    return found if all(sites.get(site) == [relu] for site in found) else []


def _shared_scales(nodes: list[_Node], sites: Iterable[list[_Node]]) -> Partition:
    """Returns the sets of (node, channel) that can be rescaled only together. The first cannot be rescaled at all."""
    scales = Partition()

    def channels(*some: _Node) -> list[Hashable]:
        return [(node, channel) for node in some for channel in range(node.width)]

    def tie(first: list[Hashable], second: list[Hashable] | None = None) -> None:
        for one, other in zip(first, second or [FIXED] * len(first), strict=True):
            scales.unite(one, other)

    for node in nodes:
        if node.kind in ("silu", "relu6", "other"):
            tie(channels(node, *node.inputs))
        elif node.kind == "norm":
            tie(channels(*node.inputs))
        elif node.kind == "join":
            tie(channels(node), channels(*node.inputs))
        elif node.kind != "conv":
            for one in node.inputs:
                tie(channels(node), channels(one))
    for first, *others in sites:  # A layer that runs twice has one set of weights.
        for other in others:
            tie(channels(first), channels(other))
    scales.number(FIXED)
    return scales
