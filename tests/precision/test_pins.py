import copy
import pickle

import pytest
import torch
from torch import nn
from torchvision.ops import DeformConv2d, roi_pool

from tests.precision.layers import Float32OnlyDouble
from tests.support.builders import CPU, tiny_network
from yolox_distill.errors import UserError
from yolox_distill.precision import Precision, float32_function, float32_region, half_function
from yolox_distill.precision.pins import pin_matching

HALF = Precision(CPU, torch.float16)


def test_a_pinned_function_gets_float32_through_containers_with_autocast_off():
    @float32_function
    def inspect(pair, *, named):
        return pair[0].dtype, pair[1].dtype, named["x"].dtype, torch.is_autocast_enabled("cpu")

    half = torch.ones(1).half()
    with HALF.autocast():
        assert inspect([half, torch.ones(1).long()], named={"x": half}) == (
            torch.float32,
            torch.int64,
            torch.float32,
            False,
        )


def test_a_pinned_autograd_function_runs_both_ways():
    x = torch.ones(3, dtype=torch.float16, requires_grad=True)
    with HALF.autocast():
        with pytest.raises(TypeError):
            Float32OnlyDouble.apply(x)
        output = float32_function(Float32OnlyDouble).apply(x)
    output.sum().backward()
    assert x.grad.tolist() == [2, 2, 2]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))])
def test_a_pinned_module_keeps_its_keys_and_its_copy_uses_its_own_weights(duplicate):
    original = nn.Sequential(float32_function(nn.Linear(1, 1, bias=False)))
    twin = duplicate(original)
    nn.init.constant_(original[0].weight, 1.0)
    nn.init.constant_(twin[0].weight, 1000.0)
    with HALF.autocast():
        assert twin(torch.tensor([1000.0]).half()).item() == 1e6
    assert list(twin.state_dict()) == ["0.weight"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_half_function_follows_the_run_even_inside_a_float32_region(dtype):
    with Precision(CPU, dtype).autocast(), float32_region():
        assert half_function(lambda x: x.dtype)(torch.ones(1)) == dtype
        assert half_function(nn.Linear(1, 1))(torch.ones(1)).dtype == dtype


def test_half_function_serves_operators_that_autocast_does_not_know():
    x, deform = torch.rand(1, 2, 4, 4), half_function(DeformConv2d(2, 2, 3, padding=1))
    with HALF.autocast():
        pooled = half_function(roi_pool)(x.half(), torch.tensor([[0.0, 0, 0, 3, 3]]), 1)
        output = deform(x, torch.zeros(1, 18, 4, 4))
    torch.testing.assert_close(pooled[0, :, 0, 0], x.amax((2, 3))[0].half())
    torch.testing.assert_close(
        output.float(), torch.conv2d(x, deform.weight, deform.bias, padding=1), atol=5e-3, rtol=0
    )
    output.sum().backward()
    assert deform.weight.dtype == deform.weight.grad.dtype == torch.float32


@pytest.mark.parametrize("pattern", ["head.cls_preds", "head.cls_preds.*", "head"])
def test_patterns_pin_modules_and_the_members_of_lists(pattern):
    network = tiny_network(0.0625)
    pin_matching(network, [pattern], "fp32_modules")
    with HALF.autocast():
        predictions = network(torch.rand(2, 3, 64, 64))
    assert (predictions.classes.dtype, predictions.features[0].dtype == torch.float16) == (
        torch.float32,
        pattern != "head",
    )


def test_a_pattern_that_matches_nothing_is_refused_with_a_suggestion():
    with pytest.raises(UserError, match=r"fp32_modules.*'head.cls_preds'"):
        pin_matching(tiny_network(0.0625), ["head.cls_pred"], "fp32_modules")
