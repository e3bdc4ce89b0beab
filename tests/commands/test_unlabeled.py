import copy
import json
import shutil
from dataclasses import replace

import cv2
import numpy as np
import pytest
import torch

import yolox_distill as yd
from tests.distill.test_methods import IMAGES, anchors, bce, lively, sigmoid
from tests.support.builders import differences, leaves, numbered_teacher, random_batch, run_outcome, tiny_network
from tests.support.commands import CPU, command
from tests.support.plans import built
from tests.support.runs import stop_after
from yolox_distill.checkpoint.contents import ModelInfo, load_checkpoint, save_checkpoint
from yolox_distill.distill.prediction_losses import with_pseudo_labels
from yolox_distill.errors import UserError
from yolox_distill.losses import detection_loss, simota
from yolox_distill.models.network import Architecture
from yolox_distill.structures import Targets, network_input
from yolox_distill.training.model import all_terms
from yolox_distill.training.schedule import StepPlan
from yolox_distill.training.shares import ShareKeeper
from yolox_distill.training.trainer import compute_losses


@pytest.fixture(scope="module")
def raw(tmp_path_factory):
    """Seven images, each of one shade of pure blue."""
    folder = tmp_path_factory.mktemp("raw")
    for number in range(7):
        cv2.imwrite(str(folder / f"{number}.png"), np.full((48, 64, 3), (200 + number, 0, 0), np.uint8))
    return folder


@pytest.fixture
def exp(light_exp, raw):
    light_exp.unlabeled_dir = str(raw)
    return light_exp


def test_the_detection_loss_is_that_of_the_labelled_images_alone():
    batch, network = random_batch(images=3), tiny_network(0.0625).eval()
    labelled = torch.tensor([True, False, True])
    full = batch.targets
    mixed = Targets(full.boxes, full.classes, full.valid & labelled[:, None], labelled)
    only = Targets(full.boxes[labelled], full.classes[labelled], full.valid[labelled])

    seen, seen_only = network(network_input(batch.images)), network(network_input(batch.images[labelled]))
    terms = detection_loss(seen, mixed, simota(seen, mixed), use_l1=True)
    torch.testing.assert_close(terms, detection_loss(seen_only, only, simota(seen_only, only), use_l1=True))
    for gradient in torch.autograd.grad(sum(terms.values()), [seen.objectness, seen.classes, seen.raw_boxes]):
        assert gradient[0].any() and not gradient[1].any()


def test_the_teacher_stands_in_as_a_float64_loop_says():
    student, teacher = (lively(tiny_network(0.0625, seed=seed))(IMAGES) for seed in (0, 1))
    terms = with_pseudo_labels({"iou": torch.tensor(3.0)}, student, teacher, torch.tensor([True, False]))
    sums, objects = np.zeros(3), 0.0
    for (_, s_obj, s_cls, s_box), (_, t_obj, t_cls, t_box) in list(anchors(student, teacher))[84:]:
        o = sigmoid(t_obj)
        both = np.prod((np.minimum(s_box[2:], t_box[2:]) - np.maximum(s_box[:2], t_box[:2])).clip(0))
        iou = both / (np.prod(s_box[2:] - s_box[:2]) + np.prod(t_box[2:] - t_box[:2]) - both)
        classes = (bce(s_cls, sigmoid(t_cls)) - bce(t_cls, sigmoid(t_cls))).sum()
        sums += [5 * o * (1 - iou**2), bce(s_obj, o) - bce(t_obj, o), o * classes]
        objects += o
    assert [term.item() for term in terms.values()] == pytest.approx([1.5, *(sums / objects / 2)], rel=1e-4)


@pytest.mark.parametrize("recipe", ["crosskd", "lad"])
def test_without_labels_every_output_is_trained_whatever_the_recipe(exp, tiny_teacher, recipe):
    run = built(exp, "data_dir", "None", "distill", recipe, teacher=tiny_teacher)
    losses = compute_losses(run.model, run.teacher, run.loader.trial_batch(), StepPlan(0), CPU)
    all_terms(losses.terms)["total"].backward()
    head = run.student.head
    assert all(layers[0].weight.grad.any() for layers in (head.obj_preds, head.cls_preds, head.reg_preds))


