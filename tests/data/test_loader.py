import multiprocessing
import shutil
from collections import namedtuple

import pytest
import torch

from tests.support.builders import CPU, differences, leaves
from yolox_distill.data.dataset import open_dataset
from yolox_distill.data.loading import source as source_module
from yolox_distill.data.loading.augment import Augmentation, Augmenter
from yolox_distill.data.loading.batches import TrainBatches
from yolox_distill.data.loading.loader import TrainLoader, load_in_order
from yolox_distill.data.loading.source import ImageSource
from yolox_distill.errors import UserError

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


def test_an_image_that_breaks_mid_run_is_reported_once_and_replaced(tiny_data, tmp_path, logged):
    folder = shutil.copytree(tiny_data, tmp_path / "data")
    loader = loader_of(folder, workers=2)
    (folder / "train2017/0003.jpg").write_bytes(b"not an image")
    assert [len(batch.images) for batch in loader.load(range(9))] == [4] * 9
    assert len([line for line in logged if "0003.jpg" in line]) == 1

    shutil.rmtree(folder / "train2017")
    with pytest.raises(UserError, match=r"^50 training images in a row"):
        list(loader.load(range(1)))


def test_a_cache_that_does_not_fit_is_refused(tiny_data, monkeypatch):
    monkeypatch.setattr(source_module.psutil, "virtual_memory", lambda: namedtuple("Memory", "available")(100_000))
    with pytest.raises(UserError, match="--cache disk"):
        loader_of(tiny_data).cache(None)


def test_a_small_dev_shm_is_refused_with_the_remedy(tiny_data, monkeypatch, tmp_path):
    monkeypatch.setattr("yolox_distill.data.loading.loader._SHARED_MEMORY", tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(64 * 2**20))
    assert loader_of(tiny_data, workers=4).workers == 4
    with pytest.raises(UserError, match="--shm-size"):
        loader_of(tiny_data, workers=4, batch_size=64, sizes=((640, 640),))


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
