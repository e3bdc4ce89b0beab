"""The same promises on a real GPU."""

from contextlib import ExitStack, contextmanager

import pytest
import torch
import torch.distributed as dist
from torchvision.ops import box_iou

import yolox_distill as yd
from tests.support.builders import (
    CPU,
    DTYPES,
    differences,
    leaves,
    predictions_from_raw,
    random_batch,
    reference_case,
    run_outcome,
    tiny_network,
    tiny_parts,
    trainer_for,
)
from tests.support.plans import explain, joined
from tests.support.processes import Run, end_all
from tests.support.runs import stop_after
from yolox_distill.distill.methods import METHODS
from yolox_distill.inference.detector import Detector
from yolox_distill.losses import simota
from yolox_distill.precision import Precision
from yolox_distill.structures import Targets
from yolox_distill.training.monitor import StepMeter
from yolox_distill.training.preflight import preflight
from yolox_distill.training.schedule import StepPlan

pytestmark = pytest.mark.gpu


@pytest.fixture(params=DTYPES, ids=str)
def dtype(request, gpu):
    if gpu.type == "cpu" and request.param != torch.float16:
        pytest.skip("one type is enough for a rehearsal")
    if request.param == torch.bfloat16 and not torch.cuda.is_bf16_supported(including_emulation=False):
        pytest.skip("this GPU has no bfloat16")
    return request.param


@contextmanager
def never_waiting(device):
    with ExitStack() as stack:
        if device.type == "cuda":
            torch.cuda.set_sync_debug_mode("error")
            stack.callback(torch.cuda.set_sync_debug_mode, "default")
        yield


def half_flags(dtype):
    return {"fp16": dtype == torch.float16, "bf16": dtype == torch.bfloat16}


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_a_step_with_every_method_never_waits_for_the_gpu(gpu, dtype, optimizer):
    model, teacher = tiny_parts(list(METHODS), device=gpu, distill_share=0.5)
    batch = random_batch().to(gpu)
    checked = preflight(model, teacher, batch, Precision(gpu, dtype))
    assert checked.half_terms["total"] == pytest.approx(checked.float32_terms["total"], rel=0.25)
    trainer = trainer_for(model, teacher, dtype, optimizer, loss_scale=checked.loss_scale / 4)
    meter = StepMeter(gpu, trainer.world)
    trainer.step(batch, StepPlan(0.001))
    with never_waiting(gpu):
        meter.add(trainer.step(batch, StepPlan(0.001, use_l1=True, measure_shares=True)))
    assert meter.read(trainer.loss_scale).skipped == 0


def test_a_bad_first_step_changes_nothing(gpu, dtype):
    trainer = trainer_for(*tiny_parts(device=gpu), dtype)

    def state():
        return leaves(
            [trainer.model.state_dict(), trainer.ema.network.state_dict(), trainer.optimizer.state_dict()["state"]]
        )

    before = state()
    hook = trainer.model.student.backbone.backbone.dark3.register_forward_hook(lambda _, __, output: output * torch.nan)
    assert not trainer.step(random_batch().to(gpu), StepPlan(0.01)).good
    assert not differences(before, state())
    hook.remove()
    assert trainer.step(random_batch().to(gpu), StepPlan(0.01)).good


@pytest.mark.parametrize("name", ["loss_real", "loss_crowded", "loss_large_boxes"])
def test_the_assignment_is_yoloxs(gpu, assets, name):
    case, raw, targets = reference_case(assets, name)
    on_gpu = Targets(targets.boxes.to(gpu), targets.classes.to(gpu), targets.valid.to(gpu))
    assert (
        simota(predictions_from_raw(raw.to(gpu), case["size"]), on_gpu).matched_box.tolist()
        == case["matched_box"].tolist()
    )


def test_a_whole_run_with_workers_pinned_memory_and_multi_scale(gpu, tiny_exp, tiny_teacher, dtype):
    tiny_exp.merge(["data_num_workers", "2", "random_size", "2,4"])
    result = yd.train(tiny_exp, teacher=tiny_teacher, device=str(gpu), **half_flags(dtype))
    assert torch.load(result.folder / "latest_ckpt.pth")["training"]["trainer"]["ema_updates"] >= 4


