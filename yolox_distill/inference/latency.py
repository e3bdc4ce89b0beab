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


def parameter_count(network: nn.Module) -> int:
    return sum(parameter.numel() for parameter in network.parameters())


@torch.no_grad()
def latency_ms(network: Callable[[Tensor], object], size: Size, precision: Precision) -> float:
    """The median time of one image through the network, without reading, resizing or our own NMS."""
    image = network_input(torch.full((1, *size, 3), PADDING, dtype=torch.uint8, device=precision.device))
    times = []
    with precision.autocast():
        for _ in range(_WARM_UP_PASSES + _TIMED_PASSES):
            start = time.perf_counter()
            network(image)
            if precision.device.type == "cuda":
                torch.cuda.synchronize(precision.device)
            times.append(time.perf_counter() - start)
    return 1000 * median(times[_WARM_UP_PASSES:])
