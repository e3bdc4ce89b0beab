import math

import cv2
import numpy as np
import pytest

from yolox_distill.data.dataset import Dataset
from yolox_distill.data.loading.augment import Augmentation, Augmenter, mosaic, scaling, shift, shift_hsv
from yolox_distill.data.loading.source import ImageSource, letterbox

INPUT = (96, 128)
SHAPES = [(60, 128), (192, 100), (96, 128)]
NO_COLOUR = {"hsv_prob": 0.0}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """Black images; image `i` has one rectangle, of class `i`, that is 255 in channel `i` alone."""
    folder, records = tmp_path_factory.mktemp("rectangles"), []
    for channel, (height, width) in enumerate(SHAPES):
        box = [width // 5, height // 6, width * 3 // 5, height * 2 // 3]
        image = np.zeros((height, width, 3), np.uint8)
        image[box[1] : box[3], box[0] : box[2], channel] = 255
        cv2.imwrite(str(folder / f"{channel}.png"), image)
        records.append((folder / f"{channel}.png", [box], [str(channel)]))
    images = ImageSource(Dataset.from_records({"train": records}).split("train"), INPUT)
    images.cache()
    return images


def samples(source, settings, count, size=INPUT):
    augmenter = Augmenter(source, settings)
    return [augmenter.sample(seed % 3, np.random.default_rng(seed), size, True) for seed in range(count)]


@pytest.mark.parametrize("size", [INPUT, (64, 64), (160, 192)])
@pytest.mark.parametrize("mosaic_prob", [0, 1])
def test_boxes_sit_on_their_objects_and_every_object_has_a_box(source, size, mosaic_prob):
    settings = Augmentation(mosaic_prob, mixup_prob=0.5, degrees=(0, 0), shear=(0, 0), **NO_COLOUR)
    for image, boxes, labels in samples(source, settings, 60, size):
        assert image.shape == (*size, 3)
        for channel in range(3):
            # Grey padding raises all channels alike, and a blend of two rectangles leaves the third at zero.
            coloured = image[..., channel].astype(int) - image.min(axis=2) > 100
            boxed = np.zeros(size, bool)
            for x1, y1, x2, y2 in boxes[labels == channel]:
                assert coloured[math.ceil(y1) + 2 : max(int(y2) - 2, 0), math.ceil(x1) + 2 : max(int(x2) - 2, 0)].all()
                boxed[int(y1) : math.ceil(y2), int(x1) : math.ceil(x2)] = True
            stray = cv2.erode((coloured & ~boxed).astype(np.uint8), np.ones((3, 3)), borderValue=0)
            assert not stray.any()


def test_rotated_objects_stay_inside_their_boxes(source):
    for image, boxes, _ in samples(source, Augmentation(mixup_prob=0, mosaic_scale=(0.5, 2), **NO_COLOUR), 60):
        coloured = image.max(axis=2).astype(int) - image.min(axis=2) > 200
        for x1, y1, x2, y2 in boxes:
            coloured[int(y1) : math.ceil(y2), int(x1) : math.ceil(x2)] = False
        assert not cv2.erode(coloured.astype(np.uint8), np.ones((3, 3)), borderValue=0).any()


def test_building_only_the_shown_tiles_equals_warping_the_whole_canvas(source, monkeypatch):
    tiles, (x, y) = [0, 1, 2, 1], (150, 110)
    canvas = np.full((4 * 96, 4 * 128, 3), 114, np.uint8)
    for corner, index in enumerate(tiles):
        tile = source.image(index)
        top, left = y - tile.shape[0] * (corner < 2), x - tile.shape[1] * (corner % 2 == 0)
        canvas[top : top + tile.shape[0], left : left + tile.shape[1]] = tile
    canvas = canvas[: 2 * 96, : 2 * 128]
    np.testing.assert_array_equal(mosaic(source, tiles, (x, y), shift(-70, -50), INPUT).image, canvas[50:146, 70:198])
    halved = mosaic(source, tiles, (x, y), scaling(0.5, 0.5), INPUT).image
    np.testing.assert_allclose(halved, cv2.resize(canvas, (128, 96)), atol=1)

    decoded, decode = [], source.image
    monkeypatch.setattr(source, "image", lambda index: decoded.append(index) or decode(index))
    mosaic(source, tiles, (x, y), scaling(2, 2), INPUT)
    assert decoded == [0]


def boxes_the_plain_way(source, rng):
    """YOLOX's mosaic, affine and flip, one box and one corner at a time."""
    height, width = INPUT
    cx, cy = int(rng.uniform(width / 2, 3 * width / 2)), int(rng.uniform(height / 2, 3 * height / 2))
    matrix = cv2.getRotationMatrix2D((0, 0), rng.uniform(-10, 10), rng.uniform(0.1, 2))
    lean_x, lean_y = (math.tan(math.radians(rng.uniform(-2, 2))) for _ in range(2))
    matrix = np.array([matrix[0] + lean_y * matrix[1], matrix[1] + lean_x * matrix[0]])
    matrix[:, 2] = rng.uniform(-0.1, 0.1) * width, rng.uniform(-0.1, 0.1) * height
    flip = rng.random() < 0.5
    for left_of_centre, above in ((1, 1), (0, 1), (1, 0), (0, 0)):
        h, w = SHAPES[rng.integers(3)]
        scale = min(height / h, width / w)
        xs = [cx - left_of_centre * int(w * scale) + x * scale for x in (w // 5, w * 3 // 5)]
        ys = [cy - above * int(h * scale) + y * scale for y in (h // 6, h * 2 // 3)]
        xs, ys = np.clip(xs, 0, 2 * width), np.clip(ys, 0, 2 * height)
        points = np.array([matrix @ (x, y, 1) for x in xs for y in ys])
        (x1, y1), (x2, y2) = (np.clip(corner, 0, (width, height)) for corner in (points.min(0), points.max(0)))
        if min(x2 - x1, y2 - y1) > 1 and xs[0] < xs[1] and ys[0] < ys[1]:
            yield (width - x2, y1, width - x1, y2) if flip else (x1, y1, x2, y2)


@pytest.mark.slow
def test_box_statistics_are_those_of_the_plain_way(source):
    count, rng = 1500, np.random.default_rng(1)
    ours = np.concatenate([sample.boxes for sample in samples(source, Augmentation(mixup_prob=0, **NO_COLOUR), count)])
    plain = np.array([box for _ in range(count) for box in boxes_the_plain_way(source, rng)])
    assert len(ours) == pytest.approx(len(plain), rel=0.08)
    for measure in (lambda b: b[:, :2] + b[:, 2:], lambda b: b[:, 2:] - b[:, :2]):
        deciles = [np.quantile(measure(boxes), [0.1, 0.3, 0.5, 0.7, 0.9], axis=0) for boxes in (ours, plain)]
        np.testing.assert_allclose(*deciles, rtol=0.12, atol=3)


@pytest.mark.parametrize("shifts", [(-5, 30, -30), (5, -30, 30), (0, 17, 0), (-1, 0, 0)])
def test_hue_wraps_and_the_rest_saturate(shifts):
    image = np.random.default_rng(0).integers(0, 256, (99, 99, 3), dtype=np.uint8)
    hsv = cv2.cvtColor(image, cv2.COLOR_BGR2HSV) + np.array(shifts)
    hsv[..., 0] %= 180
    expected = cv2.cvtColor(hsv.clip(0, 255).astype(np.uint8), cv2.COLOR_HSV2BGR)
    np.testing.assert_array_equal(shift_hsv(image, *shifts), expected)


def test_letterbox_rounds_down_and_pads_below_and_right():
    boxed = letterbox(np.zeros((33, 100, 3), np.uint8), (64, 64))
    assert (boxed[:21] == 0).all()
    assert (boxed[21:] == 114).all()
