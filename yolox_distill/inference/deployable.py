"""The module that is exported: a simplified copy of a network, with one tensor for its output."""

import copy
from itertools import chain

import torch
from torch import Tensor, nn

from yolox_distill.inference.layouts import ExportInfo
from yolox_distill.inference.preparing import fit_to_half
from yolox_distill.models.folding import fold_batch_norm
from yolox_distill.precision import Precision
from yolox_distill.precision.pins import float32_function, is_float32_island


class Deployable(nn.Module):
    """Maps float32 images to the raw layout, or else the decoded one, in float32."""

    cells: Tensor
    strides: Tensor

    def __init__(self, network: nn.Module, info: ExportInfo) -> None:
        super().__init__()
        self.network = network
        self.decodes = info.layout != "raw"
        if self.decodes:
            for name, values in zip(("cells", "strides"), info.grid(), strict=True):
                self.register_buffer(name, values.clone())
        self.eval()

    def forward(self, images: Tensor) -> Tensor:
        predictions = self.network(images)
        boxes = predictions.raw_boxes.float()
        if self.decodes:
            boxes = torch.cat([boxes[..., :2] + self.cells, boxes[..., 2:].exp()], dim=2) * self.strides
        logits = torch.cat([predictions.objectness[..., None].float(), predictions.classes.float()], dim=2)
        return torch.cat([boxes, logits.sigmoid()], dim=2)


def simplified(network: nn.Module, info: ExportInfo, images: Tensor) -> Deployable:
    """A copy for export, in the precision that `info` names. `images` show which layers cannot be float16."""
    network = copy.deepcopy(network).requires_grad_(False)
    fold_batch_norm(network)
    if info.precision == "float16":
        fit_to_half(network, images, Precision(images.device, torch.float16))
        _halve(network)
    return Deployable(network, info)


def _halve(module: nn.Module) -> None:
    """What autocast would do, made permanent: convolutions and linear layers in float16, other weights in float32."""
    if is_float32_island(module):
        return
    if type(module) in (nn.Conv2d, nn.ConvTranspose2d, nn.Linear):
        module.half().register_forward_pre_hook(lambda _, inputs: (inputs[0].half(), *inputs[1:]))
    elif any(tensor.is_floating_point() for tensor in _own_weights(module)):
        float32_function(module)
    else:
        for child in module.children():
            _halve(child)


def _own_weights(module: nn.Module) -> list[Tensor]:
    # The statistics of --legacy hang on the whole backbone, and are used before it starts.
    buffers = (buffer for name, buffer in module.named_buffers(recurse=False) if name != "legacy_statistics")
    return list(chain(module.parameters(recurse=False), buffers))
