"""How each convolution of a network is quantised. Checkpoints of `train --int8` hold this as plain values."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

QUANT_MAX = 255  # Quantised values run from 0 to this. Signed ones are counted from their lowest.
SYMMETRIC_ZERO_POINT = 128
_NARROWEST_RANGE = 1e-6
_KEYS_IN_RECORDS = {"scale": "step", "zero_point": "zero"}


@dataclass(frozen=True)
class QuantisationParameters:
    """How a tensor is quantised: a value is `scale × (integer − zero_point)`, times its channel's scale if any."""

    scale: float
    zero_point: int
    channel_scales: list[float] | None = None  # of an equalised tensor

    @classmethod
    def of_range(
        cls, low: float, high: float, symmetric: bool, channel_scales: list[float] | None = None
    ) -> "QuantisationParameters":
        """Returns the parameters that cover these values, and 0."""
        low, high = min(low, 0.0), max(high, _NARROWEST_RANGE)
        if symmetric:
            return cls(max(-low, high) / (QUANT_MAX - SYMMETRIC_ZERO_POINT), SYMMETRIC_ZERO_POINT, channel_scales)
        scale = (high - low) / QUANT_MAX
        return cls(scale, round(-low / scale), channel_scales)


@dataclass(frozen=True)
class LayerScheme:
    """How one convolution is quantised."""

    input: QuantisationParameters
    output: (
        QuantisationParameters | None
    )  # after its BatchNorm. TensorRT wants none, since it fuses the activation that follows.
    input_means: list[float]  # by channel, from which the bias makes up for the weights' rounding

    @property
    def is_equalised(self) -> bool:
        return any(side and side.channel_scales for side in (self.input, self.output))


@dataclass(frozen=True)
class Scheme:
    """The int8 convolutions of a network by their paths, and how they were chosen."""

    layers: dict[str, LayerScheme]
    float_layers: list[str]
    symmetric: bool
    int8_share: float  # of the convolutions' multiply-adds
    images: int  # that were calibrated on

    @property
    def highest_weight(self) -> int:
        """The largest quantised weight. Past 64, x86 CPUs without VNNI overflow as they add two products."""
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
        """Returns the plain values that a checkpoint stores."""
        return asdict(self, dict_factory=lambda items: {_KEYS_IN_RECORDS.get(key, key): value for key, value in items})

    @classmethod
    def of_record(cls, record: Mapping[str, Any]) -> "Scheme":
        def parameters(stored: Any) -> Any:
            return stored and QuantisationParameters(stored["step"], stored["zero"], stored["channel_scales"])

        layers = {
            path: LayerScheme(parameters(one["input"]), parameters(one["output"]), one["input_means"])
            for path, one in record["layers"].items()
        }
        return cls(**{**record, "layers": layers})

    def __str__(self) -> str:
        return (
            f"{len(self.layers)} convolutions run in int8, with {self.int8_share:.1%} of the multiply-adds, and "
            f"{len(self.equalised_layers)} of them are equalised. In float: {', '.join(self.float_layers) or 'none'}"
        )
