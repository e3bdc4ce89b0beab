import pytest
import torch
from torch import nn

from tests.precision import layers
from tests.support.builders import CPU, random_batch, tiny_network, tiny_parts, trainer_for
from tests.support.plans import explain
from yolox_distill.errors import UserError
from yolox_distill.precision import Precision, float32_function
from yolox_distill.precision.islands import make_islands
from yolox_distill.precision.pins import is_float32_island
from yolox_distill.structures import network_input
from yolox_distill.training.preflight import preflight
from yolox_distill.training.schedule import StepPlan

HALF = Precision(CPU, torch.float16)
TROUBLE = [
    (layers.Deformable, ".deform"),
    (layers.PooledRegion, ".pool"),
    (layers.ShapeReadingContext, ""),
    (layers.CustomForward, ""),
    (layers.CustomBackward, ""),
]


@pytest.mark.slow
@pytest.mark.parametrize(("layer", "inner"), TROUBLE)
def test_a_student_layer_without_a_half_kernel_is_named_once_and_made_an_island(layer, inner, logged):
    def parts():
        return tiny_parts(student=layers.insert(tiny_network(0.0625), layer))

    with pytest.raises((RuntimeError, TypeError)):
        trainer_for(*parts(), torch.float16).step(random_batch(), StepPlan(0.01))

    model, teacher = parts()
    keys, path = list(model.state_dict()), f"backbone.backbone.dark3.2{inner}"
    checked = preflight(model, teacher, random_batch(), HALF)
    assert list(checked.islands) == [f"student.{path}"]
    (warning,) = [line for line in logged if line.startswith("WARNING")]
    assert f"student.{path} raises in float16" in warning
    assert f"fp32_modules = ('{path}',)" in warning

    trainer = trainer_for(model, teacher, torch.float16, loss_scale=checked.loss_scale)
    assert trainer.step(random_batch(), StepPlan(0.01)).good
    assert list(model.state_dict()) == keys
    assert is_float32_island(trainer.ema.network.get_submodule(path))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_teachers_island_keeps_float32_weights_and_the_rest_are_cast_once(dtype):
    model, teacher = tiny_parts(teacher=layers.insert(tiny_network(), layers.Deformable))
    preflight(model, teacher, random_batch(), Precision(CPU, dtype))
    layer = teacher.network.backbone.backbone.dark3[2]
    assert (layer.deform.weight.dtype, layer.offsets.weight.dtype) == (torch.float32, dtype)
    assert trainer_for(model, teacher, dtype).step(random_batch(), StepPlan(0.01)).good


def test_a_teacher_past_float16s_range_gives_its_float32_answer():
    images = network_input(random_batch().images)
    model, teacher = tiny_parts(teacher=layers.magnify(tiny_network()))
    expected = teacher(images).predictions
    with HALF.autocast():
        assert not teacher(images).predictions.objectness.isfinite().all()

    checked = preflight(model, teacher, random_batch(), HALF)
    assert all(path.startswith("teacher.backbone.backbone.") for path in checked.islands)
    assert "teacher.backbone.backbone.stem.conv.conv" in checked.report()
    assert teacher.network.backbone.backbone.dark3[0].conv.weight.dtype == torch.float16
    with HALF.autocast():
        torch.testing.assert_close(teacher(images).predictions.objectness, expected.objectness, atol=0.02, rtol=0)


def test_a_teachers_method_pinned_by_its_author_keeps_float32_weights():
    class Pinned(layers.Deformable):
        forward = float32_function(layers.Deformable.forward)

    model, teacher = tiny_parts(teacher=layers.insert(tiny_network(), Pinned))
    assert not preflight(model, teacher, random_batch(), HALF).islands
    assert trainer_for(model, teacher, torch.float16).step(random_batch(), StepPlan(0.01)).good


def searched(network, x):
    def run(precision):
        with precision.autocast():
            network(x)

    return make_islands(network, run, HALF).islands


def test_an_overflow_in_a_modules_own_arithmetic_is_blamed_on_that_module():
    class Squared(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = nn.Identity()

        def forward(self, x):
            return (self.inner(x) * x).sqrt()

    linear = nn.Linear(1, 1, bias=False)
    nn.init.ones_(linear.weight)
    assert searched(nn.Sequential(linear, Squared()), torch.tensor([300.0])) == {
        "1": "is the first to overflow float16"
    }


def test_a_card_that_gives_nan_in_half_is_refused_with_the_remedy():
    class Faulty(nn.Linear):
        def forward(self, x):
            output = super().forward(x)
            return output * torch.nan if output.dtype == torch.float16 else output

    with pytest.raises(UserError, match=r"0 is the first to overflow float16.*leave --fp16 off"):
        searched(nn.Sequential(*(Faulty(1, 1) for _ in range(50))), torch.ones(1))


@pytest.mark.parametrize(
    ("message", "memory"),
    [
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", "GPU"),
        ("cuDNN error: CUDNN_STATUS_ALLOC_FAILED", "GPU"),
        ("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED", "GPU"),
        ("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_HOST_ALLOCATION_FAILED", "host"),
        ("DefaultCPUAllocator: can't allocate memory: you tried to allocate 64 bytes", "host"),
    ],
)
def test_a_failed_allocation_is_reported_as_memory_and_makes_no_island(message, memory):
    class Starved(nn.Module):
        def forward(self, x):
            if torch.is_autocast_enabled("cpu"):
                raise RuntimeError(message)
            return x

    network = nn.Sequential(Starved())

    def run(precision):
        with precision.autocast():
            network(torch.ones(1))

    with pytest.raises(RuntimeError) as raised:
        make_islands(network, run, HALF)
    assert explain(raised.value).startswith(f"Memory ran out on the {memory}.")
    assert not is_float32_island(network[0])