def test_mosaic_and_mixup_never_put_an_unlabelled_pixel_into_a_labelled_sample(exp, light_teacher):
    plain = copy.deepcopy(exp)
    plain.unlabeled_dir = None
    settings = ("max_epoch", 4, "no_aug_epochs", 0, "hsv_prob", 0)
    mixed = built(exp, *settings, "unlabeled_share", 0.3, **light_teacher).loader.load(range(10))
    unlabelled = 0
    for batch, expected in zip(mixed, built(plain, *settings).loader.load(range(10)), strict=True):
        labelled = batch.targets.labelled
        assert torch.equal(batch.images[labelled], expected.images[labelled])
        assert not batch.targets.valid[~labelled].any()
        # Blue on grey or black has as much green as red; the labelled images have all colours.
        assert torch.equal(batch.images[~labelled][..., 1], batch.images[~labelled][..., 2])
        unlabelled += int((~labelled).sum())
    assert unlabelled == 12


def test_each_image_is_shown_in_turn_whatever_the_ranks_and_none_once_the_teacher_stops(exp, light_teacher):
    settings = ("max_epoch", 4, "mosaic_prob", 0, "hsv_prob", 0, "distill_stop", 0.55)
    batches = built(exp, *settings, **light_teacher).loader.batches
    whole = [batches[step][0] for step in range(12)]
    shades = [int(image[0, 0, 0]) for batch in whole for image in batch.images[~batch.targets.labelled]]
    assert sorted(shades) == sorted([*range(200, 207)] * 2)
    assert all(batch.targets.labelled.all() for batch in whole[7:])
    second_rank = replace(batches, rank=1, ranks=2)[3][0]
    assert torch.equal(second_rank.images, whole[3].images[1::2])
    assert torch.equal(second_rank.targets.labelled, whole[3].targets.labelled[1::2])


@pytest.mark.slow
def test_a_mixed_run_in_float16_resumes_exactly_with_a_cache(exp, light_teacher):
    exp.distill = ("objectness", "bckd", "cwd")
    options = {**light_teacher, "fp16": True, "accumulate": 2}
    unbroken = run_outcome(yd.train(exp, **options).folder)
    stop_after(2, exp, **options)
    folder = yd.train(exp, **options, resume=True, cache="disk").folder
    assert not differences(unbroken, run_outcome(folder))
    assert not list(folder.glob(".image_cache*"))
    exp.unlabeled_dir = None
    with pytest.raises(UserError, match="train_data was"):
        yd.train(exp, **options, resume=True)


def test_validation_images_and_broken_files_are_left_out(tiny_exp, tiny_data, tiny_teacher, tmp_path, logged):
    tiny_exp.unlabeled_dir = str(tiny_data)
    assert len(built(tiny_exp, teacher=tiny_teacher).loader.batches.sources[1]) == 12
    assert any(line.startswith("WARNING 5 of") and "unlabelled images are left out" in line for line in logged)
    shutil.copytree(tiny_data, tmp_path / "copy")
    (tmp_path / "copy" / "empty.jpg").touch()
    tiny_exp.unlabeled_dir = str(tmp_path / "copy")
    built(tiny_exp, teacher=tiny_teacher)
    assert any("1 unreadable" in line and "empty.jpg" in line for line in logged)


