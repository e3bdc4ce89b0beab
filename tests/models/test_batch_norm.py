"""A BatchNorm that does not count its batches gives what torch's own gives."""

import copy

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.builders import differences, leaves
from yolox_distill.models.batch_norm import stop_counting_batches
from yolox_distill.models.blocks import BaseConv, CSPLayer


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names.append(func.overloadpacket.__name__)
        return func(*args, **(kwargs or {}))


def blocks():
    """Seven blocks, strided, pointwise and depthwise, and one with another activation."""
    torch.manual_seed(0)
    return nn.Sequential(BaseConv(3, 8, 3, 2), CSPLayer(8, 8, depthwise=True), BaseConv(8, 4, 1, act="lrelu"))


def maps():
    return torch.randn(2, 12, 16, 3).permute(0, 3, 1, 2)


def test_uncounted_batch_norms_learn_what_torchs_do_without_a_kernel_each():
    counting, uncounted = blocks(), blocks()
    for network in (counting, uncounted):
        network[0].bn.momentum = None  # which averages by the count
    stop_counting_batches(uncounted)
    original, uncounted = uncounted, copy.deepcopy(uncounted)
    for x in (maps(), maps()):
        with Calls() as calls:
            output = uncounted(x)
        assert torch.equal(output, counting(x))
        assert calls.names.count("add_") == 1
    assert torch.equal(uncounted.eval()(x), counting.eval()(x))
    changed = differences(leaves(counting.state_dict()), leaves(uncounted.state_dict()))
    assert [path.rpartition(".")[2] for path in changed] == ["num_batches_tracked"] * 7
    assert not differences(leaves(original.state_dict()), leaves(blocks().state_dict()))


@pytest.mark.slow
def test_it_compiles_into_one_graph():
    uncounted, x = blocks(), maps()
    stop_counting_batches(uncounted)
    assert torch.equal(torch.compile(uncounted[0], backend="aot_eager", fullgraph=True)(x), blocks()[0](x))
