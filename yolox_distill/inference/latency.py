"""What a network costs: its parameters and its time."""

import time
from collections.abc import Callable
from statistics import median

import torch
from torch import Tensor, nn

from yolox_distill.data.loading.source import PADDING, Size
from yolox_distill.precision import Precision
from yolox_distill.structures import network_input

_WARM_UP_PASSES, _TIMED_PASSES = 3, 11
_LEAST_SECONDS = 0.25  # A few passes of a small network would be at the mercy of one interruption.


def parameter_count(network: nn.Module) -> int:
    return sum(parameter.numel() for parameter in network.parameters())


@torch.no_grad()
def latency_ms(network: Callable[[Tensor], object], size: Size, precision: Precision) -> float:
    """The median time of one image through the network, without reading, resizing or our own NMS."""
    image = network_input(torch.full((1, *size, 3), PADDING, dtype=torch.uint8, device=precision.device))

    def run() -> None:
        network(image)
        if precision.device.type == "cuda":
            torch.cuda.synchronize(precision.device)

    with precision.autocast():
        return median_ms(run)


def median_ms(run: Callable[[], object]) -> float:
    """Returns the median time of a call, once it has warmed up."""
    times = list[float]()
    while len(times) < _WARM_UP_PASSES + _TIMED_PASSES or sum(times[_WARM_UP_PASSES:]) < _LEAST_SECONDS:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return 1000 * median(times[_WARM_UP_PASSES:])
