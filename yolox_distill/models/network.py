"""The whole detector, and its description."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor, nn

from yolox_distill.errors import UserError
from yolox_distill.models.backbone import YOLOPAFPN
from yolox_distill.models.darknet import FPN_CHANNELS, YOLOFPN
from yolox_distill.models.head import YOLOXHead
from yolox_distill.structures import NetworkSpec, Predictions


class YOLOX(nn.Module):
    """Maps BGR images, 0 to 255, with sides that are multiples of 32, to `Predictions`."""

    def __init__(self, backbone: nn.Module | None = None, head: nn.Module | None = None) -> None:
        """`backbone` maps images to feature maps, and `head` those to predictions. The defaults make YOLOX-l."""
        super().__init__()
        self.backbone = YOLOPAFPN() if backbone is None else backbone
        self.head = YOLOXHead(80) if head is None else head

    def forward(self, images: Tensor) -> Predictions:
        features, stages = self.maps(images)
        # Each map also feeds later ones. The gradient at an alias is only what comes straight from a loss or the head.
        stages = {stride: stage.view_as(stage) for stride, stage in stages.items()}
        output = self.head([level.view_as(level) for level in features])
        if not isinstance(output, Predictions):
            return output
        if not torch.compiler.is_compiling():
            check_strides(output, images.shape[2:])
        return replace(output, stage_features=stages)

    def maps(self, images: Tensor) -> tuple[Sequence[Tensor], dict[int, Tensor]]:
        """Returns the neck's maps, and the backbone's by stride."""
        if type(self.backbone).forward not in (YOLOPAFPN.forward, YOLOFPN.forward) or torch.compiler.is_exporting():
            return self.backbone(images), {}
        maps = self.backbone(images, with_stages=True)
        return maps[:3], {images.shape[2] // stage.shape[2]: stage for stage in maps[3:]}


@dataclass(frozen=True)
class Architecture:
    """The values from which a standard YOLOX is built."""

    depth: float
    width: float
    depthwise: bool
    num_classes: int
    act: str = "silu"
    backbone: Literal["cspdarknet", "darknet53"] = "cspdarknet"

    @classmethod
    def darknet53(cls, num_classes: int) -> "Architecture":
        """Returns YOLOX-Darknet53, which has one size."""
        return cls(1.0, 1.0, False, num_classes, "lrelu", "darknet53")

    def build(self) -> YOLOX:
        if self.backbone == "darknet53":
            return YOLOX(YOLOFPN(), YOLOXHead(self.num_classes, in_channels=FPN_CHANNELS, act=self.act))
        return YOLOX(
            YOLOPAFPN(self.depth, self.width, depthwise=self.depthwise, act=self.act),
            YOLOXHead(self.num_classes, self.width, depthwise=self.depthwise, act=self.act),
        )

    def __str__(self) -> str:
        if self.backbone == "darknet53":
            return f"Darknet53 (-n yolov3), {self.num_classes} classes"
        kind = ", depthwise" if self.depthwise else ""
        act = "" if self.act == Architecture.act else f", {self.act}"
        return f"depth {self.depth:g}, width {self.width:g}{kind}{act}, {self.num_classes} classes"


def describe(network: nn.Module, size: tuple[int, int]) -> NetworkSpec:
    """Returns a network's widths, strides and class count, which it finds by running one blank image."""
    modes = [(module, module.training) for module in network.modules()]
    network.eval()
    with torch.enable_grad():  # to see which stages are frozen
        output = network(torch.zeros(1, 3, *size, device=next(network.parameters()).device))
    for module, training in modes:
        module.training = training
    if not isinstance(output, Predictions):
        raise UserError(
            f"The network returns a {type(output).__name__}, not Predictions. "
            "Have get_model() return YOLOX(backbone, YOLOXHead(...)) from yolox_distill.models."
        )
    trained = {stride: stage for stride, stage in output.stage_features.items() if stage.requires_grad}
    return spec_of(replace(output, stage_features=trained), size)


def check_strides(output: Predictions, size: Sequence[int]) -> None:
    """Refuses a head whose strides are not those of its maps, since every box would then be misplaced."""
    shapes, strides = output.level_shapes, output.level_strides

    def fits(shape: tuple[int, int], stride: int) -> bool:
        # Padding and rounding change a map's side a little.
        return all(abs(cells - side / stride) < max(1, cells / 10) for cells, side in zip(shape, size, strict=True))

    if len(shapes) != len(strides) or not all(map(fits, shapes, strides)):
        real = tuple(round(size[0] / rows) for rows, _ in shapes)
        raise UserError(
            f"The head says that its strides are {tuple(strides)}, but its maps have the strides {real}. "
            f"Pass strides={real} to the head, or give it other maps."
        )


def spec_of(output: Predictions, size: Sequence[int] | None = None) -> NetworkSpec:
    """Returns the widths, strides and class count in `output`. Given the input's `size`, it checks the strides."""
    if size:
        check_strides(output, size)
    widths, branch_widths = (
        tuple(level.shape[1] for level in maps) for maps in (output.features, output.branch_features)
    )
    stage_widths = {stride: stage.shape[1] for stride, stage in output.stage_features.items()}
    return NetworkSpec(widths, output.level_strides, output.classes.shape[2], branch_widths, stage_widths)


def to_channels_last(module: nn.Module) -> None:
    """Stores the convolutions' weights channels last. `module.to` would refuse five-dimensional weights."""
    for parameter in module.parameters():
        if parameter.dim() == 4:
            parameter.data = parameter.data.to(memory_format=torch.channels_last)
