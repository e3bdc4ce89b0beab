"""torch.compile, through AOTAutograd, which traces the backward pass too. Only the code generation is left out."""

import pytest
import torch
from torch import nn

from tests.support.builders import CPU, random_batch, tiny_parts, trainer_for
from yolox_distill.precision import float32_function
from yolox_distill.training.compiling import compiled
from yolox_distill.training.schedule import StepPlan

pytestmark = pytest.mark.slow


def flags():
    return torch._functorch.config.backward_pass_autocast, torch._dynamo.config.recompile_limit


def test_a_compiled_step_gives_the_eager_losses_and_gradients_at_every_size():
    eager, traced = (trainer_for(*tiny_parts(("hint",))) for _ in range(2))
    # Whole networks would take a minute to trace.
    parts = [traced.model.student.backbone.backbone.dark5, traced.teacher.network.backbone.backbone.dark2]
    graphs = torch._dynamo.utils.counters["aot_autograd"]["ok"]
    with compiled(parts, multi_scale=True, backend="aot_eager"):
        for size, measure in ((96, False), (128, False), (64, True)):
            first, second = (
                one.step(random_batch(size=size), StepPlan(0.0, measure_shares=measure)) for one in (eager, traced)
            )
            torch.testing.assert_close(second.terms, first.terms)
            torch.testing.assert_close(second.gradient_norm, first.gradient_norm, rtol=1e-3, atol=0)
            torch.testing.assert_close(second.gradient_shares, first.gradient_shares)
    assert torch._dynamo.utils.counters["aot_autograd"]["ok"] > graphs
    assert list(traced.model.state_dict()) == list(eager.model.state_dict())


def test_an_islands_gradient_stays_float32_and_the_flags_are_put_back():
    layer, before = nn.Linear(1, 1, bias=False), flags()
    network = nn.Sequential(nn.Sequential(float32_function(layer)))
    with compiled([network], multi_scale=False, backend="aot_eager"):
        with torch.autocast(CPU.type, torch.float16):
            output = network(torch.full((1, 1), 1e6))  # past float16's range
        output.sum().backward()
    assert layer.weight.grad.item() == 1e6
    assert flags() == before


@pytest.mark.gpu
def test_kernels_compiled_for_the_gpu_give_the_eager_losses_in_float16(gpu):
    eager, traced = (trainer_for(*tiny_parts(("hint",), device=gpu), torch.float16) for _ in range(2))
    parts = [traced.model.student.backbone.backbone.dark3, traced.teacher.network.backbone.backbone.dark2]
    with compiled(parts, multi_scale=True, backend="inductor" if gpu.type == "cuda" else "eager"):
        for size in (96, 128):
            first, second = (one.step(random_batch(size=size).to(gpu), StepPlan(0.0)) for one in (eager, traced))
            assert first.good and second.good
            torch.testing.assert_close(second.terms["total"], first.terms["total"], rtol=0.1, atol=0)
