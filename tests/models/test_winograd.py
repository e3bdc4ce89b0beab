"""A teacher's wide convolutions take half the multiplications on a CPU, and give what torch's own give."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from tests.support.builders import CPU
from yolox_distill.distill.teachers.frozen import Teacher
from yolox_distill.models.network import Architecture
from yolox_distill.models.winograd import use_winograd
from yolox_distill.precision import Precision


def pair(**options):
    torch.manual_seed(0)
    plain = nn.Conv2d(128, 130, 3, **{"padding": 1} | options).requires_grad_(False)
    use_winograd(fast := copy.deepcopy(plain))
    return plain, fast


def convolution_flops(network, x):
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        network(x)
    return counter.get_flop_counts()["Global"][torch.ops.aten.convolution]


@torch.no_grad()
@pytest.mark.parametrize(("rows", "columns", "bias"), [(24, 5, True), (25, 1, False), (26, 2, True), (27, 3, True)])
def test_any_height_and_layout_gives_the_float64_answer_and_so_do_copies(rows, columns, bias):
    plain, fast = pair(bias=bias)
    x = torch.randn(2, 128, rows, columns)
    exact = plain.double()(x.double()).float()
    for conv in (fast, copy.deepcopy(fast), pickle.loads(pickle.dumps(fast))):
        for given in (x.clone(), x.contiguous(memory_format=torch.channels_last)):
            torch.testing.assert_close(conv(given), exact, rtol=0, atol=2e-5)
            assert torch.equal(given, x)


@torch.no_grad()
@pytest.mark.parametrize(
    "options", [{"stride": 2}, {"padding": 0}, {"dilation": 2}, {"groups": 2}, {"padding_mode": "reflect"}]
)
def test_other_convolutions_are_left_as_they_are(options):
    x = torch.randn(1, 128, 24, 4)
    assert torch.equal(*(conv(x) for conv in pair(**options)))


def test_a_gradient_and_half_precision_get_torchs_own_convolution():
    x = torch.randn(1, 128, 24, 4, requires_grad=True)
    assert torch.equal(*(torch.autograd.grad(conv(x).square().sum(), x)[0] for conv in pair()))
    with torch.no_grad(), Precision(CPU, torch.float16).autocast():
        assert torch.equal(*(conv(x) for conv in pair()))


def test_a_teacher_saves_half_of_their_multiplications():
    plain, x = Architecture(0.33, 0.5, False, 2).build().eval(), torch.zeros(1, 3, 192, 32)
    before = convolution_flops(plain, x)
    # Only the head's four convolutions at stride 8 are both wide and tall enough.
    assert before - convolution_flops(Teacher(plain, CPU, (32, 32)), x) == 4 * (24 * 4 * 128 * 128 * 9)
