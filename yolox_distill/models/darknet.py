"""YOLOv3's backbone and feature pyramid (Redmon and Farhadi 2018), from which YOLOX-Darknet53 is built."""

from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar

import torch
from torch import Tensor, nn

from yolox_distill.errors import UserError
from yolox_distill.models.backbone import NECK_INPUTS, StagedBackbone, stage_maps, top_down
from yolox_distill.models.blocks import BaseConv, ResLayer, SPPBottleneck

FPN_CHANNELS = (128, 256, 512)


def _alternating(channels: int, narrow: int, wide: int, middle: nn.Module | None = None) -> nn.Sequential:
    """Returns five layers that narrow by 1×1 and widen by 3×3 in turn. `middle` replaces the third."""
    return nn.Sequential(
        BaseConv(channels, narrow, 1, act="lrelu"),
        BaseConv(narrow, wide, 3, act="lrelu"),
        middle or BaseConv(wide, narrow, 1, act="lrelu"),
        BaseConv(narrow, wide, 3, act="lrelu"),
        BaseConv(wide, narrow, 1, act="lrelu"),
    )


class Darknet(StagedBackbone):
    """The residual backbone of `depth` 21 or 53 layers, with spatial pyramid pooling at its end."""

    depth2blocks: ClassVar[dict[int, list[int]]] = {21: [1, 2, 2, 1], 53: [2, 8, 8, 4]}  # dark2 to dark5

    def __init__(
        self, depth: int, in_channels: int = 3, stem_out_channels: int = 32, out_features: Sequence[str] = NECK_INPUTS
    ) -> None:
        super().__init__()
        if depth not in self.depth2blocks:
            raise UserError(f"Darknet's depth counts its layers, and is one of {list(self.depth2blocks)}, not {depth}.")
        self.out_features, base = tuple(out_features), stem_out_channels
        self.stem = nn.Sequential(BaseConv(in_channels, base, 3, act="lrelu"), *self.make_group_layer(base, 1, 2))
        self.dark2, self.dark3, self.dark4, self.dark5 = (
            nn.Sequential(*self.make_group_layer(base * 2**stage, blocks, 2))
            for stage, blocks in enumerate(self.depth2blocks[depth], 1)
        )
        self.dark5.extend(self.make_spp_block([16 * base, 32 * base], 32 * base))

    def make_group_layer(self, in_channels: int, num_blocks: int, stride: int = 1) -> list[nn.Module]:
        """Returns the layers of a stage: one that doubles the channels, and `num_blocks` residual blocks."""
        channels = 2 * in_channels
        residuals = (ResLayer(channels) for _ in range(num_blocks))
        return [BaseConv(in_channels, channels, 3, stride, act="lrelu"), *residuals]

    def make_spp_block(self, filters_list: Sequence[int], in_filters: int) -> nn.Sequential:
        """Returns the layers around the pooling, which alternate between the two widths of `filters_list`."""
        narrow, wide = filters_list
        return _alternating(in_filters, narrow, wide, SPPBottleneck(wide, narrow, activation="lrelu"))


class YOLOFPN(nn.Module):
    """Maps images to three feature maps of 128, 256 and 512 channels, through a Darknet and one top-down path."""

    def __init__(self, depth: int = 53, in_features: Sequence[str] = NECK_INPUTS) -> None:
        super().__init__()
        self.in_features = tuple(in_features)
        self.backbone: nn.Module = Darknet(depth, out_features=("dark2", *in_features))
        self.out1_cbl = BaseConv(512, 256, 1, act="lrelu")
        self.out1 = _alternating(256 + 512, 256, 512)
        self.out2_cbl = BaseConv(256, 128, 1, act="lrelu")
        self.out2 = _alternating(128 + 256, 128, 256)
        self.upsample = nn.Upsample(scale_factor=2, mode="nearest")

    def load_pretrained_model(self, filename: str | Path = "./weights/darknet53.mix.pth") -> None:
        """Loads a state dict of the Darknet alone."""
        self.backbone.load_state_dict(torch.load(filename, map_location="cpu", weights_only=True))

    def forward(self, inputs: Tensor, with_stages: bool = False) -> tuple[Tensor, ...]:
        """Returns the three maps, finest first. `with_stages` appends the backbone's."""
        stages = self.backbone(inputs)
        fine, middle, coarse = (stages[name] for name in self.in_features)
        middle = self.out1(top_down(self.upsample, self.out1_cbl(coarse), middle))
        fine = self.out2(top_down(self.upsample, self.out2_cbl(middle), fine))
        return fine, middle, coarse, *(stage_maps(stages) if with_stages else ())
