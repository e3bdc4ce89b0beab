from dataclasses import replace

import pytest
import torch

import yolox_distill as yd
from tests.commands.test_teachers import loaded
from tests.distill.test_foreign import with_teacher
from tests.precision.test_cuda_path import fake_cuda, move
from tests.support.builders import differences, numbered_teacher, predictions_from_raw, run_outcome, tiny_network
from tests.support.commands import CPU
from tests.support.plans import built
from tests.support.runs import stop_after
from yolox_distill.distill.methods import METHODS
from yolox_distill.distill.teachers.ensemble import average_predictions
from yolox_distill.errors import UserError
from yolox_distill.training.model import all_terms
from yolox_distill.training.schedule import StepPlan
from yolox_distill.training.trainer import compute_losses


@pytest.fixture(scope="module")
def other_teacher(tmp_path_factory):
    path = tmp_path_factory.mktemp("teacher") / "other.pth"
    torch.save(tiny_network(0.1875, num_classes=4, depthwise=True, seed=2).state_dict(), path)
    return path


def test_the_average_is_that_of_a_float64_loop():
    raws = 3 * torch.randn(3, 1, 21, 8, generator=torch.Generator().manual_seed(0))
    mean = average_predictions(
        [predictions_from_raw(raw, (32, 32)) for raw in raws], torch.ones(3, 3, dtype=torch.bool)
    )
    for anchor in range(21):
        votes = raws[:, 0, anchor].double()
        presence = [vote[4].sigmoid() for vote in votes]
        scores = sum(seen * vote[5:].sigmoid() for seen, vote in zip(presence, votes, strict=True)) / 3
        box = sum(seen * vote[:4] for seen, vote in zip(presence, votes, strict=True)) / sum(presence)
        torch.testing.assert_close(mean.objectness[0, anchor].sigmoid(), (sum(presence) / 3).float())
        torch.testing.assert_close(mean.scores()[0, anchor], scores.float())
        torch.testing.assert_close(mean.raw_boxes[0, anchor], box.float())


def test_classes_are_averaged_by_name_among_the_teachers_that_know_them(tmp_path):
    paths = [numbered_teacher(tmp_path / "1.pth", "ab"), numbered_teacher(tmp_path / "2.pth", "cb")]
    ensemble, image = loaded(paths, tuple("bca")), torch.zeros(1, 3, 64, 64)
    first, second = (member.network(image).scores()[0, 0] for member in ensemble.members)
    expected = torch.stack([(first[1] + second[1]) / 2, second[0], first[0]])
    torch.testing.assert_close(ensemble.predict(image).scores()[0, 0], expected, rtol=1e-4, atol=0)


def test_the_same_teacher_twice_gives_the_prediction_losses_of_giving_it_once(tiny_exp, assets):
    tiny_exp.merge(["data_dir", str(assets / "data/bccd"), "input_size", "256", "batch_size", "2"])
    terms, teacher = [], assets / "weights/bccd_nano_best_ckpt.pth"
    for teachers in ([teacher], [teacher, teacher]):
        run = built(tiny_exp, "distill", "objectness,bckd,lad", teacher=teachers)
        terms.append(
            all_terms(compute_losses(run.model, run.teacher, run.loader.trial_batch(), StepPlan(0), CPU).terms)
        )
    assert terms[0]["kd_box"] > 0.1
    torch.testing.assert_close(terms[1], terms[0], rtol=1e-5, atol=0)


def test_each_teacher_has_adapters_of_its_own_and_a_stranger_gives_only_features(
    tiny_exp, tiny_teacher, other_teacher, tmp_path
):
    teachers = [numbered_teacher(tmp_path / "stranger.pth", "xy"), tiny_teacher, other_teacher]
    losses = built(tiny_exp, "distill", "objectness,cwd,crosskd", teacher=teachers).losses
    assert [copy.adapters.levels[0].out_channels for copy in losses["cwd"].copies] == [16, 32, 48]
    assert list(losses["crosskd"].by_index) == [1, 2]
    assert type(losses["objectness"]) is METHODS["objectness"]


@pytest.mark.slow
def test_two_teachers_resume_exactly_in_float16_and_in_their_order_only(tiny_exp, tiny_teacher, other_teacher):
    tiny_exp.merge(["max_epoch", "1"])
    options = {"teacher": [tiny_teacher, other_teacher], "fp16": True}
    unbroken = run_outcome(yd.train(tiny_exp, **options).folder)
    stop_after(2, tiny_exp, **options)
    with pytest.raises(UserError, match="the teacher was"):
        yd.train(tiny_exp, **options | {"teacher": [other_teacher, tiny_teacher], "resume": True})
    assert not differences(unbroken, run_outcome(yd.train(tiny_exp, **options, resume=True).folder))


@pytest.mark.slow
def test_every_kind_of_teacher_and_unlabelled_images_take_the_cuda_path(tiny_exp, tiny_teacher, tmp_path):
    partial = numbered_teacher(tmp_path / "t.pth", ("moon", "circle"))
    run = built(with_teacher(tiny_exp), "distill", ",".join([*METHODS, "lad"]), teacher=[tiny_teacher, partial])
    assert run.teacher.predictors == [0, 1]
    run.model.uses_pseudo_labels = True
    with fake_cuda() as precision:
        batch = move((run.model, run.teacher), precision.device)
        for owner in (run.teacher, *run.teacher.members):
            for name, value in list(vars(owner).items()):
                if isinstance(value, torch.Tensor):
                    setattr(owner, name, torch.empty(value.shape, dtype=value.dtype, device=precision.device))
        labelled = torch.empty(2, dtype=torch.bool, device=precision.device)
        batch = replace(batch, targets=replace(batch.targets, labelled=labelled))
        terms = all_terms(compute_losses(run.model, run.teacher, batch, StepPlan(0), precision).terms)
    assert {(term.device.type, term.dtype) for term in terms.values()} == {("cuda", torch.float32)}


def test_a_teacher_that_no_method_would_use_is_refused(tiny_exp, tiny_teacher):
    with pytest.raises(UserError, match="No method would learn from the Exp's FeatureTeacher"):
        built(with_teacher(tiny_exp), "distill", "objectness", teacher=tiny_teacher)
