"""The CUDA path without a GPU. Fake and meta tensors refuse host reads and stray CPU tensors."""

from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch
from torch._subclasses.fake_tensor import DataDependentOutputException, FakeTensorMode
from torch.nn.functional import binary_cross_entropy
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.builders import CPU, light_parts, random_batch, tiny_parts
from yolox_distill.checkpoint.contents import on_cpu
from yolox_distill.distill import DistillLoss
from yolox_distill.distill.methods import METHODS
from yolox_distill.models.backbone import top_down
from yolox_distill.precision import Precision, half_function
from yolox_distill.structures import Batch, Targets
from yolox_distill.training.model import all_terms
from yolox_distill.training.schedule import StepPlan
from yolox_distill.training.trainer import compute_losses

PLAN = StepPlan(0.01, use_l1=True)
META = torch.device("meta")


def move(parts, device):
    """`module.to` cannot make fake tensors, so each tensor is made anew."""
    model, teacher = parts

    def remade(tensor):
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)

    for module in (*model.modules(), *teacher.network.modules()):
        for tensors in (module._parameters, module._buffers):
            tensors.update({name: remade(tensor) for name, tensor in tensors.items() if tensor is not None})
    images, *targets = map(remade, BATCH.tensors())
    return Batch(images, Targets(*targets))


BATCH = random_batch()


@contextmanager
def fake_cuda():
    if not hasattr(torch._C, "_ensureCUDADeviceGuardSet"):
        pytest.skip("this torch's fake CUDA tensors need a driver")
    with patch("torch.cuda.amp.common.amp_definitely_not_available", return_value=False), FakeTensorMode():
        yield Precision(torch.device("cuda", 0), torch.float16)


def fake_forward(parts):
    with fake_cuda() as precision:
        batch = move(parts, precision.device)
        return compute_losses(*parts, batch, PLAN, precision)


@pytest.mark.slow
def test_the_forward_step_of_every_method_runs_under_cudas_autocast():
    losses = fake_forward(tiny_parts(list(METHODS), teacher_assigns=True, distill_share=0.5))
    assert set(losses.terms) == {"detection", *METHODS}
    assert losses.neck[0].dtype == torch.float16
    for terms in losses.terms.values():
        assert {(term.device.type, term.dtype, term.dim()) for term in terms.values()} == {("cuda", torch.float32, 0)}


@pytest.mark.parametrize(
    ("fault", "error"),
    [
        (lambda x: x.sum().item(), DataDependentOutputException),
        (lambda x: (x + torch.ones(x.shape)).sum(), RuntimeError),
        (half_function(lambda x: binary_cross_entropy(x.sigmoid(), x.sigmoid())), RuntimeError),
    ],
    ids=["host read", "stray CPU tensor", "banned operator"],
)
def test_the_fake_device_does_catch_faults(fault, error):
    class Faulty(DistillLoss):
        def forward(self, context):
            return {"fault": fault(context.student.objectness)}

    with pytest.raises(error):
        fake_forward(light_parts({"faulty": Faulty}))


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_forward_and_backward_run_on_meta(method):
    model, teacher = parts = (tiny_parts if method in ("backbone", "crosskd") else light_parts)([method])
    batch = move(parts, META)
    for parameter in model.parameters():
        parameter.requires_grad_()
    all_terms(compute_losses(model, teacher, batch, PLAN, Precision(META)).terms)["total"].backward()
    assert all(parameter.grad.is_meta for parameter in model.parameters())


def test_the_necks_joins_stay_in_half_under_cudas_autocast():
    with fake_cuda() as precision, precision.autocast():
        above, beside = (torch.empty(1, 4, side, side, dtype=torch.float16, device="cuda") for side in (2, 4))
        assert top_down(torch.nn.Upsample(scale_factor=2), above, beside).dtype == torch.float16


def test_no_method_takes_cudas_slow_softmax():
    """Over any dimension but the last, it leaves a long one to a single thread."""
    lengths = []

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func.overloadpacket in (torch.ops.aten._softmax, torch.ops.aten._log_softmax):
                shape, dimension = args[0].shape, args[1] % args[0].dim()
                lengths.append(shape[dimension] if shape[dimension + 1 :].numel() > 1 else 0)
            return func(*args, **(kwargs or {}))

    parts = tiny_parts(list(METHODS))
    with Watching():
        compute_losses(*parts, BATCH, PLAN, Precision(CPU))
    assert set(lengths) == {0}


def test_a_checkpoints_tensors_leave_the_gpu_with_one_wait():
    with fake_cuda() as precision, patch("torch.cuda.synchronize") as wait:
        weights = torch.empty(3, device=precision.device)
        moved = on_cpu({"model": {"a": weights}, "optimizer": {"param_groups": [{"lr": weights}]}, "epoch": 2})
    assert moved["model"]["a"].is_cpu and moved["optimizer"]["param_groups"][0]["lr"].is_cpu
    assert (moved["epoch"], wait.call_count) == (2, 1)
