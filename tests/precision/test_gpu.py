"""The same promises on a real GPU."""

import pytest
import torch

from tests.support.builders import (
    DTYPES,
    differences,
    leaves,
    predictions_from_raw,
    random_batch,
    reference_case,
    tiny_parts,
    trainer_for,
)
from yolox_distill.assembly.options import TrainOptions
from yolox_distill.distill.methods import METHODS
from yolox_distill.losses import simota
from yolox_distill.precision import Precision
from yolox_distill.structures import Targets
from yolox_distill.training.monitor import StepMeter
from yolox_distill.training.preflight import preflight
from yolox_distill.training.schedule import StepPlan
from yolox_distill.workflows.train import train

pytestmark = pytest.mark.gpu
CUDA = torch.device("cuda", 0)


@pytest.fixture(params=DTYPES, ids=str)
def dtype(request):
    if request.param == torch.bfloat16 and not torch.cuda.is_bf16_supported(including_emulation=False):
        pytest.skip("this GPU has no bfloat16")
    return request.param


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_a_step_with_every_method_never_waits_for_the_gpu(dtype, optimizer):
    model, teacher = tiny_parts(list(METHODS), device=CUDA, distill_share=0.5)
    batch = random_batch().to(CUDA)
    checked = preflight(model, teacher, batch, Precision(CUDA, dtype))
    assert checked.half_terms["total"] == pytest.approx(checked.float32_terms["total"], rel=0.25)
    trainer = trainer_for(model, teacher, dtype, optimizer, loss_scale=checked.loss_scale / 4)
    meter = StepMeter(CUDA, trainer.world)
    trainer.step(batch, StepPlan(0.001))
    torch.cuda.set_sync_debug_mode("error")
    try:
        meter.add(trainer.step(batch, StepPlan(0.001, use_l1=True, measure_shares=True)))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert meter.read(trainer.loss_scale).skipped == 0


def test_a_bad_first_step_changes_nothing(dtype):
    trainer = trainer_for(*tiny_parts(device=CUDA), dtype)

    def state():
        return leaves(
            [trainer.model.state_dict(), trainer.ema.network.state_dict(), trainer.optimizer.state_dict()["state"]]
        )

    before = state()
    hook = trainer.model.student.backbone.backbone.dark3.register_forward_hook(lambda _, __, output: output * torch.nan)
    assert not trainer.step(random_batch().to(CUDA), StepPlan(0.01)).good
    assert not differences(before, state())
    hook.remove()
    assert trainer.step(random_batch().to(CUDA), StepPlan(0.01)).good


@pytest.mark.parametrize("name", ["loss_real", "loss_crowded", "loss_large_boxes"])
def test_the_assignment_is_yoloxs(assets, name):
    case, raw, targets = reference_case(assets, name)
    on_gpu = Targets(targets.boxes.to(CUDA), targets.classes.to(CUDA), targets.valid.to(CUDA))
    assert (
        simota(predictions_from_raw(raw.to(CUDA), case["size"]), on_gpu).matched_box.tolist()
        == case["matched_box"].tolist()
    )


def test_a_whole_run_with_workers_pinned_memory_and_multi_scale(tiny_exp, tiny_teacher, dtype):
    tiny_exp.merge(["data_num_workers", "2", "random_size", "2,4", "teacher_check_images", "5"])
    half = {"fp16": dtype == torch.float16, "bf16": dtype == torch.bfloat16}
    result = train(tiny_exp, TrainOptions(teacher=tiny_teacher, device="cuda", **half))
    assert torch.load(result.folder / "latest_ckpt.pth")["training"]["trainer"]["ema_updates"] >= 4
