"""The CSPDarknet backbone, and the path-aggregation neck (Liu et al. 2018) that in YOLOX owns it."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from yolox_distill.models.blocks import BaseConv, CSPLayer, Focus, SPPBottleneck, conv3x3, scaled_depth, scaled_width

NECK_INPUTS = ("dark3", "dark4", "dark5")
NECK_CHANNELS = (256, 512, 1024)


class StagedBackbone(nn.Module):
    """Maps images to the outputs of the stages in `out_features`, by name."""

    out_features: tuple[str, ...]

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        outputs = {}
        for name in ("stem", "dark2", *NECK_INPUTS):
            x = getattr(self, name)(x)
            if name in self.out_features:
                outputs[name] = x
        return outputs


def stage_maps(stages: Mapping[str, Tensor] | Sequence[Tensor]) -> list[Tensor]:
    """Returns the maps among a backbone's outputs. A user's own may return a list, and more than maps."""
    outputs = stages.values() if isinstance(stages, Mapping) else stages
    return [output for output in outputs if isinstance(output, Tensor) and output.dim() == 4]


class CSPDarknet(StagedBackbone):
    """YOLOX's backbone. `dep_mul` and `wid_mul` are YOLOX's names for the Exp's `depth` and `width`."""

    def __init__(
        self,
        dep_mul: float,
        wid_mul: float,
        out_features: Sequence[str] = NECK_INPUTS,
        depthwise: bool = False,
        act: str = "silu",
    ) -> None:
        super().__init__()
        self.out_features = tuple(out_features)
        base, repeats = scaled_width(64, wid_mul), scaled_depth(dep_mul)

        def stage(channels: int, bottlenecks: int, last: bool = False) -> nn.Sequential:
            return nn.Sequential(
                conv3x3(channels // 2, channels, 2, depthwise, act),
                *([SPPBottleneck(channels, channels, activation=act)] if last else []),
                CSPLayer(channels, channels, bottlenecks, shortcut=not last, depthwise=depthwise, act=act),
            )

        self.stem = Focus(3, base, 3, act=act)
        self.dark2 = stage(2 * base, repeats)
        self.dark3 = stage(4 * base, 3 * repeats)
        self.dark4 = stage(8 * base, 3 * repeats)
        self.dark5 = stage(16 * base, repeats, last=True)


def top_down(upsample: nn.Module, above: Tensor, beside: Tensor) -> Tensor:
    """Returns the coarser map `above`, upsampled, joined with the finer map `beside`."""
    enlarged = upsample(above)
    # CUDA's autocast upsamples in float32, which the whole join would then be.
    return torch.cat([enlarged if enlarged.dtype == above.dtype else enlarged.to(above.dtype), beside], dim=1)


class YOLOPAFPN(nn.Module):
    """Maps images to three feature maps, at strides 8, 16 and 32."""

    def __init__(
        self,
        depth: float = 1.0,
        width: float = 1.0,
        in_features: Sequence[str] = NECK_INPUTS,
        in_channels: Sequence[int] = NECK_CHANNELS,
        depthwise: bool = False,
        act: str = "silu",
    ) -> None:
        super().__init__()
        self.in_features, self.in_channels = tuple(in_features), tuple(in_channels)
        fine, middle, coarse = (scaled_width(channels, width) for channels in in_channels)

        def join(inputs: int, outputs: int) -> CSPLayer:
            return CSPLayer(inputs, outputs, scaled_depth(depth), shortcut=False, depthwise=depthwise, act=act)

        self.backbone: nn.Module = CSPDarknet(depth, width, ("dark2", *in_features), depthwise, act)
        self.upsample = nn.Upsample(scale_factor=2, mode="nearest")
        self.lateral_conv0 = BaseConv(coarse, middle, 1, act=act)
        self.C3_p4 = join(2 * middle, middle)
        self.reduce_conv1 = BaseConv(middle, fine, 1, act=act)
        self.C3_p3 = join(2 * fine, fine)
        self.bu_conv2 = conv3x3(fine, fine, 2, depthwise, act)
        self.C3_n3 = join(2 * fine, middle)
        self.bu_conv1 = conv3x3(middle, middle, 2, depthwise, act)
        self.C3_n4 = join(2 * middle, coarse)

    def forward(self, images: Tensor, with_stages: bool = False) -> tuple[Tensor, ...]:
        """Returns the three maps, finest first. `with_stages` appends the backbone's."""
        stages = self.backbone(images)
        fine, middle, coarse = (stages[name] for name in self.in_features)

        coarse = self.lateral_conv0(coarse)
        middle = self.reduce_conv1(self.C3_p4(top_down(self.upsample, coarse, middle)))
        fine = self.C3_p3(top_down(self.upsample, middle, fine))

        middle = self.C3_n3(torch.cat([self.bu_conv2(fine), middle], dim=1))
        coarse = self.C3_n4(torch.cat([self.bu_conv1(middle), coarse], dim=1))
        return fine, middle, coarse, *(stage_maps(stages) if with_stages else ())