@pytest.mark.slow
def test_without_labels_the_student_takes_the_teachers_names_and_is_scored_by_agreement(assets, tmp_path, capfd):
    names = ("plaquette", "hématie", "白血球")
    teacher = Architecture(0.33, 0.25, True, 3)
    network = teacher.build()
    network.load_state_dict(load_checkpoint(assets / "weights/bccd_nano_best_ckpt.pth").weights)
    save_checkpoint(tmp_path / "teacher.pth", network, ModelInfo(teacher, names))
    (tmp_path / "raw").mkdir()
    for image in sorted((assets / "data/bccd/JPEGImages").iterdir())[:3]:
        shutil.copy(image, tmp_path / "raw")
    # A student that starts as its teacher and does not move must agree with it.
    flags = ["--teacher", tmp_path / "teacher.pth", "-c", tmp_path / "teacher.pth", "--unlabeled", tmp_path / "raw"]
    settings = "input_size 256 max_epoch 1 batch_size 2 basic_lr_per_img 1e-9 mosaic_prob 0 data_num_workers 0"
    assert command("train", "-f", "exps/student.py", *flags, *settings.split(), "output_dir", tmp_path) == 0

    best = load_checkpoint(tmp_path / "student/best_ckpt.pth")
    assert best.info.classes == names
    assert best.contents["agreement"] > 0.7 and "ap" not in best.contents
    metrics = [json.loads(line) for line in (tmp_path / "student/metrics.jsonl").read_text().splitlines()]
    assert metrics[0]["loss/obj"] == 0
    assert "val/agreement" in metrics[-1] and not any("AP" in key for key in leaves(metrics))
    log = (tmp_path / "student/train_log.txt").read_text()
    assert "Best agreement" in log and "AP" not in log.replace("would give AP", "")


def test_a_dataset_with_only_a_val_split_gives_real_ap(exp, tiny_data, light_teacher, tmp_path):
    shutil.copytree(tiny_data, tmp_path / "val_only", ignore=shutil.ignore_patterns("*train*"))
    exp.merge(["data_dir", str(tmp_path / "val_only"), "max_epoch", "1"])
    result = yd.train(exp, **light_teacher)
    assert result.best_ap is not None and result.best_agreement is None
    with pytest.raises(UserError, match="labelled training images"):
        yd.compare(exp, **light_teacher)


def test_without_labels_a_teacher_that_finds_nothing_stops_the_run(exp, light_teacher):
    with pytest.raises(UserError, match="finds nothing on the held-out images"):
        built(exp, "data_dir", None, "teacher_check_images", 200, **light_teacher)


def test_without_labels_no_names_are_guessed(exp, tiny_teacher, tmp_path):
    named = numbered_teacher(tmp_path / "named.pth", "abcd")
    eighty = numbered_teacher(tmp_path / "80.pth", range(80), named=False)
    for teachers in ([named, tiny_teacher], [eighty]):
        with pytest.raises(UserError, match=r"does not name its .* teacher_classes"):
            built(exp, "data_dir", None, teacher=teachers)
    assert built(exp, "teacher_classes", "coco", teacher=eighty).classes[:2] == ("person", "bicycle")


def test_an_unchecked_teacher_that_finds_nothing_is_reported_and_the_last_epoch_is_kept(exp, light_teacher, logged):
    exp.merge(["data_dir", "None"])
    result = yd.train(exp, **light_teacher)
    assert (result.best_ap, result.best_agreement, result.best_epoch) == (None, None, 2)
    assert any("finds nothing" in line for line in logged)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("data_dir None class_names sun,moon", "only the teacher's predictions"),
        ("data_dir None train_ann train.json", "No dataset is named"),
        ("data_dir None distill_stop 0.5", "distill_stop leaves"),
        ("data_dir None num_classes 9", "the teacher has 4 classes"),
        ("unlabeled_dir nowhere", "no folder"),
        ("unlabeled_dir None unlabeled_share 0.2", "--unlabeled"),
    ],
)
def test_settings_under_which_nothing_would_be_learnt_are_refused(exp, light_teacher, overrides, message):
    with pytest.raises(UserError, match=message):
        built(exp, *overrides.split(), **light_teacher)


def test_it_takes_a_teacher(exp):
    with pytest.raises(UserError, match="--teacher FILE"):
        built(exp)


def test_a_dataset_in_the_default_place_keeps_its_labels(exp, tiny_data, light_teacher, tmp_path, monkeypatch):
    (tmp_path / "COCO").symlink_to(tiny_data)
    monkeypatch.setenv("YOLOX_DATADIR", str(tmp_path))
    assert built(exp, "data_dir", "None", **light_teacher).loader.trial_batch().targets.valid.any()


def test_a_batch_without_labels_does_not_move_a_held_share():
    keeper = ShareKeeper([1.0])
    keeper.adjust(torch.tensor([0.0, 3.0]), 1.0, torch.tensor(True))
    assert keeper.factors.tolist() == [1] and not keeper.adjusted
