"""How each tensor of a network is quantised. Checkpoints of `train --int8` hold this as plain values."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

QUANT_MAX = 255  # Quantised values run from 0 to this. Signed ones are counted from their lowest.
SYMMETRIC_ZERO_POINT = 128
HIGHEST_INT8 = 127
_NARROWEST_RANGE = 1e-6
_KEYS_IN_RECORDS = {"scale": "step", "zero_point": "zero"}


@dataclass(frozen=True)
class QuantisationParameters:
    """How a tensor is quantised: a value is `scale × (integer − zero_point)`, times its channel's scales if any."""

    scale: float
    zero_point: int
    channel_scales: list[float] | None = None  # which the file applies in float, beside a SiLU
    folded_scales: list[float] | None = None  # which the weights around the tensor take over, so the file has none

    @classmethod
    def of_range(
        cls, low: float, high: float, symmetric: bool, channel_scales: list[float] | None = None
    ) -> "QuantisationParameters":
        """Returns the parameters that cover these values, and 0."""
        low, high = min(low, 0.0), max(high, _NARROWEST_RANGE)
        if symmetric:
            return cls(max(-low, high) / HIGHEST_INT8, SYMMETRIC_ZERO_POINT, channel_scales)
        scale = (high - low) / QUANT_MAX
        return cls(scale, round(-low / scale), channel_scales)


@dataclass(frozen=True)
class LayerScheme:
    """How one convolution is quantised."""

    input: QuantisationParameters
    output: QuantisationParameters | None  # after its BatchNorm
    input_means: list[float]  # by channel, from which the bias makes up for the weights' rounding

    @property
    def is_equalised(self) -> bool:
        return any(side and (side.channel_scales or side.folded_scales) for side in (self.input, self.output))


@dataclass(frozen=True)
class Scheme:
    """The quantised tensors of a network, by the paths of the modules that read or return them."""

    layers: dict[str, LayerScheme]
    # Only the convolutions' inputs are then quantised, since TensorRT fuses what follows a convolution into it.
    symmetric: bool
    images: int  # that were calibrated on
    highest_weight: int
    outputs: dict[str, QuantisationParameters] = field(default_factory=dict)  # of additions, leaky ReLUs and the like

    @property
    def equalised_layers(self) -> list[str]:
        return [path for path, layer in self.layers.items() if layer.is_equalised]

    def summary(self) -> dict[str, Any]:
        """Returns what an exported file's metadata says of it."""
        return {
            "symmetric": self.symmetric,
            "highest_weight": self.highest_weight,
            "equalised_layers": self.equalised_layers,
            "calibration_images": self.images,
        }

    def as_record(self) -> dict[str, Any]:
        """Returns the plain values that a checkpoint stores."""
        return asdict(self, dict_factory=lambda items: {_KEYS_IN_RECORDS.get(key, key): value for key, value in items})

    @classmethod
    def of_record(cls, record: Mapping[str, Any]) -> "Scheme":
        """Returns a checkpoint's scheme. Those of release 0.2 lack some keys, and the layers that stayed in float."""

        def parameters(stored: Any) -> Any:
            keys = ("step", "zero", "channel_scales", "folded_scales")
            return stored and QuantisationParameters(*map(stored.get, keys))

        layers = {
            path: LayerScheme(parameters(one["input"]), parameters(one["output"]), one["input_means"])
            for path, one in record["layers"].items()
        }
        outputs = {path: parameters(one) for path, one in record.get("outputs", {}).items()}
        highest = record.get("highest_weight", highest_weight(record["symmetric"]))
        return cls(layers, record["symmetric"], record["images"], highest, outputs)

    def __str__(self) -> str:
        return f"{len(self.layers)} convolutions run in int8, and {len(self.equalised_layers)} of them are equalised"


def highest_weight(symmetric: bool) -> int:
    """Returns an ONNX file's largest weight. Past 64, x86 CPUs without VNNI overflow as they add two products."""
    return HIGHEST_INT8 if symmetric else 64
