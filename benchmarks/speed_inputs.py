"""What the stages of speed.py run on: real or generated images and weights, at full size or small."""

from dataclasses import dataclass
from pathlib import Path

import torch
from measuring import assets
from torch import Tensor

from yolox_distill.checkpoint.contents import load_checkpoint
from yolox_distill.checkpoint.weights import read_architecture
from yolox_distill.data.dataset import open_dataset
from yolox_distill.data.table import Annotations
from yolox_distill.models.network import Architecture
from yolox_distill.structures import network_input

Weights = tuple[Architecture, dict[str, Tensor]]


@dataclass(frozen=True)
class Inputs:
    with_peer: bool
    small: bool  # only to show that the stages run
    generated: Path | None  # a dataset that stands in for all of the test assets

    def table(self, dataset: str, split: str) -> Annotations:
        if self.generated:
            return open_dataset(self.generated).split("train")
        return open_dataset(assets() / "data" / dataset).split(split)

    def nano(self, file: str, images: Tensor) -> Weights:
        """Returns the trained YOLOX-Nano of this name, or for generated images a random one."""
        if self.generated:
            return random_weights(Architecture(0.33, 0.25, True, len(open_dataset(self.generated).classes)), images)
        checkpoint = load_checkpoint(assets() / "weights" / file)
        return read_architecture(checkpoint, "-f"), checkpoint.weights

    def side(self, pixels: int) -> int:
        return 64 if self.small else pixels

    def count(self, number: int) -> int:
        """Returns how many rounds, steps or images to take where a measurement takes `number`."""
        return min(number, 2) if self.small else number


def random_weights(architecture: Architecture, images: Tensor) -> Weights:
    """Returns weights with statistics from `images`: fresh ones shrink the activations to denormals, which are slow."""
    torch.manual_seed(0)
    network = architecture.build()
    for module in network.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
    with torch.no_grad():
        network(network_input(images[:4].cpu()))
    return architecture, network.state_dict()
