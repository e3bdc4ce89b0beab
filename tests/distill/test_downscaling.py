"""A teacher that sees more pixels than the student."""

import copy

import pytest
import torch

import yolox_distill as yd
from tests.support.builders import differences, predictions_from_raw, random_batch, run_outcome, tiny_network
from tests.support.plans import built, planned
from tests.support.runs import stop_after, watched_loops, watched_scoring
from yolox_distill.checkpoint.contents import ModelInfo, load_checkpoint, save_checkpoint
from yolox_distill.distill.downscaling import Downscaling
from yolox_distill.distill.methods import METHODS
from yolox_distill.distill.teachers.frozen import TeacherOutput
from yolox_distill.errors import UserError
from yolox_distill.models.network import Architecture
from yolox_distill.structures import network_input


@pytest.fixture(scope="module")
def large_teacher(tmp_path_factory):
    path, architecture = tmp_path_factory.mktemp("large") / "teacher.pth", Architecture(0.33, 0.0625, False, 4)
    save_checkpoint(path, tiny_network(0.0625, 4), ModelInfo(architecture, None, (128, 128), (128, 128)))
    return path


def test_halving_averages_each_square_of_pixels_and_halves_the_boxes():
    batch = random_batch(size=128)
    images, targets = Downscaling({(128, 128): (64, 64)}, 2).batch(network_input(batch.images), batch.targets)
    expected = batch.images.double().view(2, 64, 2, 64, 2, 3).mean((2, 4)).permute(0, 3, 1, 2)
    assert torch.equal(images.double(), expected) and torch.equal(targets.boxes, batch.targets.boxes / 2)


@pytest.mark.parametrize("side", [128, 96])
def test_the_teachers_surest_box_lands_in_the_students_cell_in_the_students_pixels(side):
    raw, columns = torch.zeros(1, (side // 32) ** 2 * 21, 7), side // 8
    raw[..., 4] = -9
    # In row 3 and column 6 at stride 8: centre (52, 26), and 16 by 8 px. Its neighbour is less sure.
    raw[0, 3 * columns + 6] = torch.tensor([0.5, 0.25, 0.6931472, 0, 3, -1, 2])
    raw[0, 3 * columns + 7, 4] = 1
    teacher, student = predictions_from_raw(raw, (side, side)), predictions_from_raw(torch.zeros(1, 84, 7), (64, 64))
    taught = TeacherOutput(teacher.features, teacher, None, {})
    moved = Downscaling({(side, side): (64, 64)}, side / 64).output(taught, (side, side), student).predictions
    anchor, scale = int(moved.objectness.argmax()), 64 / side
    assert divmod(anchor, 8) == (int(26 * scale / 8), int(52 * scale / 8))
    assert moved.objectness[0, anchor] == 3 and moved.classes[0, anchor].tolist() == [-1, 2]
    assert moved.boxes()[0, anchor].tolist() == pytest.approx([edge * scale for edge in (44, 22, 60, 30)], abs=1e-4)
    assert moved.level_shapes == [(8, 8), (4, 4), (2, 2)]


@pytest.mark.slow
def test_the_input_size_as_teacher_size_changes_no_bit(light_exp, light_teacher):
    light_exp.merge(["max_epoch", "1"])
    options = {**light_teacher}
    without = run_outcome(yd.train(light_exp, **options).folder)
    light_exp.merge(["teacher_size", "64"])
    assert not differences(without, run_outcome(yd.train(light_exp, **options).folder))


@pytest.mark.slow
def test_it_works_with_every_method_size_and_teacher_and_resumes(tiny_exp, tiny_teacher, large_teacher, tiny_data):
    raw = str(tiny_data / "train2017")
    tiny_exp.merge(["teacher_size", "96", "random_size", "2,3", "unlabeled_dir", raw, "max_epoch", "1"])
    options = {"teacher": [tiny_teacher, large_teacher], "fp16": True}
    with pytest.raises(UserError, match=r"crosskd needs .* both at one input size"):
        built(tiny_exp, "distill", "cwd,crosskd", **options)
    tiny_exp.merge(["distill", ",".join(name for name in [*METHODS, "lad"] if name != "crosskd")])
    result = yd.train(tiny_exp, **options)
    assert set(result.methods) == {*METHODS, "lad"} - {"crosskd"}
    unbroken = run_outcome(result.folder)
    assert unbroken["/latest_ckpt.pth/training/meter/skipped"] == 0
    stop_after(1, tiny_exp, **options)
    assert not differences(unbroken, run_outcome(yd.train(tiny_exp, **options, resume=True).folder))


def test_the_teacher_runs_at_teacher_size_and_the_baseline_gets_the_same_batches(tiny_exp, large_teacher):
    with watched_loops() as loops, watched_scoring() as passes:
        yd.compare(tiny_exp, teacher=large_teacher, seeds=1, max_epoch=1, batch_size=12, teacher_size=(128, 128))
    sizes = {(isinstance(one.network, torch.nn.Module), one.evaluator.size) for one in passes}
    assert {(False, (128, 128)), (True, (64, 64))} <= sizes and (False, (64, 64)) not in sizes
    assert load_checkpoint(loops[0].folder.best).info.input_size == (64, 64)
    distilled, alone = (loop.loader.trial_batch().images for loop in loops)
    assert distilled.shape[1:3] == (128, 128) and torch.equal(alone, distilled) and loops[1].trainer.model.downscaling


def test_a_run_keeps_its_teacher_size_when_it_resumes_without_one(tiny_exp, large_teacher):
    unset = copy.deepcopy(tiny_exp)
    tiny_exp.merge(["teacher_size", "128"])
    stop_after(1, tiny_exp, teacher=large_teacher)
    assert planned(unset, teacher=large_teacher, resume=True).settings.teacher_size == (128, 128)


def test_a_teacher_that_was_trained_larger_runs_at_the_students_size_unless_asked(tiny_exp, large_teacher):
    assert not built(tiny_exp, teacher=large_teacher).model.downscaling
    plan = built(tiny_exp, "teacher_size", 128, "random_size", "2,3", teacher=large_teacher)
    assert plan.model.downscaling.student_sizes == {(128, 128): (64, 64), (192, 192): (96, 96)}


@pytest.mark.parametrize(("size", "message"), [("32", "must be larger"), ("128,64", "Set it to 128")])
def test_a_size_that_does_not_fit_is_refused(size, message, tiny_exp, tiny_teacher):
    with pytest.raises(UserError, match=message):
        built(tiny_exp, "teacher_size", size, teacher=tiny_teacher)
