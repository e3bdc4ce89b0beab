import os
import shutil

import numpy as np
import pytest
from PIL import Image

from tests.support.photos import dataset_of, names, photo, photos, save
from yolox_distill.data.dataset import open_dataset
from yolox_distill.data.splitting import copies, signatures
from yolox_distill.data.splitting.copies import find_copies, nearest
from yolox_distill.data.splitting.history import ImageHistory
from yolox_distill.data.splitting.signatures import signatures_of
from yolox_distill.errors import UserError

COPIES = {
    "lossless.png": lambda image: image,
    "smaller.jpg": lambda image: image.resize((64, 48)),
    "stretched.webp": lambda image: image.resize((160, 160), Image.NEAREST),
    "mirrored.jpg": lambda image: image.transpose(Image.FLIP_LEFT_RIGHT),
    "turned.jpg": lambda image: image.transpose(Image.ROTATE_270),
    "grey.jpg": lambda image: image.convert("L"),
}


def signed(paths):
    return signatures_of(map(str, paths))


def fixed_camera(folder, count, colour=lambda pixels: pixels + 25):
    """Each frame has a spot of 4 px somewhere else."""
    scene, paths = np.array(photo(0, (320, 240))).clip(0, 220), []
    for index in range(count):
        pixels, spot = scene.copy(), np.s_[100:104, 20 * index : 20 * index + 4]
        pixels[spot] = colour(pixels[spot])
        paths.append(save(Image.fromarray(pixels), folder / f"{index}.jpg", quality=90))
    return paths


def test_training_loses_every_kind_of_copy_and_nothing_else(tmp_path, logged):
    val, test = photos(tmp_path, ["val.jpg", "test.jpg"], 100)
    own = photos(tmp_path / "train", ["val.jpg", "a_jpg.rf.1.jpg", "b.jpg"])
    made = [save(make(Image.open(val)), tmp_path / name, quality=40) for name, make in COPIES.items()]
    train = [*own, *made, shutil.copy(test, tmp_path / "renamed.jpg"), val]
    namesake = save(photo(50), tmp_path / "a_jpg.rf.2.jpg")
    kept, scored = dataset_of(train=train, val=[val, namesake], test=[test]).for_training()
    assert (list(kept.paths), len(scored)) == (list(map(str, own)), 2)
    assert any("8 of 11 training images are left out" in line for line in logged)


def test_a_run_with_nothing_left_stops(tmp_path):
    paths = photos(tmp_path, ["a.jpg", "b.jpg"])
    with pytest.raises(UserError, match=r"Every training image is also a val image.*a\.jpg"):
        dataset_of(train=paths, val=paths).for_training()


def test_the_photos_of_a_fixed_camera_are_no_copies(tmp_path):
    frames = fixed_camera(tmp_path, 12)
    copy = save(Image.open(frames[7]), tmp_path / "copy.jpg", quality=80)
    assert find_copies(signed([*frames[:6], copy]), signed(frames[6:])) == [(6, 1)]


def test_a_light_of_another_colour_makes_another_photo(tmp_path):
    paths = []
    for colour in ((220, 40, 40), (40, 132, 40)):  # equally bright
        image = photo(0, (320, 240))
        image.paste(colour, (50, 50, 62, 62))
        paths.append(save(image, tmp_path / f"{len(paths)}.png"))
    assert find_copies(signed(paths)) == []


@pytest.mark.slow
def test_bccd_keeps_its_two_photos_of_one_slide(assets):
    train, val = open_dataset(assets / "data/bccd").for_training()
    assert (len(train), len(val)) == (205, 87)
    assert "BloodImage_00038.jpg" in names(train) and "BloodImage_00037.jpg" in names(val)


def test_only_a_changed_file_is_decoded_again(tmp_path, monkeypatch):
    paths = photos(tmp_path, ["a.bmp", "b.bmp"])
    paths.append(save(photo(0).resize((64, 48)), tmp_path / "c.png"))
    assert find_copies(signed(paths)) == [(2, 0)]
    decoded, read = [], signatures.read_image
    monkeypatch.setattr(signatures, "read_image", lambda path, **size: decoded.append(path) or read(path, **size))
    assert (find_copies(signed(paths)), decoded) == ([(2, 0)], [])
    before = paths[1].stat()
    os.utime(save(photo(0), paths[1]), ns=(before.st_atime_ns, before.st_mtime_ns))  # of the same size and date
    assert (find_copies(signed(paths)), decoded) == ([(1, 0), (2, 0)], [str(paths[1])])


@pytest.mark.parametrize("in_the_way", ["cache", "cache/thumbnails-1.sqlite"])
def test_a_cache_that_cannot_be_used_changes_no_result(tmp_path, monkeypatch, in_the_way):
    monkeypatch.setenv("YOLOX_DISTILL_CACHE", str(tmp_path / "cache"))
    (tmp_path / in_the_way).parent.mkdir(exist_ok=True)
    (tmp_path / in_the_way).write_text("not a database" * 20)
    assert find_copies(signed([save(photo(0), tmp_path / name) for name in ("a.jpg", "b.png")])) == [(1, 0)]


def test_the_pairs_compared_grow_in_proportion_where_all_images_are_alike(tmp_path, monkeypatch):
    compared = []
    monkeypatch.setattr(copies, "is_same_picture", lambda *pair: compared.append(pair))
    frames = signed(fixed_camera(tmp_path, 16, lambda pixels: pixels + 21))
    find_copies(frames.select(np.arange(8)), frames.select(np.arange(8, 16)))
    assert len(compared) == 8 * 3


def test_the_search_finds_what_brute_force_does():
    rng = np.random.default_rng(0)
    points = rng.normal(size=(3000, 50)).astype(np.float32)
    queries = points[::3] + rng.normal(0, 0.03, (1000, 50)).astype(np.float32)
    assert nearest(queries, points, 2)[:, 0].tolist() == list(range(0, 3000, 3))
    exact = np.argsort(np.square(queries[:9, None] - points[:100]).sum(2), axis=1)[:, :3]
    assert nearest(queries[:9], points[:100], 3).tolist() == exact.tolist()
    assert nearest(queries[:1], points[:1], 2).tolist() == [[0, -1]]


def test_a_history_knows_its_images_resized_and_after_they_are_gone(tmp_path):
    learnt, unseen, new = (photos(tmp_path / str(seed), ["a.jpg", "b.jpg"], seed) for seed in (0, 10, 20))
    record = ImageHistory.of([signed(learnt)], [signed(unseen)]).as_record()
    resized = [save(Image.open(path).resize((100, 100)), path.with_suffix(".png")) for path in (learnt[0], unseen[0])]
    learnt[0].unlink()
    found = ImageHistory.of_record(record).has_learnt(signed([*resized, learnt[1], unseen[1], *new]))
    assert found.tolist() == [True, False, True, False, False, False]


def test_a_history_takes_no_new_photo_of_a_fixed_camera_for_a_known_one(tmp_path):
    frames = fixed_camera(tmp_path, 8)
    history = ImageHistory.of([signed(frames[:6])], [])
    assert history.has_learnt(signed(frames[5:])).tolist() == [True, False, False]