@pytest.mark.parametrize("depthwise", [False, True])
def test_the_losses_are_the_cpus(gpu, dtype, depthwise):
    def terms(device, dtype):
        networks = {"student": tiny_network(0.25, depthwise=depthwise), "teacher": tiny_network(depthwise=depthwise)}
        model, teacher = tiny_parts(**networks, device=device)
        batch = random_batch(images=4, size=128).to(device)
        scale = preflight(model, teacher, batch, Precision(device, dtype)).loss_scale
        result = trainer_for(model, teacher, dtype, loss_scale=scale).step(batch, StepPlan(0.001))
        assert result.good
        return float(result.terms["total"]), float(result.terms["cwd"])

    (total, cwd), (cpu_total, cpu_cwd) = terms(gpu, dtype), terms(CPU, torch.float32)
    assert total == pytest.approx(cpu_total, rel=0.25)  # Rounding changes which anchors a random network is assigned.
    assert cwd == pytest.approx(cpu_cwd, rel=0.1)


def test_a_run_resumes_on_the_gpu_and_then_on_the_cpu(gpu, tiny_exp, tiny_teacher):
    tiny_exp.merge(["optimizer_name", "adamw"])
    options = {"teacher": tiny_teacher, "device": str(gpu), "fp16": True}
    stop_after(2, tiny_exp, **options)
    stop_after(2, tiny_exp, **options, resume=True)
    outcome = run_outcome(yd.train(tiny_exp, teacher=tiny_teacher, device="cpu", resume=True).folder)
    state = {path.removeprefix("/latest_ckpt.pth/training/"): value for path, value in outcome.items()}
    assert state["trainer/optimizer/state/0/step"] == state["trainer/ema_updates"] == 6 - state["meter/skipped"] >= 5


def test_a_detector_finds_what_it_does_on_the_cpu(gpu, dtype, assets):
    weights, photo = assets / "weights/bccd_nano_best_ckpt.pth", min(assets.glob("data/bccd/JPEGImages/*"))
    sure = Detector.load(weights, device="cpu", size=256, confidence=0.6)(photo)
    found = Detector.load(weights, device=gpu, size=256, confidence=0.3, **half_flags(dtype))(photo)
    overlaps, nearest = box_iou(torch.from_numpy(sure.boxes), torch.from_numpy(found.boxes)).max(1)
    assert len(sure) > 3 and overlaps.min() > 0.7
    assert found.labels[nearest].tolist() == sure.labels.tolist()
    assert found.scores[nearest] == pytest.approx(sure.scores, abs=0.1)


def test_a_detector_without_test_assets_scores_as_on_the_cpu(gpu, dtype, tiny_teacher, tiny_data):
    photos = sorted(tiny_data.glob("val2017/*"))
    expected = Detector.load(tiny_teacher, device="cpu", size=64, confidence=0)(photos)
    found = Detector.load(tiny_teacher, device=gpu, size=64, confidence=0, **half_flags(dtype))(photos)
    assert [one.scores[0] for one in found] == pytest.approx([one.scores[0] for one in expected], rel=0.1)


def test_one_rank_joins_and_exchanges_through_nccl(gpu, tmp_path, monkeypatch):
    for name, value in {"RANK": "0", "WORLD_SIZE": "1", "GLOO_SOCKET_IFNAME": "lo"}.items():
        monkeypatch.setenv(name, value)
    with joined((tmp_path / "store").as_uri(), None, gpu.type, explain) as world:
        on_device, on_host = torch.arange(3.0, device=gpu), torch.arange(3)
        dist.all_reduce(on_device)
        dist.all_reduce(on_host, group=world.hosts)
        assert on_device.tolist() == on_host.tolist() == [0, 1, 2]
        assert dist.get_backend() == ("nccl" if gpu.type == "cuda" else "gloo")


def test_two_gpus_keep_the_same_weights(gpu, tmp_path, tiny_overrides, tiny_teacher):
    if gpu.type == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    flags = ["-d", "2", "--device", gpu.type, "--fp16", "--cache", "--teacher", tiny_teacher]
    try:
        Run(tmp_path, [*flags, *tiny_overrides, "record_to", tmp_path], fresh=True).succeed()
    finally:
        end_all()
    first, last = ([torch.load(tmp_path / f"rank{rank}_step{n}.pt", "cpu")[0] for rank in range(2)] for n in (1, 6))
    assert torch.equal(*last)
    assert not torch.equal(first[0], last[0])
