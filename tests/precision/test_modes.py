import pytest
import torch
from torch import nn

from tests.support.builders import CPU
from yolox_distill.precision import Precision, float32_region

HALF = Precision(CPU, torch.float16)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_cpu_convolution_is_the_exact_sum_of_rounded_operands_rounded_once(dtype):
    torch.manual_seed(0)
    conv, x = nn.Conv2d(8, 4, 3), torch.randn(2, 8, 6, 6)
    with Precision(CPU, dtype).autocast():
        output = conv(x)
    exact = torch.conv2d(*(tensor.to(dtype).double() for tensor in (x, conv.weight, conv.bias)))
    assert output.dtype == dtype
    assert (output == exact.to(dtype)).float().mean() > 0.99
    assert (output != conv(x).to(dtype)).float().mean() > 0.1


def test_float16_on_a_cpu_really_overflows_forward_and_backward():
    conv = nn.Conv2d(1, 1, 1, bias=False)
    nn.init.constant_(conv.weight, 256.0)
    with HALF.autocast():
        assert conv(torch.full((1, 1, 1, 1), 256.0)).isinf()
        output = conv(torch.full((1, 1, 1, 1), 2.0))
    (output.float().sum() * 40000).backward()
    assert conv.weight.grad.isinf()


def test_only_float16_has_a_scaler():
    enabled = [Precision(CPU, dtype).scaler().is_enabled() for dtype in (torch.float32, torch.float16, torch.bfloat16)]
    assert enabled == [False, True, False]


def test_a_float32_region_ends_where_it_should():
    linear, x = nn.Linear(2, 2), torch.ones(1, 2)
    with HALF.autocast():
        with float32_region():
            assert linear(x).dtype == torch.float32
        assert linear(x).dtype == torch.float16
