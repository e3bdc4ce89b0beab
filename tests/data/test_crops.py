"""Training on crops, on black images with rectangles whose size is known."""

import cv2
import numpy as np
import pytest

import yolox_distill as yd
from tests.support.builders import differences, run_outcome
from tests.support.plans import built, planned
from tests.support.runs import stop_after
from yolox_distill.data.dataset import Dataset
from yolox_distill.data.loading.augment import Augmentation, Augmenter
from yolox_distill.data.loading.crops import suitable_crop
from yolox_distill.data.loading.source import ImageSource
from yolox_distill.errors import UserError
from yolox_distill.exp.run_config import RunConfig
from yolox_distill.inputs.calibration import calibration_images

FRAME, INPUT, CROP = (640, 1280), (320, 640), (64, 96)
SIDE = 20  # of a rectangle at the input size


def table_of(file, corners, names):
    image, boxes = np.zeros((*FRAME, 3), np.uint8), [[x, y, x + 2 * SIDE, y + 2 * SIDE] for x, y in corners]
    for x1, y1, x2, y2 in boxes:
        image[y1:y2, x1:x2, 2] = 255
    cv2.imwrite(str(file), image)
    return Dataset.from_records({"train": [(file, boxes, names)]}).split("train")


def samples(table, count, **settings):
    source = ImageSource(table, INPUT)
    source.cache()
    plain = Augmentation(**{"mosaic_prob": 0, "hsv_prob": 0, "degrees": (0, 0), "shear": (0, 0)} | settings)
    return [Augmenter(source, plain, CROP).sample(0, np.random.default_rng(seed), CROP, True) for seed in range(count)]


@pytest.fixture(scope="module")
def crowded(tmp_path_factory):
    corners = [(x, y) for x in range(10, 1200, 70) for y in range(10, 600, 70)]
    return table_of(tmp_path_factory.mktemp("crops") / "crowded.png", corners, ["a"] * len(corners))


def test_a_crop_keeps_the_scale_and_labels_what_shows_by_a_quarter(crowded):
    slivers = 0
    for image, boxes, _ in samples(crowded, 40):
        seen = cv2.connectedComponentsWithStats(image[..., 2])[2][1:]
        expected = [[x, y, x + width, y + height] for x, y, width, height, area in seen if area >= SIDE**2 / 4]
        assert sorted(boxes.tolist()) == sorted(expected)
        assert seen[:, 2:4].max() == SIDE
        slivers += len(seen) - len(expected)
    assert slivers


def test_the_boxes_of_a_mosaic_of_crops_sit_on_their_objects(crowded):
    mixed = samples(crowded, 30, mosaic_prob=1, mixup_prob=0.5, mosaic_scale=(1, 1), mixup_scale=(1, 1))
    for image, boxes, _ in mixed:
        red = image[..., 2].astype(int) - image[..., 0] > 100
        assert all(red[y1 + 1 : y2 - 1, x1 + 1 : x2 - 1].all() for x1, y1, x2, y2 in boxes.round().astype(int))
        assert (boxes[:, 2:] - boxes[:, :2]).max() == pytest.approx(SIDE)


def test_sparse_objects_and_rare_classes_are_favoured(tmp_path):
    corners = [(1240, 600), *((x, 100) for x in range(0, 900, 100))]
    labels = [set(one.labels.tolist()) for one in samples(table_of(tmp_path / "a.png", corners, [*"abbbbbbbbb"]), 150)]
    # By chance alone, one crop in a hundred would hold the first.
    for wanted in ({0}, {1}, set()):
        assert 0.2 < labels.count(wanted) / len(labels) < 0.5


def test_a_file_that_takes_tiles_is_calibrated_on_tiles_at_their_scale(crowded, light_exp):
    light_exp.tile_size = CROP
    (image,) = calibration_images(RunConfig.of(light_exp), crowded, None, INPUT).numpy()
    assert image.shape[:2] == CROP and cv2.connectedComponentsWithStats(image[..., 2])[2][1:, 2:4].max() == SIDE


@pytest.mark.parametrize(
    ("size", "crop"),
    [
        ((160, 320), None),
        ((192, 384), (128, 128)),
        ((224, 448), (160, 160)),
        ((256, 512), (192, 192)),
        ((1024, 2048), (192, 192)),
        ((1600, 3200), (256, 256)),
    ],
)
def test_crops_suit_where_they_hold_the_objects_and_are_a_small_part(crowded, size, crop):
    assert suitable_crop(crowded, size) == crop


def test_crops_vary_in_scale_as_whole_images_do_and_a_larger_teacher_sees_the_same(light_exp, light_teacher):
    sizes = planned(light_exp, "input_size", 512, "crop_size", "128,256", "multiscale_range", 4).training_sizes
    assert sizes == ((96, 192), (128, 256), (160, 320))

    light_exp.merge(["multiscale_range", "0", "mosaic_prob", "0", "hsv_prob", "0"])
    own = built(light_exp, "input_size", 128, "crop_size", 64).loader.trial_batch()
    larger = built(light_exp, "teacher_size", 256, **light_teacher).loader.trial_batch()
    assert (own.images.shape[1:3], larger.images.shape[1:3]) == ((64, 64), (128, 128))
    assert larger.targets.boxes[:, 0] == pytest.approx(2 * own.targets.boxes[:, 0], abs=2)

    for overrides, remedy in ((("crop_size", 160), "raise input_size"), (("tile_size", 64), "set crop_size")):
        with pytest.raises(UserError, match=remedy):
            planned(light_exp, *overrides)


@pytest.mark.slow
def test_a_run_on_crops_resumes_exactly_with_or_without_the_cache(light_exp, light_teacher):
    light_exp.merge(["input_size", "128", "test_size", "128", "crop_size", "64", "random_size", "3,6"])
    unbroken = run_outcome(yd.train(light_exp, **light_teacher).folder)
    stop_after(2, light_exp, **light_teacher, cache="off")
    with pytest.raises(UserError, match=r"crop_size was \(64, 64\), is None"):
        yd.train(light_exp, **light_teacher, resume=True, crop_size=None)
    result = yd.train(light_exp, **light_teacher, resume=True)
    assert not differences(unbroken, run_outcome(result.folder))
    assert yd.Detector.load(result.best_checkpoint, network=built(light_exp).student).size == (128, 128)
