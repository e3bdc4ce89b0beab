import hashlib
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.support.photos import dataset_of, names, numbers, photo, photos, save
from yolox_distill.data.splitting.history import ImageHistory
from yolox_distill.data.splitting.hold_out import held_out
from yolox_distill.data.splitting.signatures import SIDE, Signatures, signatures_of
from yolox_distill.data.table import Annotations, TextColumn
from yolox_distill.errors import UserError


def held_of(paths, root="/data"):
    """The paths that are held out of images that are all different."""
    count = len(paths)
    table = Annotations.without_boxes(("cat",), TextColumn(paths), np.full((count, 2), 9))
    table = table.with_boxes(np.arange(count), np.tile([0, 0, 5, 5], (count, 1)), np.zeros(count))
    blank = Signatures(paths, np.zeros(count, np.uint64), np.full((count, SIDE, SIDE), np.nan, np.float16))
    return [paths[row] for row in held_out(table, blank, np.zeros(count, bool), Path(root))]


def hashed(number):
    return hashlib.md5(b"%d" % number).hexdigest()


@pytest.mark.parametrize(
    "name", [hashed, "frame_{:05}".format, lambda n: f"{int(hashed(n)[:6], 16):012}", lambda n: f"clip{n % 7}/{n // 7}"]
)
def test_an_image_keeps_its_side_as_the_dataset_grows(name):
    paths = [f"/data/{name(number)}.jpg" for number in range(1400)]
    whole = set(held_of(paths))
    assert len(whole) == pytest.approx(0.15 * 1400, rel=0.2)
    for part in (paths[:700], paths[700:], paths[::2]):
        assert set(held_of(part)) == whole.intersection(part)
    assert len(held_of([f"/elsewhere{path}" for path in paths[::-1]], "/elsewhere/data")) == len(whole)


@pytest.mark.parametrize(("step", "blocks"), [(1, 4), (4, 4), (30, 8), (1000, 16)])
def test_numbered_frames_are_held_out_in_blocks(step, blocks):
    held = [int(path[6:-4]) for path in held_of([f"frame_{step * index}.jpg" for index in range(400)])]
    assert len(held) == pytest.approx(60, abs=6)
    assert 1 + sum(later - earlier > step for earlier, later in pairwise(held)) <= blocks + 1


@pytest.mark.parametrize(
    "name",
    [
        "frame_{0:04}_cam1.jpg",
        "{3}-frame_{0:04}.jpg",
        "clip{1}/frame_{2:03}.jpg",
        "clip{1}_{2}.jpg",
        "frame_{0}_jpg.rf.{3}.jpg",
    ],
)
def test_frames_are_known_under_the_names_that_tools_give_them(name):
    paths = [name.format(number, number // 20, number % 20, hashed(number)[:8]) for number in range(4000)]
    held = set(held_of(paths))
    assert len(held) == pytest.approx(600, rel=0.3)
    assert sum((one in held) != (other in held) for one, other in pairwise(paths)) < len(held) / 4


def test_renamed_and_resized_copies_are_held_out_together(tmp_path):
    paths = photos(tmp_path, [f"{hashed(number)}.jpg" for number in range(20)])
    twins = {path: save(Image.open(path).resize((96, 72)), tmp_path / f"{path.stem[::-1]}.png") for path in paths}
    train, val = dataset_of(train=[*twins, *twins.values()]).for_training()
    assert len(train) + len(val) == 40 and len(val) >= 5
    assert all((path.name in names(val)) == (twin.name in names(val)) for path, twin in twins.items())


def test_photos_that_only_share_a_roboflow_name_can_be_parted(tmp_path):
    train, val = dataset_of(train=photos(tmp_path, [f"image_jpg.rf.{hashed(n)}.jpg" for n in range(20)])).for_training()
    assert len(train) + len(val) == 20 and 3 <= len(val) <= 6


def test_what_a_network_has_learnt_is_not_held_out(tmp_path):
    paths = photos(tmp_path, [f"{number}.jpg" for number in range(30)])
    dataset = dataset_of(train=paths)
    usual = numbers(dataset.for_training()[1])
    spared = sorted(set(range(30)) - usual)[:4]

    def knowing(learnt):
        return dataset.with_histories([ImageHistory.of([signatures_of(map(str, learnt))], [])])

    assert numbers(knowing(set(paths) - {paths[n] for n in spared}).for_training()[1]) == set(spared)
    with pytest.raises(UserError, match="were trained on 29 of the 30 images"):
        knowing(paths[1:]).for_training()


def test_test_images_that_are_val_images_give_no_verdict(tmp_path):
    train, val, test = photos(tmp_path, ["a.jpg", "b.jpg", "c.jpg"])
    twin = save(photo(1), tmp_path / "d.png")
    assert names(dataset_of(train=[train], val=[val], test=[test, twin]).partition.test.table) == {"c.jpg"}
    assert dataset_of(train=[train], val=[val], test=[val]).partition.test is None


def test_the_released_split_is_the_one_that_the_release_made(tmp_path):
    dataset = dataset_of(train=photos(tmp_path, [f"{number}.jpg" for number in range(40)]))
    assert numbers(dataset.parted_as_released().for_training()[1]) == {19, 26, 34, 35, 36, 38}  # as 334c255 gave
