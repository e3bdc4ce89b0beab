"""Half-precision convolutions and linear layers at a usable speed on any CPU."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_PRODUCTS = {torch.conv1d, torch.conv2d, torch.conv3d, torch.conv_transpose2d, torch.nn.functional.linear}


class AccumulateInFloat32(TorchFunctionMode):
    """Under CPU autocast, rounds operands to half, multiplies in float32 and rounds the result to half.

    That is what tensor cores compute, overflow included, and autograd rounds the gradients in the same
    places. torch's own half kernels are many times slower on a CPU without half arithmetic.
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func not in _PRODUCTS or not torch.is_autocast_enabled("cpu"):
            return func(*args, **kwargs)
        half = torch.get_autocast_dtype("cpu")

        def rounded(value: Any) -> Any:
            return value.to(half).float() if isinstance(value, Tensor) else value

        with torch.autocast("cpu", enabled=False):
            return func(*map(rounded, args), **{key: rounded(value) for key, value in kwargs.items()}).to(half)
