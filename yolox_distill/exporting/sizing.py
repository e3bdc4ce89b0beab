"""Finding the largest input size at which a network keeps to a budget."""

import copy
import math
import tempfile
from bisect import bisect_right
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from loguru import logger
from torch import nn

from yolox_distill.checkpoint.contents import ModelInfo
from yolox_distill.data.box_sizes import Aspect
from yolox_distill.data.loading.source import Size
from yolox_distill.exporting.budget import Budget
from yolox_distill.exporting.costs import network_gflops
from yolox_distill.exporting.formats import FORMATS
from yolox_distill.exporting.graph import Source
from yolox_distill.exporting.latency import BUSY, Latency, blank_frame, check_timing, latencies, open_in_runtime
from yolox_distill.exporting.resizing import write_resized
from yolox_distill.exporting.targets import Target
from yolox_distill.exporting.verifying import drawn_images
from yolox_distill.inference.exported import ExportedModel
from yolox_distill.inference.layouts import ExportInfo
from yolox_distill.models import backbone, blocks, darknet, head
from yolox_distill.models.network import YOLOX, describe
from yolox_distill.precision.islands import random_state_kept
from yolox_distill.progress import task

# The trained file is timed on another occasion and on real images, and an NPU's time depends a little on the weights.
SHARE_OF_LATENCY = 0.9
_CPU = torch.device("cpu")
_FIRST_PIXELS = 256 * 256
# For a network that is converted once. Its sides differ, so that no constant of the graph stands for both.
_CONVERTED_SIZE = (96, 160)
_STANDARD_LAYERS = {YOLOX, nn.Sequential, nn.ModuleList, nn.Identity, nn.Conv2d, nn.BatchNorm2d}
_STANDARD_LAYERS |= {nn.MaxPool2d, nn.Upsample, nn.ReLU, nn.LeakyReLU}


class TrialFiles:
    """Makes a network's files for a target, to be timed and not deployed. The network need not be trained."""

    def __init__(self, network: nn.Module, target: Target, folder: Path) -> None:
        self.network, self.target = _with_live_statistics(network), target
        self._folder = Path(tempfile.mkdtemp(dir=folder))
        self._converted: tuple[Path, ExportInfo] | None = None

    def opened(self, size: Size, threads: int, device: torch.device = _CPU) -> ExportedModel:
        """Returns the file at this input size, in the target's runtime."""
        return open_in_runtime(self.at(size), self.target, threads, device)

    def at(self, size: Size) -> Path:
        """Returns the file at this input size. A standard YOLOX is converted only once, for all sizes."""
        file = self._folder / f"{size[0]}x{size[1]}{self.target.suffix}"
        if file.exists():
            return file
        if not _is_standard(self.network):
            self._convert(size, file)
            return file
        if self._converted is None:
            first = file.with_stem("converted")
            self._converted = first, self._convert(_CONVERTED_SIZE, first)
        write_resized(*self._converted, size, file)
        return file

    def _convert(self, size: Size, file: Path) -> ExportInfo:
        spec, target = describe(self.network, size), self.target
        info = ExportInfo(
            target.layout or "raw",
            size,
            spec.strides,
            spec.num_classes,
            precision="int8" if target.int8 == "always" else "float32",
            dimensions=target.dimensions,
        )
        # Time does not depend on the ranges of int8, so drawn images may calibrate them.
        source = Source(self.network, info, drawn_images(size), ModelInfo(), batch_size=1, target=target)
        with task(f"Converting the network for {target.name}"):
            FORMATS[target.suffix].write(source, file)
        return info


def largest_size(network: nn.Module, aspect: Aspect, budget: Budget, target: Target, threads: int = 1) -> Size | None:
    """Returns the largest of the aspect's sizes that keeps to the budget, or None. It warns if the machine is busy.

    The network need not be trained, and is left as it is. A TFLite file is timed in int8 if `target.int8` is "always".
    """
    if budget.ms:
        check_timing(target, _CPU, threads)
    with tempfile.TemporaryDirectory() as folder:
        size, busy = search(TrialFiles(network, target, Path(folder)), aspect, budget, threads)
    if busy:
        logger.warning(BUSY)
    return size


def network_latencies(
    networks: Sequence[tuple[nn.Module, Size]], aspect: Aspect, target: Target, threads: int = 1
) -> list[Latency]:
    """Returns the latency of each network's file at its size. They are timed in turns, and need not be trained."""
    with tempfile.TemporaryDirectory() as folder:
        models = [TrialFiles(network, target, Path(folder)).opened(size, threads) for network, size in networks]
        return latencies(models, blank_frame(aspect.typical), target, threads, aspect.objects)


def search(
    files: TrialFiles, aspect: Aspect, budget: Budget, threads: int, device: torch.device = _CPU
) -> tuple[Size | None, bool]:
    """Returns the same for the network of `files`, and whether the machine was busy."""
    if budget.unit == "px":
        return aspect.within(budget.amount), False
    if budget.unit == "GFLOPs":
        network = files.network
        return _largest(aspect.sizes, budget.amount, lambda sizes: [network_gflops(network, sizes[0])], 0), False
    target, image, busy = files.target, blank_frame(aspect.typical), list[bool]()

    def milliseconds(sizes: Sequence[Size]) -> list[float]:
        models = [files.opened(size, threads, device) for size in sizes]
        found = latencies(models, image, target, threads, aspect.objects)
        busy.append(found[0].busy)
        return [one.ms for one in found]

    # An estimate has no noise that neighbours could share, and each one costs a compilation.
    neighbours = 0 if target.name == "ethos-u" else 1
    with task(f"Timing sizes against {budget}"):
        return _largest(aspect.sizes, SHARE_OF_LATENCY * budget.amount, milliseconds, neighbours), any(busy)


def _largest(
    sizes: Sequence[Size], limit: float, costs: Callable[[Sequence[Size]], list[float]], neighbours: int
) -> Size | None:
    """Returns the largest size whose cost is within the limit. It aims by taking cost to grow with the pixels."""
    pixels, aim = [math.prod(size) for size in sizes], float(_FIRST_PIXELS)
    fits, too_costly = -1, len(sizes)
    while too_costly - fits > 1:
        middle = min(max(bisect_right(pixels, aim) - 1, fits + 1), too_costly - 1)
        tried = range(max(middle - neighbours, fits + 1), min(middle + neighbours + 1, too_costly))
        found = dict(zip(tried, costs([sizes[at] for at in tried]), strict=True))
        too_costly = min((at for at in tried if found[at] > limit), default=too_costly)
        fits = max((at for at in tried if at < too_costly), default=fits)
        aim = pixels[middle] * limit / found[middle]
    return sizes[fits] if fits >= 0 else None


def _with_live_statistics(network: nn.Module) -> nn.Module:
    """Returns a copy in eval mode on the CPU, whose BatchNorm has the statistics of some images.

    With its initial ones, values would fade into denormal numbers, on which a CPU is slow.
    """
    network = copy.deepcopy(network).to(_CPU).float().train()
    for layer in network.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1.0
    with torch.no_grad(), random_state_kept(_CPU):
        network(drawn_images(_CONVERTED_SIZE))
    return network.eval()


def _is_standard(network: nn.Module) -> bool:
    """Returns whether the network has only YOLOX's own layers. A user's may work the input's size into the graph."""
    own = {module.__name__ for module in (backbone, blocks, darknet, head)}
    return all(type(layer) in _STANDARD_LAYERS or type(layer).__module__ in own for layer in network.modules())
