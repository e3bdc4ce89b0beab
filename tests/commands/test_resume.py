import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import yolox_distill as yd
from tests.support import light
from tests.support.builders import differences, run_outcome, tiny_network
from tests.support.commands import command
from tests.support.runs import stop_after
from yolox_distill.checkpoint.contents import load_checkpoint
from yolox_distill.checkpoint.files import file_hash
from yolox_distill.errors import UserError
from yolox_distill.training.optimizer import parameter_groups
from yolox_distill.training.trainer import Trainer


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fp16", "overrides"),
    [
        (
            False,
            "optimizer_name adamw distill objectness,mgd distill_share 0.5 distill_share_interval 2 distill_stop 0.8",
        ),
        (True, "random_size 2,3"),
        (False, "ema False"),
    ],
)
def test_a_run_stopped_mid_epoch_ends_as_the_unbroken_one(
    tiny_exp, tiny_teacher, light_exp, light_teacher, fp16, overrides
):
    # The default recipe needs the stages of a whole YOLOX.
    exp, options = (tiny_exp, {"teacher": tiny_teacher, "fp16": True}) if fp16 else (light_exp, light_teacher)
    exp.merge(overrides.split())
    unbroken = run_outcome(yd.train(exp, **options).folder)
    stop_after(1, exp, **options)
    exp.merge(["seed", "None"])
    stop_after(3, exp, **options, resume=True)
    assert not differences(unbroken, run_outcome(yd.train(exp, **options, resume=True).folder))


@pytest.mark.slow
def test_a_run_resumes_in_each_other_precision(light_exp, light_teacher, logged):
    stop_after(1, light_exp, **light_teacher)
    for half in ("fp16", "bf16", "fp16"):
        stop_after(1, light_exp, **light_teacher, resume=True, **{half: True})
    outcome = run_outcome(yd.train(light_exp, **light_teacher, resume=True).folder)
    taken, skipped = (outcome[f"/latest_ckpt.pth/training/{key}"] for key in ("trainer/ema_updates", "meter/skipped"))
    assert taken == 6 - skipped >= 5
    assert any("precision was float16, is float32" in line for line in logged)


@pytest.mark.slow
def test_differences_are_named_and_more_epochs_extend_a_finished_run(light_exp, light_teacher, tmp_path):
    yd.train(light_exp, **light_teacher)
    torch.save(tiny_network(0.0625, num_classes=4).state_dict(), tmp_path / "other.pth")
    light_exp.merge(["max_epoch", "4", "flip_prob", "0", "scheduler", "yoloxwarmcos"])
    with pytest.raises(UserError, match=r"teacher was .*teacher\.pth.*other\.pth.*flip_prob was 0.5, is 0.0"):
        yd.train(light_exp, teacher=tmp_path / "other.pth", resume=True)

    light_exp.merge(["flip_prob", "0.5"])
    moved = shutil.copy(light_teacher["teacher"], tmp_path / "moved.pth")
    extended = run_outcome(yd.train(light_exp, **light_teacher | {"teacher": moved}, resume=True).folder)
    fresh = run_outcome(yd.train(light_exp, **light_teacher).folder)
    rates = [
        [value for path, value in run.items() if path.startswith("/metrics") and path.endswith("/lr")]
        for run in (extended, fresh)
    ]
    assert rates[0][3:] == rates[1][3:]
    assert len(rates[0]) == 6

    light_exp.merge(["max_epoch", "5"])
    assert yd.train(light_exp, resume=True, allow_changes=True).best_checkpoint.exists()


def test_the_command_that_fine_tuned_also_resumes(light_exp, light_teacher, logged):
    start = light_teacher["teacher"]
    with pytest.raises(UserError, match=r"no .*latest_ckpt\.pth to resume"):
        yd.train(light_exp, resume=True)
    with pytest.raises(UserError, match="no training state"):
        yd.train(light_exp, checkpoint=start, resume=True)
    stop_after(2, light_exp, checkpoint=start)
    yd.train(light_exp, checkpoint=start, resume=True)
    assert any("latest_ckpt.pth after step 2 of 6" in line for line in logged)


@pytest.mark.slow
@pytest.mark.parametrize(("overrides", "rate"), [([], 0.001), (["basic_lr_per_img", "0.002"], 0.002)])
def test_fine_tuning_has_its_own_rate_and_keeps_it_on_resuming(tiny_overrides, light_teacher, overrides, rate):
    exp, at = light.Exp(), tiny_overrides.index("basic_lr_per_img")
    exp.merge([*tiny_overrides[:at], *tiny_overrides[at + 2 :], "fine_tune_lr_per_img", "0.001", *overrides])
    stop_after(5, exp, checkpoint=light_teacher["teacher"])
    saved = torch.load(yd.train(exp, resume=True).folder / "latest_ckpt.pth")
    assert saved["training"]["trainer"]["optimizer"]["param_groups"][0]["lr"] == pytest.approx(0.05 * 4 * rate)


def test_resuming_another_file_does_not_overwrite_the_run_in_the_folder(light_exp, tmp_path):
    folder = yd.train(light_exp).folder
    before = (folder / "latest_ckpt.pth").read_bytes()
    copy = Path(shutil.copy(folder / "latest_ckpt.pth", tmp_path / "copy.pth"))
    assert yd.train(light_exp, checkpoint=copy, resume=True).best_checkpoint.exists()
    assert (folder.with_name("run.old1") / "latest_ckpt.pth").read_bytes() == before


