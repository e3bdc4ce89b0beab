"""Real layers that give trouble in half precision."""

import torch
from torch import nn
from torchvision.ops import DeformConv2d, RoIPool


class Deformable(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.offsets = nn.Conv2d(channels, 18, 3, padding=1)
        self.deform = DeformConv2d(channels, channels, 3, padding=1)

    def forward(self, x):
        return self.deform(x, self.offsets(x))


class PooledRegion(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.pool = RoIPool(1, 1.0)

    def forward(self, x):
        whole = torch.tensor([[image, 0.0, 0, x.shape[3], x.shape[2]] for image in range(len(x))], device=x.device)
        return x + self.pool(x, whole)


class ShapeReadingContext(nn.Module):
    """Global context whose weights, made from the map's shape, are float32 whatever the input is."""

    def __init__(self, channels):
        super().__init__()
        self.mix = nn.Conv2d(channels, channels, 1)

    def forward(self, x):
        images, channels, rows, columns = x.shape
        weights = torch.full((rows * columns,), 1 / (rows * columns), device=x.device)
        context = torch.mv(x.reshape(images * channels, rows * columns), weights)
        return x + self.mix(context.view(images, channels, 1, 1))


class Float32OnlyDouble(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        if x.dtype != torch.float32:
            raise TypeError("this kernel takes float32 only")
        return 2 * x

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


class Float32OnlyBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        if gradient.dtype != torch.float32:
            raise RuntimeError("no backward kernel for half")
        return gradient


class CustomForward(nn.Module):
    def __init__(self, channels):
        super().__init__()

    def forward(self, x):
        return Float32OnlyDouble.apply(x)


class CustomBackward(CustomForward):
    def forward(self, x):
        return Float32OnlyBackward.apply(x)


def insert(network, layer_type):
    """Puts the layer at `backbone.backbone.dark3.2`."""
    stage = network.backbone.backbone.dark3
    stage.append(layer_type(stage[1].conv3.conv.out_channels))
    return network


def magnify(network, factor=1e6):
    """The same function, with activations past float16's range between two blocks."""
    for block in network.modules():
        if hasattr(block, "act"):
            block.act = nn.ReLU()
    stages = network.backbone.backbone
    with torch.no_grad():
        stages.stem.conv.bn.weight *= factor
        stages.stem.conv.bn.bias *= factor
        stages.dark2[0].conv.weight /= factor
    return network
