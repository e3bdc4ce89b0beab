import json

import cv2
import numpy as np
import pytest
import torch
from PIL import Image

from tests.support.commands import CPU
from yolox_distill.errors import UserError
from yolox_distill.inference.detector import Detector, to_bgr

CLASSES = ("blue", "green", "red")


def patch_finder(images):
    """Stands in for a network: a candidate around each channel's pixels that are brighter than the padding."""
    found = torch.zeros(len(images), 3, 6)
    for image, channel in np.ndindex(len(images), 3):
        rows, columns = (images[image, channel] > 128).nonzero(as_tuple=True)
        if len(rows):
            box = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
            found[image, channel] = torch.tensor([*box, 0.5 + channel / 10, channel])
    return found


@pytest.fixture
def detector():
    return Detector(patch_finder, CLASSES, (64, 64), CPU, batch_size=2)


def red_patch(height=128, width=256):
    image = np.zeros((height, width, 3), dtype=np.uint8)
    image[16:48, 40:120, 2] = 255
    return image


def test_every_form_of_an_image_gives_the_box_in_its_own_pixels(detector, tmp_path):
    bgr, file = red_patch(), tmp_path / "画像.png"
    picture = Image.fromarray(bgr[..., ::-1])
    picture.save(file)
    forms = [file, str(file), bgr, cv2.cvtColor(bgr, cv2.COLOR_BGR2BGRA), picture, picture.convert("P")]
    for found in (*map(detector, forms), *detector(iter(forms[:5])), detector(bgr[..., ::-1], rgb=True)):
        assert (found.boxes.tolist(), found.labels.tolist(), found.names) == ([[40, 16, 120, 48]], [2], ("red",))


def test_images_of_other_sizes_share_a_batch_and_the_best_come_first(detector):
    tall, small = red_patch(512, 128), np.zeros((16, 32), dtype=np.uint8)
    small[4:8, 10:20] = 255
    first, second, empty = detector([tall, small, np.zeros((5, 5, 3), np.uint8)])
    assert first.boxes.tolist() == [[40, 16, 120, 48]]
    assert second.names == CLASSES[::-1] and second.boxes.tolist() == [[10, 4, 20, 8]] * 3
    assert (len(empty), empty.boxes.shape, detector([])) == (0, (0, 4), [])


def test_a_turned_photograph_is_made_upright(detector, tmp_path):
    stored, exif = Image.fromarray(np.rot90(red_patch()[..., ::-1])), Image.Exif()
    exif[0x0112] = 6  # to be turned clockwise
    stored.save(tmp_path / "turned.jpg", exif=exif, quality=100, subsampling=0)
    for found in detector([tmp_path / "turned.jpg", Image.open(tmp_path / "turned.jpg")]):
        assert found.boxes.tolist() == [[40, 16, 120, 48]]


def test_boxes_are_clipped_and_those_in_the_padding_dropped():
    rows = torch.tensor([[[-5, 10, 70, 40, 0.9, 0], [5, 40, 20, 60, 0.8, 1], [0, 0, 9, 9, 0.29, 2]]])
    found = Detector(lambda images: rows, CLASSES, (64, 64), CPU)(red_patch())
    assert (found.boxes.tolist(), found.names) == ([[0, 40, 256, 128]], ("blue",))


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (None, "cv2.imread returns None"),
        (np.zeros((8, 8, 3)), "must be uint8"),
        (np.zeros((3, 8, 8), np.uint8), "channels last"),
        (torch.zeros(3, 8, 8), "not Tensor"),
        ("no such image.jpg", "no such image.jpg"),
    ],
)
def test_what_is_no_image_is_named(detector, image, message):
    with pytest.raises(UserError, match=message):
        detector(image)


def test_loading_settles_names_and_size_and_draws_no_random_numbers(tiny_teacher, logged):
    state = torch.get_rng_state()
    loaded = Detector.load(tiny_teacher, size=(64, 96))
    assert torch.equal(torch.get_rng_state(), state)
    assert (loaded.classes, loaded.size) == (("0", "1", "2", "3"), (64, 96)) and "go by number" in logged[-1]
    for options, message in (({"size": 100}, "multiple of 32"), ({"size": 64, "classes": ["a"]}, "has 4 classes")):
        with pytest.raises(UserError, match=message):
            Detector.load(tiny_teacher, **options)


def test_coco_weights_find_the_labelled_bear(assets):
    folder = assets / "data" / "coco128"
    file = next(folder.rglob("000000000285.jpg"))
    centre, sides = np.loadtxt(next(folder.rglob("000000000285.txt")))[1:].reshape(2, 2) * Image.open(file).size
    found = Detector.load(assets / "weights/yolox_nano_coco.pth", size=416)(file)
    assert found.names == ("bear",)
    np.testing.assert_allclose(found.boxes[0], [*(centre - sides / 2), *(centre + sides / 2)], atol=25)


def test_nms_across_classes_keeps_the_best_of_boxes_that_coincide():
    white = np.zeros((64, 64, 3), np.uint8)
    white[8:24, 8:24] = 255
    assert Detector(patch_finder, CLASSES, (64, 64), CPU)(white).names == CLASSES[::-1]
    assert Detector(patch_finder, CLASSES, (64, 64), CPU, class_agnostic=True)(white).names == ("red",)


def test_detections_are_iterated_indexed_drawn_and_saved(detector, tmp_path):
    image = red_patch()
    image[80:120, 160:240, 0] = 255
    found = detector(image)
    assert [(one.box, one.label, one.name) for one in found] == [
        ((40, 16, 120, 48), 2, "red"),
        ((160, 80, 240, 120), 0, "blue"),
    ]
    assert found[-1].score == 0.5 and found[found.scores < 0.6].names == found[1:].names == found[[1]].names == (
        "blue",
    )
    assert len(found[[]]) == 0 and np.array_equal(np.asarray(found[:0].draw(image)), image[..., ::-1])

    picture = np.asarray(found.draw(image))
    assert picture[40, 80].tolist() == [255, 0, 0] != picture[40, 39].tolist() != [0, 0, 0]
    found.save(tmp_path / "boxes.png", image[..., ::-1], rgb=True)
    assert np.array_equal(np.asarray(Image.open(tmp_path / "boxes.png")), picture)
    found[1:].save(tmp_path / "boxes.json")
    saved = json.loads((tmp_path / "boxes.json").read_text())
    assert saved == [{"box": [160, 80, 240, 120], "score": 0.5, "label": 0, "name": "blue"}]
    for name, given, message in (("a.png", None, "needs the image"), ("a.csv", image, "Use .json")):
        with pytest.raises(UserError, match=message):
            found.save(tmp_path / name, given)
    with pytest.raises(UserError, match="the image itself"):
        found.save(tmp_path / "boxes.png", tmp_path / "boxes.png")


def test_a_pil_image_of_unscaled_sixteen_bit_values_is_refused():
    with pytest.raises(UserError, match="decodes nearly black"):
        to_bgr(Image.fromarray(np.arange(1024, dtype=np.uint16).reshape(32, 32)))
