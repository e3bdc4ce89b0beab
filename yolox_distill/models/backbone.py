"""The CSPDarknet backbone."""

from collections.abc import Sequence

from torch import Tensor, nn

from yolox_distill.models.blocks import (
    CSPLayer,
    Focus,
    SpatialPyramidPooling,
    conv3x3,
    scaled_depth,
    scaled_width,
)

NECK_INPUTS = ("dark3", "dark4", "dark5")


class CSPDarknet(nn.Module):
    """Maps images to the outputs of the stages in `out_features`, by name."""

    def __init__(
        self,
        depth: float,
        width: float,
        out_features: Sequence[str] = NECK_INPUTS,
        depthwise: bool = False,
        act: str = "silu",
    ) -> None:
        super().__init__()
        self.out_features = tuple(out_features)
        base, repeats = scaled_width(64, width), scaled_depth(depth)

        def stage(channels: int, bottlenecks: int, last: bool = False) -> nn.Sequential:
            return nn.Sequential(
                conv3x3(channels // 2, channels, 2, depthwise, act),
                *([SpatialPyramidPooling(channels, act)] if last else []),
                CSPLayer(channels, channels, bottlenecks, shortcut=not last, depthwise=depthwise, act=act),
            )

        self.stem = Focus(base, act)
        self.dark2 = stage(2 * base, repeats)
        self.dark3 = stage(4 * base, 3 * repeats)
        self.dark4 = stage(8 * base, 3 * repeats)
        self.dark5 = stage(16 * base, repeats, last=True)

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        outputs = {}
        for name in ("stem", "dark2", *NECK_INPUTS):
            x = getattr(self, name)(x)
            if name in self.out_features:
                outputs[name] = x
        return outputs
