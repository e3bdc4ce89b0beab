import gc
import multiprocessing
import os
import shutil
from collections import namedtuple

import pytest
import torch

from tests.support.builders import CPU, differences, leaves
from tests.support.plans import built
from yolox_distill.data.dataset import open_dataset
from yolox_distill.data.loading import loader as loader_module
from yolox_distill.data.loading.augment import Augmentation, Augmenter
from yolox_distill.data.loading.batches import TrainBatches
from yolox_distill.data.loading.loader import TrainLoader, load_in_order
from yolox_distill.data.loading.source import ImageSource
from yolox_distill.errors import UserError
from yolox_distill.exp import Exp, get_exp

SIZES = ((64, 64), (96, 96), (128, 128))


def loader_of(folder, workers=0, **changes):
    augmenter = Augmenter(ImageSource(open_dataset(folder).split("train"), (64, 64)), Augmentation())
    settings = {"batch_size": 4, "seed": 0, "sizes": SIZES, "mosaic_steps": 12} | changes
    return TrainLoader(TrainBatches(augmenter, **settings), workers, CPU)


def contents(loader, steps=range(8, 14)):
    return leaves([batch.tensors() for batch in loader.load(steps)])


def test_batches_depend_on_seed_and_step_alone(tiny_data, tmp_path):
    expected = contents(loader_of(tiny_data))
    assert not differences(expected, contents(loader_of(tiny_data, workers=2)))
    assert not differences(expected, leaves([batch.tensors() for batch in loader_of(tiny_data).load(range(14))][8:]))
    for file in (None, tmp_path / "cache"):
        cached = loader_of(tiny_data, workers=1)
        cached.cache(file)
        assert not differences(expected, contents(cached))
    assert differences(expected, contents(loader_of(tiny_data, seed=1)))


def test_ranks_share_out_the_batch_of_one_process(tiny_data):
    (whole,) = loader_of(tiny_data).load(range(1))
    for rank in range(2):
        (share,) = loader_of(tiny_data, rank=rank, ranks=2).load(range(1))
        assert torch.equal(share.images, whole.images[rank::2])
    assert (whole.images.dtype, whole.targets.boxes.dtype) == (torch.uint8, torch.float32)


def test_an_epoch_starts_a_sample_from_every_image_and_the_size_holds_for_ten_steps(tiny_data, monkeypatch):
    loader, asked = loader_of(tiny_data, batch_size=5), []
    sample = loader.batches.augmenter.sample
    monkeypatch.setattr(loader.batches.augmenter, "sample", lambda *args: asked.append(args) or sample(*args))
    list(loader.load(range(9, 15)))
    assert {index for index, *_ in asked[:15]} == {index for index, *_ in asked[15:]} == set(range(12))
    assert [mosaic for *_, mosaic in asked] == [True] * 15 + [False] * 15
    sizes = [{loader.batches.size_at(step) for step in range(start, start + 10)} for start in range(0, 300, 10)]
    assert {len(within) for within in sizes} == {1}
    assert set().union(*sizes) == set(SIZES)


def cut_short(file):
    file.write_bytes(file.read_bytes()[:900])


def test_an_image_that_was_damaged_all_along_is_reported_once_and_replaced(tiny_data, tmp_path, logged):
    folder = shutil.copytree(tiny_data, tmp_path / "data")
    cut_short(folder / "train2017/0003.jpg")
    assert [len(batch.images) for batch in loader_of(folder, workers=2).load(range(9))] == [4] * 9
    assert len([line for line in logged if "0003.jpg" in line]) == 1


@pytest.mark.parametrize(
    ("harm", "workers", "cause"),
    [
        (cut_short, 1, "0003.jpg: it is cut short"),
        (lambda file: file.write_bytes(b""), 0, "0003.jpg: it is empty"),
        (lambda file: file.unlink(), 1, "0003.jpg: No such file"),
        (lambda file: shutil.rmtree(file.parent), 0, "jpg: No such file"),
    ],
)
def test_an_image_that_breaks_mid_run_stops_it(tiny_data, tmp_path, harm, workers, cause):
    folder = shutil.copytree(tiny_data, tmp_path / "data")
    loader = loader_of(folder, workers)
    loader.trial_batch()
    harm(folder / "train2017/0003.jpg")
    with pytest.raises(UserError, match=f"^A training image has vanished or become unreadable.*{cause}.*--resume"):
        list(loader.load(range(12, 15)))


