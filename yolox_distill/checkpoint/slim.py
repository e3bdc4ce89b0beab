"""Weights with their description and nothing else, as .pth or .safetensors."""

import io
import json
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn

from yolox_distill.checkpoint.contents import DESCRIPTION_KEY, ModelInfo, description


def write_slim(path: Path, network: nn.Module, info: ModelInfo, *, fp16: bool = False) -> None:
    """`load_checkpoint` reads either form, and makes float16 float32 again."""
    weights = {name: _stored(tensor, fp16) for name, tensor in network.state_dict().items()}
    if path.suffix.lower() == ".safetensors":
        metadata = {"format": "pt", DESCRIPTION_KEY: json.dumps(description(info))}
        path.write_bytes(safetensors.torch.save(weights, metadata))
    else:
        # Through memory, since torch's writer hides a full disk behind an error of its own.
        buffer = io.BytesIO()
        torch.save({"model": weights, **description(info)}, buffer)
        path.write_bytes(buffer.getvalue())


def _stored(tensor: Tensor, fp16: bool) -> Tensor:
    # Biases and BatchNorm's statistics weigh next to nothing, and a variance can pass float16's range.
    if fp16 and tensor.is_floating_point() and tensor.dim() > 1 and tensor.half().isfinite().all():
        tensor = tensor.half()
    return tensor.clone(memory_format=torch.contiguous_format)
