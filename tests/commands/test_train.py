import json
import math
import sys

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import yolox_distill as yd
from tests.support import light
from tests.support.builders import DTYPES, differences, leaves, tiny_network
from tests.support.commands import command, exp_file
from tests.support.plans import built
from yolox_distill.checkpoint.contents import load_checkpoint
from yolox_distill.errors import UserError
from yolox_distill.evaluators.scores import Scores
from yolox_distill.training.folder import RunFolder
from yolox_distill.training.trainer import Trainer


def half_flags(dtype):
    return {"fp16": dtype == torch.float16, "bf16": dtype == torch.bfloat16}


def metrics(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


@pytest.mark.slow
def test_a_distilled_run_leaves_a_whole_folder(tiny_exp, tiny_teacher):
    tiny_exp.merge(["seed", "None"])
    random_state = torch.get_rng_state()
    result = yd.train(tiny_exp, teacher=tiny_teacher, fp16=True, cache="disk")
    assert (tiny_exp.seed, tiny_exp.num_classes) == (None, None)
    assert torch.equal(random_state, torch.get_rng_state())
    names = {"latest_ckpt.pth", "best_ckpt.pth", "train_log.txt", "metrics.jsonl", "tensorboard", "pictures"}
    assert {file.name for file in result.folder.iterdir()} == {*names, "report.html"}
    assert (
        f"float16 on the CPU (threads: {torch.get_num_threads()}), with seed {result.seed}"
        in RunFolder(result.folder).log.read_text()
    )

    first, *_, last_steps, last = metrics(result.folder)
    figures = {"lr", "loss_scale", "skipped_steps", "images_per_second", "data_wait_share", "gradient_share/kd_obj"}
    assert figures | {f"loss/{term}" for term in ("total", "iou", "obj", "cls", "l1", "kd_obj")} <= first.keys()
    assert first["loss/l1"] == 0 < last_steps["loss/l1"]
    assert first["loss_scale"] > 1
    assert (last["step"], last["val/AP"]) == (6, result.final_ap)
    events = EventAccumulator(str(result.folder / "tensorboard")).Reload()
    assert events.Scalars("loss/total")[0].value == pytest.approx(first["loss/total"])

    best = torch.load(result.best_checkpoint, weights_only=True)
    assert list(best["model"]) == list(tiny_network(0.0625, num_classes=4).state_dict())
    assert (best["format_version"], best["input_size"], best["run"]["settings"]["seed"]) == (1, [64, 64], result.seed)
    assert best["class_names"] == ["circle", "square", "star", "triangle"]
    assert best["architecture"] == {"depth": 0.33, "width": 0.0625, "depthwise": False, "num_classes": 4, "act": "silu"}


@pytest.mark.slow
def test_a_teacher_changes_neither_the_initial_weights_nor_the_batches(light_exp, light_teacher, monkeypatch):
    seen, step = [], Trainer.step

    def recorded(trainer, batch, plan):
        seen[-1].append(leaves([batch.tensors(), [] if seen[-1] else trainer.model.student.state_dict()]))
        return step(trainer, batch, plan)

    monkeypatch.setattr(Trainer, "step", recorded)
    for teacher in ({}, light_teacher):
        seen.append([])
        yd.train(light_exp, **teacher)
    assert len(seen[0]) == 6
    assert not differences(*map(leaves, seen))


def test_a_new_run_moves_the_old_one_aside_and_a_refused_one_moves_nothing(light_exp, tmp_path):
    light_exp.merge(["max_epoch", "1"])
    old = yd.train(light_exp)
    saved = old.best_checkpoint.read_bytes()
    (tmp_path / "bad.pth").write_text("no checkpoint")
    with pytest.raises(UserError, match=r"bad\.pth"):
        yd.train(light_exp, teacher=tmp_path / "bad.pth")
    assert old.best_checkpoint.read_bytes() == saved
    yd.train(light_exp, teacher=old.best_checkpoint, teacher_exp=light.__file__)
    assert (old.folder.with_name("run.old1") / "best_ckpt.pth").read_bytes() == saved


def test_a_folder_that_is_not_a_run_is_never_moved(tiny_exp, tmp_path):
    (tmp_path / "runs/run").mkdir(parents=True)
    (tmp_path / "runs/run/thesis.tex").touch()
    with pytest.raises(UserError, match="not a run folder"):
        yd.train(tiny_exp)


@pytest.mark.slow
@pytest.mark.parametrize("running", DTYPES)
@pytest.mark.parametrize("stored", DTYPES)
def test_any_stored_precision_runs_in_any_other(light_exp, light_teacher, tmp_path, stored, running):
    weights, file = torch.load(light_teacher["teacher"])["model"], tmp_path / "stored.pth"
    torch.save({name: one.to(stored) if one.is_floating_point() else one for name, one in weights.items()}, file)
    checked = built(light_exp, **light_teacher | {"teacher": file}, checkpoint=file, **half_flags(running)).preflight()
    assert all(map(math.isfinite, checked.half_terms.values()))
    assert checked.half_terms["total"] == pytest.approx(checked.float32_terms["total"], rel=0.2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "remedy"), [(torch.float32, "lower basic_lr_per_img"), (torch.float16, "fp32_modules")]
)
def test_steps_that_keep_failing_stop_the_run_with_a_diagnosis(light_exp, monkeypatch, tmp_path, dtype, remedy):
    step, steps = Trainer.step, []

    def failing_after_an_epoch(trainer, batch, plan):
        if len(steps) == 3:
            trainer.model.student.head.obj_preds[1].register_forward_hook(lambda _, __, output: output + torch.inf)
        steps.append(plan)
        return step(trainer, batch, plan)

    monkeypatch.setattr(Trainer, "step", failing_after_an_epoch)
    light_exp.merge(["max_epoch", "20", "max_bad_steps", "6", "eval_interval", "20"])
    with pytest.raises(UserError, match=rf"step 10.*not finite: obj\. .*network\.head\.obj_preds\.1\..*{remedy}"):
        yd.train(light_exp, **half_flags(dtype))
    folder = RunFolder(tmp_path / "runs/run")
    assert load_checkpoint(folder.latest).contents["training"]["trainer"]["ema_updates"] == 3
    assert "Training is done" not in folder.log.read_text()


