"""The device and half type of a run, and the regions that switch between half and float32."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.overrides import TorchFunctionMode

from yolox_distill.errors import UserError
from yolox_distill.precision.devices import DEVICE_TYPES, choose_device

DEFAULT_LOSS_SCALE = 2.0**16
# Timing takes many seconds for each input size, and saves a small share of each step.
_STEPS_THAT_REPAY_AUTOTUNING = 5000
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


@dataclass(frozen=True)
class Precision:
    """Where a run computes, and the type of its convolutions."""

    device: torch.device
    dtype: torch.dtype = torch.float32

    @classmethod
    def choose(cls, device: str | None = None, *, fp16: bool = False, bf16: bool = False) -> "Precision":
        """Returns the precision that the flags ask for. `device` is cpu, cuda or cuda:N; by default a GPU, if any."""
        if fp16 and bf16:
            raise UserError("--fp16 and --bf16 exclude each other. Pass one of them.")
        chosen = choose_device(device)
        if bf16 and chosen.type == "cuda":
            with torch.cuda.device(chosen):
                if not torch.cuda.is_bf16_supported(including_emulation=False):
                    raise UserError(f"{torch.cuda.get_device_name()} has no bfloat16. Use --fp16 instead.")
        return cls(chosen, torch.float16 if fp16 else torch.bfloat16 if bf16 else torch.float32)

    @property
    def is_half(self) -> bool:
        return self.dtype != torch.float32

    @property
    def name(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    def __str__(self) -> str:
        if self.device.type == "cuda":
            return f"{self.name} on {self.device} ({torch.cuda.get_device_name(self.device)})"
        return f"{self.name} on the CPU (threads: {torch.get_num_threads()})"

    def activate(self) -> None:
        """Makes the device current."""
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)

    def autotune(self, steps_per_size: float) -> None:
        """Lets cuDNN time its algorithms from here on, if that many steps at each input size can repay it.

        cuDNN keeps its first choice for a shape, timed or not. So call this before the first pass in training's shapes.
        """
        if self.device.type == "cuda" and steps_per_size >= _STEPS_THAT_REPAY_AUTOTUNING:
            torch.backends.cudnn.benchmark = True

    @contextmanager
    def autocast(self) -> Iterator[None]:
        """Runs the block in mixed precision. Enter it once a step: it keeps its casts of the weights until it ends."""
        with ExitStack() as stack:
            if self.is_half:
                stack.enter_context(torch.autocast(self.device.type, self.dtype))
                if self.device.type == "cpu":
                    stack.enter_context(AccumulateInFloat32())
            yield

    def scaler(self, loss_scale: float = DEFAULT_LOSS_SCALE) -> GradScaler:
        """Returns a scaler that starts at `loss_scale`. It is off but for float16: bfloat16 has float32's range."""
        return GradScaler(self.device.type, init_scale=loss_scale, enabled=self.dtype == torch.float16)


class _Suspended(threading.local):
    """The autocasts that float32 regions have switched off, for half regions to switch on again."""

    def __init__(self) -> None:
        self.autocasts: dict[str, torch.dtype] = {}


_suspended = _Suspended()


def active_autocasts() -> dict[str, torch.dtype]:
    return {kind: torch.get_autocast_dtype(kind) for kind in DEVICE_TYPES if torch.is_autocast_enabled(kind)}


@contextmanager
def float32_region() -> Iterator[None]:
    """Switches autocast off on every device. Tensors that are half already still need `.float()`."""
    active, outer = active_autocasts(), _suspended.autocasts
    _suspended.autocasts = outer | active
    try:
        with ExitStack() as stack:
            for kind, dtype in active.items():
                stack.enter_context(torch.autocast(kind, dtype, enabled=False))
            yield
    finally:
        _suspended.autocasts = outer


@contextmanager
def half_region() -> Iterator[torch.dtype | None]:
    """Switches the run's autocast back on, and yields its type: None in a float32 run."""
    with ExitStack() as stack:
        for kind, dtype in _suspended.autocasts.items():
            stack.enter_context(torch.autocast(kind, dtype))
        yield next(iter(active_autocasts().values()), None)