def test_a_checkpoint_is_also_saved_by_the_clock(light_exp, monkeypatch, tmp_path):
    step, saved_steps = Trainer.step, []

    def watching(trainer, batch, plan):
        saved_steps.append(
            load_checkpoint(tmp_path / "runs/run/latest_ckpt.pth").contents["training"]["progress"]["step"]
        )
        return step(trainer, batch, plan)

    monkeypatch.setattr(Trainer, "step", watching)
    light_exp.merge(["save_minutes", "1e-6", "max_epoch", "1"])
    yd.train(light_exp)
    assert saved_steps == [0, 1, 2]


def test_a_yolox_checkpoint_resumes_with_its_momentum_and_says_what_it_lacks(tiny_exp, tmp_path, monkeypatch, logged):
    network = tiny_network(0.0625, num_classes=4)
    optimizer = torch.optim.SGD(parameter_groups(network, 5e-4), 0.01, 0.9)
    for parameter in network.parameters():
        optimizer.state[parameter]["momentum_buffer"] = parameter.detach() * 0.5
    contents = {
        "start_epoch": 1,
        "model": network.state_dict(),
        "optimizer": optimizer.state_dict(),
        "best_ap": np.float64(0.2),
    }
    torch.save(contents, tmp_path / "latest_ckpt.pth")
    step, matches = Trainer.step, []

    def watching(trainer, batch, plan):
        matches.append(all(torch.equal(s["momentum_buffer"], p * 0.5) for p, s in trainer.optimizer.state.items()))
        return step(trainer, batch, plan)

    monkeypatch.setattr(Trainer, "step", watching)
    yd.train(tiny_exp, checkpoint=tmp_path / "latest_ckpt.pth", resume=True)
    assert matches == [True, False, False]
    assert any("saved by YOLOX" in line and "loss scale" in line for line in logged)


@pytest.mark.slow
@pytest.mark.parametrize("change", ["distill mgd", "optimizer_name adamw", "teacher"])
def test_allowed_changes_start_the_state_that_no_longer_fits_afresh(light_exp, light_teacher, tmp_path, logged, change):
    light_exp.merge(["max_epoch", "1"])
    stop_after(2, light_exp, **light_teacher)
    if change == "teacher":
        torch.save(tiny_network(0.125, num_classes=4).state_dict(), tmp_path / "wider.pth")
        light_teacher = {"teacher": tmp_path / "wider.pth"}
    else:
        light_exp.merge(change.split())
    outcome = run_outcome(yd.train(light_exp, **light_teacher, resume=True, allow_changes=True).folder)
    assert outcome["/latest_ckpt.pth/training/trainer/ema_updates"] == 3
    assert any("starts afresh" in line for line in logged)


def test_a_change_to_the_exps_own_setting_is_named(light_exp):
    light_exp.warmth = 2.0
    stop_after(1, light_exp)
    light_exp.merge(["warmth", "4"])
    with pytest.raises(UserError, match=r"warmth was '2.0', is '4.0'"):
        yd.train(light_exp, resume=True)


@pytest.mark.slow
def test_the_same_command_resumes_after_the_project_is_renamed(light_exp, light_teacher, tmp_path, monkeypatch, logged):
    (tmp_path / "old").mkdir()
    monkeypatch.chdir(tmp_path / "old")
    # With a training state of its own, so that it could be taken for the file to resume.
    torch.save(torch.load(light_teacher["teacher"]) | {"start_epoch": 1}, start := Path("start.pth"))
    light_exp.merge(["output_dir", "runs", "max_epoch", "1"])
    stop_after(1, light_exp, checkpoint=start)
    monkeypatch.chdir((tmp_path / "old").rename(tmp_path / "new"))
    stop_after(1, light_exp, checkpoint=start, resume=True)
    start.unlink()
    with pytest.raises(UserError, match=r"no checkpoint file at typo\.pth"):
        yd.train(light_exp, checkpoint=Path("typo.pth"), resume=True)
    yd.train(light_exp, checkpoint=start, resume=True)
    assert [line.split(" after ")[1] for line in logged if "Resuming" in line] == ["step 1 of 3\n", "step 2 of 3\n"]


@pytest.mark.slow
def test_the_same_command_resumes_when_its_teacher_and_start_were_moved_aside(light_exp, tiny_overrides, logged):
    best = yd.train(light_exp).best_checkpoint
    stop_after(1, light_exp, teacher=best, teacher_exp=light.__file__, checkpoint=best)
    assert not best.exists()
    stop_after(3, light_exp, teacher=best, teacher_exp=light.__file__, checkpoint=best, resume=True)
    assert best.exists()  # It is the student's own by now.
    exps = ("-f", light.__file__, "--teacher-exp", light.__file__)
    assert command("train", *exps, *tiny_overrides, "--teacher", best, "-c", best, "--resume") == 0
    assert "after step 4 of 6" in (best.parent / "train_log.txt").read_text()
    assert torch.load(best)["run"]["teacher"]["sha256"] == file_hash(best.parent.with_name("run.old1") / best.name)


@pytest.mark.slow
def test_a_run_resumed_from_its_latest_checkpoint_alone_writes_a_best_one(light_exp):
    best = yd.train(light_exp).best_checkpoint
    best.unlink()
    assert yd.train(light_exp, resume=True).best_checkpoint == best and load_checkpoint(best).is_ours


@pytest.mark.slow
def test_a_pruned_run_resumes_exactly_without_the_file_that_it_was_pruned_from(tiny_exp, tiny_teacher, tmp_path):
    start = Path(shutil.copy(tiny_teacher, tmp_path / "start.pth"))
    tiny_exp.merge(["pretrained", str(start), "optimizer_name", "adamw", "max_epoch", "1"])
    unbroken = run_outcome(yd.train(tiny_exp).folder)
    stop_after(1, tiny_exp)
    start.unlink()
    assert not differences(unbroken, run_outcome(yd.train(tiny_exp, resume=True).folder))