def test_a_weight_that_is_not_finite_is_never_saved(light_exp, monkeypatch, tmp_path):
    step = Trainer.step

    def corrupting(trainer, batch, plan):
        trainer.model.student.head.obj_preds[0].bias.data.fill_(torch.inf)
        return step(trainer, batch, plan)

    monkeypatch.setattr(Trainer, "step", corrupting)
    with pytest.raises(UserError, match=r"obj_preds\.0\.bias holds NaN"):
        yd.train(light_exp)
    assert load_checkpoint(tmp_path / "runs/run/latest_ckpt.pth").contents["training"]["progress"]["step"] == 0


@pytest.mark.slow
def test_patience_stops_early_and_history_is_bounded(light_exp, monkeypatch):
    aps = iter([0.1, 0.3, 0.2, 0.3, 0.9])
    monkeypatch.setattr(
        "yolox_distill.evaluators.evaluator.Evaluator.evaluate",
        lambda *_, **__: Scores({"AP": next(aps), "AP50": 0}, {"circle": {"AP": 0}}),
    )
    light_exp.merge(["max_epoch", "9", "patience", "2", "save_history_ckpt", "True", "max_history_ckpts", "2"])
    result = yd.train(light_exp)
    assert (result.best_ap, result.best_epoch, metrics(result.folder)[-1]["epoch"]) == (0.3, 2, 4)
    assert sorted(file.name for file in result.folder.glob("epoch_*")) == ["epoch_3_ckpt.pth", "epoch_4_ckpt.pth"]
    assert yd.train(light_exp, resume=True).best_ap == 0.3


@pytest.fixture
def doctor(tiny_overrides, capsys):
    """Runs the command, and returns its exit status and what it printed."""

    def run(*words, exp=("-n", "yolox-s")):
        return command("doctor", *exp, *tiny_overrides, *words), capsys.readouterr().err

    return run


def test_doctor_reports_the_check_and_writes_nothing(doctor, tiny_teacher, tmp_path):
    status, printed = doctor("--teacher", tiny_teacher, "-c", tiny_teacher, "width", 0.125, "--bf16")
    assert status == 0 and "kd_obj" in printed and "Ready to train" in printed
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize("overrides", [["distill", "cwd=0"], ["distill_stop", "0"], ["distill", "[]"]])
def test_distillation_that_would_never_run_is_refused(doctor, tiny_teacher, overrides):
    status, printed = doctor("--teacher", tiny_teacher, *overrides)
    assert status == 1 and "would never run" in printed


def test_doctor_refuses_what_train_refuses(doctor, tmp_path, monkeypatch):
    def refusal(*words, **exp):
        status, printed = doctor(*words, **exp)
        assert status == 1
        return printed

    broken = exp_file(tmp_path / "exp.py", "def get_optimizer(self, batch_size): pass")
    assert "Return the optimizer" in refusal(exp=("-f", broken))
    assert "does not divide" in refusal("--accumulate", 3)
    monkeypatch.setitem(sys.modules, "mlflow", None)
    assert "mlflow" in refusal("--logger", "mlflow")
    (tmp_path / "runs/run/thesis").mkdir(parents=True)
    assert "not a run folder" in refusal()
    assert "without a teacher" in refusal("distill", "cwd")
