import pickle
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from yolox_distill import distributed
from yolox_distill.data.dataset import open_dataset
from yolox_distill.data.loading import cache, source
from yolox_distill.data.loading.source import ImageSource
from yolox_distill.distributed import World
from yolox_distill.errors import UserError

BYTES = 12 * (64 * 64 * 3 + 1)


@pytest.fixture
def table(tiny_data):
    return open_dataset(tiny_data).split("train")


@pytest.fixture
def decoded(monkeypatch):
    """The paths that are decoded, as often as they are."""
    paths, read = [], source.read_image
    monkeypatch.setattr(source, "read_image", lambda path, *a, **k: paths.append(path) or read(path, *a, **k))
    return paths


def pixels(images):
    return np.stack([images.image(index) for index in range(len(images))])


@dataclass(frozen=True)
class Threads(World):
    """Ranks that are threads. `hosts` is their barrier, and the list in which they exchange values."""

    def gather(self, value):
        barrier, values = self.hosts
        values[self.rank] = value
        barrier.wait()
        gathered = list(values)
        barrier.wait()
        return gathered


def cached_on_ranks(tables, local_size, folder=None, asked=True):
    hosts = threading.Barrier(len(tables), timeout=20), [None] * len(tables)

    def run(rank):
        images, world = ImageSource(tables[rank], (64, 64)), Threads(rank, len(tables), local_size, hosts)
        images.cache(folder and folder / str(rank), replace(world, local_rank=rank % local_size), asked)
        return images

    with ThreadPoolExecutor(len(tables)) as pool:
        return list(pool.map(run, range(len(tables))))


@pytest.mark.parametrize("on_disk", [False, True])
def test_each_machine_holds_one_copy_and_decodes_each_image_once(on_disk, table, tmp_path, decoded, monkeypatch):
    expected = pixels(ImageSource(table, (64, 64)))
    decoded.clear()
    monkeypatch.setattr(cache, "free_memory", lambda: 1.5 * BYTES)
    ranks = cached_on_ranks([table] * 4, local_size=2, folder=tmp_path if on_disk else None)
    assert all(np.array_equal(pixels(images), expected) for images in ranks)
    assert len(decoded) == 2 * 12
    ranks[0].image(5)[:] = 7
    assert [bool((images.image(5) == 7).all()) for images in ranks] == [True, True, False, False]


def test_ranks_with_other_images_do_not_share(table):
    tables = [table, table.select(range(11, -1, -1))]
    for images, own in zip(cached_on_ranks(tables, local_size=2), tables, strict=True):
        assert np.array_equal(pixels(images), pixels(ImageSource(own, (64, 64))))


def test_without_linuxs_memory_files_each_rank_has_a_copy_that_counts(table, decoded, monkeypatch):
    monkeypatch.setattr(cache, "_HAS_MEMORY_FILES", False)
    first, second = cached_on_ranks([table] * 2, local_size=2)
    assert np.array_equal(pixels(first), pixels(second)) and len(decoded) == 2 * 12
    monkeypatch.setattr(cache, "free_memory", lambda: 1.5 * BYTES)
    with pytest.raises(UserError, match="--cache disk"):
        cached_on_ranks([table] * 2, local_size=2)


@pytest.mark.parametrize(("room", "is_cached"), [(4.1, True), (3.9, False)])
def test_unasked_the_images_are_cached_in_a_quarter_of_the_free_memory(room, is_cached, table, decoded, monkeypatch):
    monkeypatch.setattr(cache, "free_memory", lambda: room * BYTES)
    ranks = cached_on_ranks([table] * 2, local_size=2, asked=False)
    decoded.clear()
    assert np.array_equal(*map(pixels, ranks))
    assert len(decoded) == (0 if is_cached else 2 * 12)


def test_a_spawned_worker_maps_the_cache_and_is_sent_no_pixels(table, decoded):
    images = ImageSource(table, (64, 64))
    images.cache()
    sent = pickle.dumps(images)
    assert len(sent) < BYTES / 10
    assert np.array_equal(pixels(pickle.loads(sent)), pixels(images)) and len(decoded) == 12


@pytest.mark.skipif(not cache._HAS_MEMORY_FILES, reason="needs Linux")
def test_the_memory_is_given_back_with_its_source(table):
    def blocks():
        files = list(Path("/proc/self/fd").iterdir())
        return {file.stat().st_ino for file in files if "image_cache" in str(file.resolve())}

    before, images = blocks(), ImageSource(table, (64, 64))
    images.cache()
    assert len(blocks() - before) == 1
    del images
    assert not blocks() - before


def test_an_unreadable_image_is_left_for_the_loader_to_report(tiny_data, tmp_path):
    images = ImageSource(open_dataset(shutil.copytree(tiny_data, tmp_path / "data")).split("train"), (64, 64))
    Path(images.annotations.paths[3]).write_bytes(b"not an image")
    images.cache()
    with pytest.raises(UserError, match="Cannot read"):
        images.image(3)


@pytest.mark.parametrize(
    ("groups", "files", "gigabytes"),
    [
        ("0::/jobs/7/step", {"jobs/7/step/memory.max": "max", "jobs/7/memory.max": "8000000000"}, 7),
        ("4:memory:/docker/abc\n3:cpu,cpuacct:/", {"memory/memory.limit_in_bytes": "4000000000"}, 3),
        ("0::/", {"memory.max": "max"}, 100),
    ],
    ids=["scheduler", "container of version 1", "no limit"],
)
def test_free_memory_stays_within_the_control_groups_limit(groups, files, gigabytes, tmp_path, monkeypatch):
    for name, text in (files | {"own": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(distributed, "_GROUPS", tmp_path)
    monkeypatch.setattr(distributed, "_OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(distributed.psutil, "virtual_memory", lambda: SimpleNamespace(available=100 * 10**9))
    monkeypatch.setattr(distributed.psutil.Process, "memory_info", lambda _: SimpleNamespace(rss=10**9))
    assert distributed.free_memory() == gigabytes * 10**9