def test_many_images_that_are_damaged_past_their_header_stop_the_run(tiny_data, tmp_path):
    folder = shutil.copytree(tiny_data, tmp_path / "data")
    for file in sorted(folder.glob("train2017/*"))[:6]:
        cut_short(file)
    with pytest.raises(UserError, match="At least 6 of 12 training images are unreadable"):
        list(loader_of(folder).load(range(12, 15)))


def test_a_small_dev_shm_is_refused_with_the_remedy(tiny_data, monkeypatch, tmp_path):
    monkeypatch.setattr("yolox_distill.data.loading.loader._SHARED_MEMORY", tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(64 * 2**20))
    assert loader_of(tiny_data, workers=4).workers == 4
    with pytest.raises(UserError, match="--shm-size"):
        loader_of(tiny_data, workers=4, batch_size=64, sizes=((640, 640),))


@pytest.mark.parametrize(
    ("cores", "ranks", "shared_gigabytes", "free_gigabytes", "workers"),
    [
        (12, 1, 64, 256, 12),
        (64, 8, 64, 512, 8),
        (2, 4, 64, 256, 1),
        (128, 1, 64, 256, 16),
        (32, 1, 3, 256, 7),  # half of 3 GB holds 2 batches of 100 MB for each of 7
        (32, 1, 64, 8, 5),  # and an eighth of 8 GB for 5
        (32, 1, 0.064, 256, 4),  # which is then refused
    ],
)
def test_the_workers_follow_the_cores_as_far_as_memory_allows(
    cores, ranks, shared_gigabytes, free_gigabytes, workers, monkeypatch
):
    monkeypatch.setattr(loader_module, "usable_cores", lambda: cores)
    monkeypatch.setattr(loader_module, "_free_shared_memory", lambda: shared_gigabytes * 1e9)
    monkeypatch.setattr(loader_module, "free_memory", lambda: free_gigabytes * 1e9)
    assert loader_module.choose_workers(ranks, batch_bytes=10**8) == workers


def test_a_number_of_workers_that_the_user_gives_wins(tiny_data, monkeypatch):
    class Halving(Exp):
        def __init__(self):
            super().__init__()
            self.data_num_workers //= 2

    overridden = Exp()
    overridden.merge(["data_num_workers", "4"])
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(9), raising=False)
    monkeypatch.setattr(os, "cpu_count", lambda: 9)
    small = ("depth", 0.33, "width", 1 / 64, "input_size", 64, "batch_size", 4, "data_dir", tiny_data)
    exps = Exp(), get_exp(None, "yolox-nano"), Halving(), overridden
    assert [built(exp, *small).loader.workers for exp in exps] == [9, 9, 2, 4]


class FrozenObjects:
    def __getitem__(self, key):
        return gc.get_freeze_count()


def test_a_worker_freezes_what_it_inherits_and_this_process_is_left_alone(monkeypatch):
    before = gc.get_freeze_count()
    counted = gc.get_freeze_count
    monkeypatch.setattr(gc, "get_freeze_count", lambda: counted() + 375)  # Python 3.12 starts with some.
    (in_worker,) = load_in_order(FrozenObjects(), range(1), 1, pin_memory=False)
    assert in_worker > before + 10_000
    assert counted() == before


class Failing:
    def __getitem__(self, key):
        return 1 // (3 - key)


def test_no_worker_outlives_its_loader_even_while_a_traceback_is_held():
    before = set(multiprocessing.active_children())
    items = load_in_order(Failing(), range(9), 2, pin_memory=False)
    assert next(items) == 0
    assert len(set(multiprocessing.active_children()) - before) == 2
    items.close()
    assert set(multiprocessing.active_children()) == before
    with pytest.raises(ZeroDivisionError) as held:
        list(load_in_order(Failing(), range(9), 2, pin_memory=False))
    assert held.tb and set(multiprocessing.active_children()) == before
