"""A fused frozen network and a BatchNorm that does not count give what torch's own layers give."""

import copy
import pickle
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.builders import CPU, differences, leaves
from yolox_distill.models.blocks import BaseConv, CSPLayer, fold_batch_norm
from yolox_distill.models.fast_paths import fuse_for_cpu, stop_counting_batches
from yolox_distill.models.network import to_channels_last
from yolox_distill.precision import Precision, float32_function
from yolox_distill.precision.islands import make_islands

needs_onednn = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
FUSED = "_convolution_pointwise"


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


def maps(side=12, images=2):
    return torch.randn(images, side, side + 4, 3).permute(0, 3, 1, 2)


def frozen_pair():
    plain = blocks().eval().requires_grad_(False)
    fold_batch_norm(plain)
    to_channels_last(plain)
    fused = copy.deepcopy(plain)
    fuse_for_cpu(fused)
    return plain, fused


@needs_onednn
def test_fused_blocks_give_the_float64_answer_at_any_size_and_so_do_their_copies():
    plain, fused = frozen_pair()
    plain.double()
    for x in (maps(), maps(31, images=1), maps().contiguous()):
        for network in (fused, copy.deepcopy(fused), pickle.loads(pickle.dumps(fused))):
            with Calls() as calls:
                output = network(x)
            torch.testing.assert_close(output, plain(x.double()).float())
            assert (calls.names.count(FUSED), calls.names.count("convolution")) == (7, 1)
    assert list(fused.state_dict()) == list(plain.state_dict())


def test_a_gradient_half_precision_and_hooks_get_the_blocks_own_layers():
    plain, fused = frozen_pair()
    x = maps().requires_grad_()
    assert torch.equal(*(torch.autograd.grad(network(x).sum(), x)[0] for network in (plain, fused)))
    x = x.detach()
    with Precision(CPU, torch.float16).autocast():
        assert torch.equal(fused(x), plain(x))
    seen = []
    fused[0].conv.register_forward_hook(lambda _, __, output: seen.append(output.clone()))
    fused(x)
    assert torch.equal(seen[0], plain[0].conv(x))


def test_a_fused_network_past_float16s_range_gets_its_islands():
    plain, fused = frozen_pair()
    x, half = maps() * 1e6, Precision(CPU, torch.float16)

    def run(network, precision):
        with precision.autocast():
            return network(x)

    islands = [make_islands(one, partial(run, one), half).islands for one in (plain, fused)]
    assert islands[0] == islands[1] != {}
    torch.testing.assert_close(run(fused, half), run(plain, half), rtol=2e-3, atol=1)


def test_a_pinned_block_stays_pinned():
    block = float32_function(frozen_pair()[0][0])
    fuse_for_cpu(block)
    with Precision(CPU, torch.float16).autocast():
        assert block(maps()).dtype == torch.float32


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
def test_both_compile_into_one_graph_of_torchs_own_operators():
    (plain, fused), uncounted, x = frozen_pair(), blocks(), maps()
    stop_counting_batches(uncounted)
    for network, expected in ((fused[0], plain[0]), (uncounted[0], blocks()[0])):
        assert torch.equal(torch.compile(network, backend="aot_eager", fullgraph=True)(x), expected(x))
