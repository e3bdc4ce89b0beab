"""YOLOX's stock modules, and a summary of each that can be compared with the peer's.

benchmarks/peer_networks.py writes the peer's summaries to tests/fixtures/peer_networks.json.
"""

import hashlib
import json
from pathlib import Path

import pytest
import torch

PEER_SUMMARIES = Path(__file__).parents[1] / "fixtures" / "peer_networks.json"
# The input's channels, and the module, built from a namespace of classes.
CASES = {
    "even kernel": (4, lambda m: m.BaseConv(4, 6, ksize=2, stride=2, act="relu")),
    "DWConv": (4, lambda m: m.DWConv(4, 6, ksize=3, stride=2, act="lrelu")),
    "Bottleneck": (4, lambda m: m.Bottleneck(4, 4, shortcut=True, expansion=1.0, depthwise=True)),
    "ResLayer": (6, lambda m: m.ResLayer(in_channels=6)),
    "SPPBottleneck": (4, lambda m: m.SPPBottleneck(4, 6)),
    "other windows": (4, lambda m: m.SPPBottleneck(4, 6, kernel_sizes=(3, 7), activation="relu")),
    "CSPLayer": (4, lambda m: m.CSPLayer(4, 8, n=2, shortcut=False, expansion=0.5)),
    "Focus": (3, lambda m: m.Focus(3, 8)),
    "Focus on features": (5, lambda m: m.Focus(in_channels=5, out_channels=8, ksize=3, stride=2)),
    "CSPDarknet": (3, lambda m: m.CSPDarknet(dep_mul=0.33, wid_mul=0.125, out_features=("stem", "dark5"))),
    "Darknet21": (1, lambda m: m.Darknet(21, in_channels=1, stem_out_channels=4, out_features=("dark2", "dark5"))),
    "YOLOPAFPN": (3, lambda m: m.YOLOPAFPN(0.33, 0.125, in_channels=[256, 512, 1024])),
}


def filled(module):
    """The module in eval mode, with seeded weights under which every layer matters."""
    generator = torch.Generator().manual_seed(0)
    for tensor in module.state_dict().values():
        if tensor.dim() == 4:
            tensor.uniform_(-1, 1, generator=generator).mul_(2 / tensor[0].numel() ** 0.5)
        elif tensor.is_floating_point():
            tensor.uniform_(0.5, 1, generator=generator)
    for layer in module.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.eps = 1e-3
            layer.bias.data -= 0.75
            layer.running_mean -= 0.75
    return module.eval().requires_grad_(False)


def image(channels=3):
    return 255 * torch.rand(1, channels, 64, 96, generator=torch.Generator().manual_seed(1))


def flat(output):
    parts = output.values() if isinstance(output, dict) else output if isinstance(output, tuple) else [output]
    return torch.cat([part.flatten() for part in parts])


def summary(module, output):
    """A digest of the tensors' names, shapes and order, and twelve outputs from all over."""
    layout = [(name, list(tensor.shape)) for name, tensor in module.state_dict().items()]
    values = flat(output)
    picked = values[torch.randperm(len(values), generator=torch.Generator().manual_seed(2))[:12]]
    return {
        "tensors": hashlib.sha256(repr(layout).encode()).hexdigest()[:16],
        "outputs": [float(f"{value:.6g}") for value in picked],
    }


def attributes(module):
    """The public attributes and methods that its class adds to nn.Module's."""
    return sorted(name for name in set(dir(module)) - set(dir(torch.nn.Module())) if not name.startswith("_"))


def assert_is_the_peers(name, module, output, subclassed):
    """`subclassed` is the part whose attributes the peer's summary lists."""
    ours, theirs = summary(module, output), json.loads(PEER_SUMMARIES.read_text())[name]
    assert ours["tensors"] == theirs["tensors"]
    assert ours["outputs"] == pytest.approx(theirs["outputs"], abs=1e-4 * max(map(abs, theirs["outputs"])))
    assert set(theirs["attributes"]) <= set(attributes(subclassed))
