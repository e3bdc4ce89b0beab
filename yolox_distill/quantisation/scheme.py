"""How each convolution of a network is quantised. Checkpoints of `train --int8` hold this as plain values."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

HIGHEST_CODE = 255
SYMMETRIC_ZERO = 128  # the code of 0 in a signed grid, counted from its lowest code
_NARROWEST_RANGE = 1e-6


@dataclass(frozen=True)
class Grid:
    """The 256 values that a tensor is rounded to: `step × (code − zero)`, times its channel's scale if it has one."""

    step: float
    zero: int
    channel_scales: list[float] | None = None

    @classmethod
    def covering(cls, low: float, high: float, symmetric: bool, channel_scales: list[float] | None = None) -> "Grid":
        low, high = min(low, 0.0), max(high, _NARROWEST_RANGE)
        if symmetric:
            return cls(max(-low, high) / (HIGHEST_CODE - SYMMETRIC_ZERO), SYMMETRIC_ZERO, channel_scales)
        step = (high - low) / HIGHEST_CODE
        return cls(step, round(-low / step), channel_scales)


@dataclass(frozen=True)
class Layer:
    """One convolution in int8."""

    input: Grid
    output: Grid | None  # after its BatchNorm. TensorRT wants none, since it fuses the activation that follows.
    input_means: list[float]  # by channel, from which the bias makes up for the weights' rounding

    @property
    def is_equalised(self) -> bool:
        return any(grid and grid.channel_scales for grid in (self.input, self.output))


@dataclass(frozen=True)
class Scheme:
    """The int8 convolutions of a network by their paths, and how they were chosen."""

    layers: dict[str, Layer]
    float_layers: list[str]
    symmetric: bool
    int8_share: float  # of the convolutions' multiply-adds
    images: int  # that were calibrated on

    @property
    def highest_weight(self) -> int:
        """The largest code of a weight. Past 64, x86 CPUs without VNNI overflow as they add two products."""
        return 127 if self.symmetric else 64

    @property
    def equalised_layers(self) -> list[str]:
        return [path for path, layer in self.layers.items() if layer.is_equalised]

    def summary(self) -> dict[str, Any]:
        """Returns what an exported file's metadata says of it."""
        return {
            "symmetric": self.symmetric,
            "highest_weight": self.highest_weight,
            "float_layers": self.float_layers,
            "equalised_layers": self.equalised_layers,
            "int8_share": round(self.int8_share, 4),
            "calibration_images": self.images,
        }

    def as_record(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def of_record(cls, record: Mapping[str, Any]) -> "Scheme":
        layers = {
            path: Layer(Grid(**one["input"]), one["output"] and Grid(**one["output"]), one["input_means"])
            for path, one in record["layers"].items()
        }
        return cls(**{**record, "layers": layers})

    def __str__(self) -> str:
        return (
            f"{len(self.layers)} convolutions run in int8, with {self.int8_share:.1%} of the multiply-adds, and "
            f"{len(self.equalised_layers)} of them are equalised. In float: {', '.join(self.float_layers) or 'none'}"
        )
