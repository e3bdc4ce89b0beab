"""Measuring what the channels and bottlenecks of a trained YOLOX contribute to its predictions."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from yolox_distill.models.blocks import BaseConv, Bottleneck, CSPLayer, DWConv
from yolox_distill.structures import Predictions, network_input

_BOX_CURVATURE = 4.0  # the box loss has no useful second derivative, so this stands in for one


@dataclass
class _Moments:
    """Sums over the positions of one map: of its channels, their products, and the products of their gradients."""

    count: int
    sums: Tensor
    products: Tensor
    sensitivity: Tensor

    @property
    def covariance(self) -> Tensor:
        return self.products / self.count - torch.outer(self.sums, self.sums) / self.count**2


class Survey:
    """Statistics of a network's maps on some images, from which the channels and bottlenecks to keep are chosen."""

    def __init__(self, network: nn.Module, batches: Sequence[Tensor], generator: torch.Generator) -> None:
        self.producers: dict[nn.Module, nn.Module] = {}  # the block whose output a block reads, where it is just one
        self.usefulness: dict[nn.Module, float] = defaultdict(float)  # of each bottleneck that has a shortcut
        self._moments: dict[nn.Module, _Moments] = {}
        self._chosen: dict[nn.Module, Tensor] = {}
        # Blocks joined by a shortcut follow the block that starts it, and a depthwise block follows its producer.
        self._leaders: dict[nn.Module, nn.Module] = {}
        for stage in (layer for layer in network.modules() if isinstance(layer, CSPLayer)):
            for bottleneck in stage.m:
                if isinstance(bottleneck, Bottleneck) and bottleneck.use_add:
                    self._leaders |= dict.fromkeys((bottleneck, last_block(bottleneck.conv2)), stage.conv1)
        for batch in batches:
            self._observe(network, batch, generator)
        self._leaders |= {block: producer for block, producer in self.producers.items() if is_depthwise(block)}

    def choose_channels(self, block: nn.Module, count: int) -> Tensor:
        """Returns the `count` output channels to keep of a block, the same for all that must agree."""
        leader = self._leaders.get(block, block)
        if leader not in self._chosen:
            maps = [moments for layer, moments in self._moments.items() if self._leaders.get(layer, layer) is leader]
            covariance = torch.stack([moments.covariance for moments in maps])
            self._chosen[leader] = _best_channels(covariance, torch.stack([one.sensitivity for one in maps]), count)
        return self._chosen[leader]

    def _observe(self, network: nn.Module, batch: Tensor, generator: torch.Generator) -> None:
        seen: dict[nn.Module, tuple[Tensor, Tensor]] = {}
        layers = [layer for layer in network.modules() if isinstance(layer, BaseConv) or layer in self._leaders]
        with torch.enable_grad(), watching(layers, lambda layer, given, output: seen.update({layer: (given, output)})):
            projection = _random_projection(network(network_input(batch).requires_grad_()), generator)
            gradients = torch.autograd.grad(projection, [output for _, output in seen.values()])
        makers = {id(output): layer for layer, (_, output) in seen.items()}
        for (layer, (given, output)), gradient in zip(seen.items(), gradients, strict=True):
            if id(given) in makers:
                self.producers[layer] = makers[id(given)]
            if isinstance(layer, Bottleneck):
                self.usefulness[layer] += float(((output - given) * gradient).sum(1).square().sum())
            elif layer in self._leaders:
                continue  # Later layers see a shortcut's sum, and never its branch.
            values, slopes = (part.permute(0, 2, 3, 1).flatten(0, 2) for part in (output, gradient))
            sums = [part.cpu().double() for part in (values.sum(0), values.T @ values, slopes.T @ slopes)]
            moments = self._moments.setdefault(layer, _Moments(0, *map(torch.zeros_like, sums)))
            moments.count += len(values)
            torch._foreach_add_([moments.sums, moments.products, moments.sensitivity], sums)


def _best_channels(covariance: Tensor, sensitivity: Tensor, count: int) -> Tensor:
    """Returns the `count` channels from which the others are best rebuilt, weighing errors by `sensitivity`.

    Both arguments are [maps, channels, channels]. Each round takes the channel that explains most, and removes what it
    explains from the covariance.
    """
    felt = sensitivity @ covariance
    floor = 1e-6 * covariance.diagonal(dim1=1, dim2=2).mean(1, keepdim=True) + 1e-30
    taken = torch.zeros(covariance.shape[1], dtype=torch.bool)
    for _ in range(count):
        variance = covariance.diagonal(dim1=1, dim2=2).clamp(min=0) + floor
        best = int(((covariance * felt).sum(1) / variance).sum(0).masked_fill(taken, -torch.inf).argmax())
        taken[best] = True
        explained = covariance[:, best, None] / variance[:, best, None, None]
        felt = felt - felt[:, :, best, None] * explained
        covariance = covariance - covariance[:, :, best, None] * explained
    return taken.nonzero()[:, 0]


def _random_projection(predictions: Predictions, generator: torch.Generator) -> Tensor:
    """Returns a random sum of the outputs, each weighted by the root of the detection loss's curvature in it."""
    boxes, objectness, classes = predictions.raw_boxes, predictions.objectness[..., None], predictions.classes
    presence, likelihood = objectness.detach().sigmoid(), classes.detach().sigmoid()
    curvatures = [torch.full_like(boxes, _BOX_CURVATURE), 1 - presence, likelihood * (1 - likelihood)]
    outputs = torch.cat([boxes, objectness, classes], dim=2) * (presence * torch.cat(curvatures, dim=2)).sqrt()
    return (outputs * torch.randn(outputs.shape, generator=generator).to(outputs)).sum()


@contextmanager
def watching(layers: Iterable[nn.Module], see: Callable[[nn.Module, Tensor, Tensor], None]) -> Iterator[None]:
    """Calls `see` with each of these layers, its input and its output, whenever it runs."""
    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(lambda layer, given, output: see(layer, given[0], output)))
        yield


def last_block(layer: nn.Module) -> nn.Module:
    return layer.pconv if isinstance(layer, DWConv) else layer


def is_depthwise(layer: nn.Module) -> bool:
    return isinstance(layer, BaseConv) and layer.conv.groups > 1
