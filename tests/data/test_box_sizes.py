"""The input sizes that follow from a dataset's images and boxes."""

import numpy as np
import pytest

from tests.support.plans import planned
from yolox_distill.data.box_sizes import aspect, needed_size, too_small, too_small_warning
from yolox_distill.data.table import Annotations, TextColumn


def table(sizes, **sides):
    """Images of these sizes. The first has a square box of each given side, by class."""
    blank = Annotations.without_boxes(tuple(sides) or ("a",), TextColumn(map(str, sizes)), np.array(sizes))
    rows = np.array([(label, side) for label, own in enumerate(sides.values()) for side in own]).reshape(-1, 2)
    return blank.with_boxes(np.zeros(len(rows)), rows[:, 1:] * [0, 0, 1, 1], rows[:, 0])


@pytest.mark.parametrize(
    ("images", "size"),
    [
        ([(1080, 1920)], (288, 512)),
        ([(1920, 1080)], (512, 288)),
        ([(480, 640)] * 99 + [(100, 1000)], (384, 512)),
        ([(480, 640)] * 9 + [(640, 480)], (384, 512)),
        ([(480, 640), (640, 480)], (512, 512)),
        ([(32, 4096)], (64, 512)),
    ],
)
def test_a_size_has_the_shape_with_the_least_padding(images, size):
    assert aspect(table(images)).within(512) == size


def test_sizes_grow_and_end_a_little_past_the_images():
    sizes = np.array(aspect(table([(480, 640)])).sizes)
    assert (np.diff(sizes.prod(axis=1)) > 0).all() and not (sizes % 32).any()
    assert sizes[[0, -1]].tolist() == [[64, 64], [608, 800]]
    assert aspect(table([(28, 28)])).sizes == ((64, 64),)


@pytest.mark.parametrize(
    ("image", "sides", "size"),
    [
        ((1080, 1920), {"car": [200] * 10, "sign": [75] * 10}, (288, 512)),  # 75 × 512 / 1920 = 20
        ((1080, 1920), {"car": [200] * 10, "slip": [3]}, (224, 416)),
        ((480, 640), {"speck": [4]}, (480, 640)),
        ((3000, 4000), {"speck": [4]}, (1440, 1920)),
        ((96, 128), {"car": [90]}, (96, 128)),
        ((480, 640), {}, (480, 640)),
    ],
)
def test_the_needed_size_shows_the_smallest_class_at_20_px(image, sides, size):
    assert needed_size(table([image], **sides)) == size


def test_classes_under_10_px_are_named_with_the_size_that_they_need():
    images = table([(1080, 1920)], car=[200], sign=[30, 37.5, 900], **{"a\nb": [7.5]}, flat=[0])
    assert [(one.name, one.needs) for one in too_small(images, (288, 512))] == [("a\nb", (1088, 1920))]
    assert too_small_warning(images, (256, 256)) == (
        "Too small to find at 256x256 px: a\\nb (1.0 px, needs 1088x1920), sign (5.0 px, needs 576x1024)"
    )
    assert too_small_warning(table([(1080, 1920)], car=[200]), (256, 256)) is None


def test_a_run_warns_of_them(light_exp, logged):
    planned(light_exp, "input_size", 32, "test_size", 32)
    assert sum(line.startswith("WARNING Too small to find at 32x32 px") for line in logged) == 1
