import gc
import importlib
import os
import sqlite3
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

import pytest
import torch
from loguru import logger

from tests.support import light
from tests.support.builders import tiny_network
from yolox_distill.commands import compare
from yolox_distill.data.synthetic import write_sample
from yolox_distill.exp import Exp
from yolox_distill.exporting import clock
from yolox_distill.models import pruning
from yolox_distill.training import pictures

# Nothing listens there, so no test, and no process that one starts, asks for a real release.
os.environ["YOLOX_DISTILL_RELEASES_URL"] = "http://127.0.0.1:9"
# Nor does any write into the user's own cache.
_CACHE = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
os.environ["YOLOX_DISTILL_CACHE"] = _CACHE.name
# CUDA reads CUDA_VISIBLE_DEVICES once, so let it do that before any test hides the GPU.
torch.cuda.is_available()
# At its default pace, the collector takes a tenth of the tests' time walking the objects of imported libraries.
gc.set_threshold(50_000)


@pytest.fixture(autouse=True)
def small_side_work(request, monkeypatch):
    """Timing, drawing and pruning run at a fraction of their size, except in a test marked `full_size`."""
    if request.node.get_closest_marker("full_size"):
        return
    for module, sizes in (
        (clock, {"_LEAST_ROUNDS": 1, "_LEAST_SECONDS": 0, "_PASSES_A_TURN": 1, "_SECONDS_A_TURN": 0}),
        (pictures, {"_SIDE": 64}),
        (pruning, {"_MOST_IMAGES": 32}),
        (pruning.fitting, {"_POSITIONS": 1024}),
    ):
        for name, size in sizes.items():
            monkeypatch.setattr(module, name, size)
    # An export takes seconds, so a comparison of one student is not timed.
    monkeypatch.setattr(compare, "_latencies", lambda *_: ("not measured", 1.0, 1.0))


@pytest.fixture(autouse=True)
def unsynced_cache(monkeypatch):
    """Spares the cache of thumbnails its waits for the disk, which would take longer than most tests."""
    connect = sqlite3.connect

    def unsynced(*arguments, **options):
        database = connect(*arguments, **options)
        database.execute("PRAGMA synchronous = OFF")
        return database

    monkeypatch.setattr(sqlite3, "connect", unsynced)


@pytest.fixture(scope="session", autouse=True)
def one_onnx_registry():
    """Lets all exports share torch's table of ONNX operators, which takes longer to build than a small file."""
    export = torch.onnx.export

    def first_export(*arguments, **options):
        torch.onnx.export = export
        with suppress(ImportError, AttributeError):  # It is private, so another torch may only be slower.
            registry = importlib.import_module("torch.onnx._internal.exporter._registration").ONNXRegistry
            registry.from_torchlib = staticmethod(cache(registry.from_torchlib))
        return export(*arguments, **options)

    torch.onnx.export = first_export


@pytest.fixture(scope="session")
def assets():
    """The folder of real data, weights and reference values, which the repository does not hold."""
    folder = os.environ.get("YOLOX_DISTILL_ASSETS")
    if not folder:
        pytest.skip("set YOLOX_DISTILL_ASSETS to the folder with data/, weights/ and reference/")
    return Path(folder).resolve()


@pytest.fixture(scope="session")
def few_cells(assets, tmp_path_factory):
    """BCCD, cut down to 26 training images and six for validation."""
    source, folder = assets / "data/bccd", tmp_path_factory.mktemp("bccd")
    (folder / "ImageSets/Main").mkdir(parents=True)
    for part in ("Annotations", "JPEGImages"):
        (folder / part).symlink_to(source / part)
    for split, stride in (("train", 8), ("val", 17)):
        names = (source / f"ImageSets/Main/{split}.txt").read_text().split()
        (folder / f"ImageSets/Main/{split}.txt").write_text("\n".join(names[::stride]))
    return folder


@pytest.fixture(scope="session")
def tiny_data(tmp_path_factory):
    """Twelve training images and five for validation, of four classes, at 64 px."""
    folder = tmp_path_factory.mktemp("data") / "shapes"
    write_sample(folder, train_images=12, val_images=5, side=64)
    return folder


@pytest.fixture(scope="session")
def tiny_teacher(tmp_path_factory):
    """Random weights for `tiny_data`, saved as YOLOX saves them."""
    path = tmp_path_factory.mktemp("teacher") / "teacher.pth"
    torch.save({"model": tiny_network(0.125, num_classes=4, seed=1).state_dict()}, path)
    return path


@pytest.fixture
def tiny_overrides(tiny_data, tmp_path):
    """The overrides for two epochs of three steps on `tiny_data`."""
    settings = "depth 0.33 width 0.0625 input_size 64 test_size 64 multiscale_range 0 batch_size 4 max_epoch 2 seed 0"
    settings += " basic_lr_per_img 0.005 data_num_workers 0 print_interval 2 eval_interval 1 teacher_check_images 0"
    return [*settings.split(), "data_dir", str(tiny_data), "output_dir", str(tmp_path / "runs"), "exp_name", "run"]


@pytest.fixture
def tiny_exp(tiny_overrides):
    exp = Exp()
    exp.merge(tiny_overrides)
    return exp


@pytest.fixture
def light_exp(tiny_overrides):
    """For a test to which the network is of no matter. Its runs take a fraction of the time of `tiny_exp`'s."""
    exp = light.Exp()
    exp.merge(tiny_overrides)
    return exp


@pytest.fixture(scope="session")
def light_teacher(tmp_path_factory):
    """The keywords that name a teacher with random weights in the network of `light_exp`."""
    exp, path = light.Exp(), tmp_path_factory.mktemp("teacher") / "teacher.pth"
    exp.num_classes = 4
    torch.manual_seed(1)
    torch.save({"model": exp.get_model().state_dict()}, path)
    return {"teacher": path, "teacher_exp": Path(light.__file__)}


@pytest.fixture
def logged():
    """The log lines of the test, as "LEVEL message"."""
    lines = []
    sink = logger.add(lambda line: lines.append(str(line)), format="{level} {message}")
    yield lines
    # The command line replaces all sinks with its own.
    with suppress(ValueError):
        logger.remove(sink)


@pytest.fixture
def gpu(request):
    """The device of a test marked `gpu`."""
    return torch.device("cpu") if request.config.getoption("--rehearse") else torch.device("cuda", 0)


def pytest_configure(config):
    config.addinivalue_line("markers", "full_size: times, draws and prunes as a real run does")


def pytest_addoption(parser):
    parser.addoption("--rehearse", action="store_true", help="run the tests that take the `gpu` fixture on the CPU")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Hides the GPU from a test that is not marked `gpu`, since many are bit for bit, which only a CPU is.

    A fixture could not: those of a module or of the session would be set up before it.
    """
    with pytest.MonkeyPatch.context() as patch:
        if not item.get_closest_marker("gpu") or item.config.getoption("--rehearse"):
            patch.setattr(torch.cuda, "is_available", lambda: False)
            patch.setattr(torch.cuda, "device_count", lambda: 0)
            patch.setenv("CUDA_VISIBLE_DEVICES", "-1")  # for the processes that it starts
        return (yield)


def pytest_runtest_setup(item):
    rehearsed = item.config.getoption("--rehearse") and "gpu" in item.fixturenames
    if item.get_closest_marker("gpu") and not (rehearsed or torch.cuda.is_available()):
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def hub():
    """For tests that load real models by name."""
    huggingface_hub = pytest.importorskip("huggingface_hub")
    try:
        huggingface_hub.hf_hub_download("facebook/dinov2-small", "config.json")
    except Exception as error:
        pytest.skip(f"the Hugging Face hub cannot be reached ({type(error).__name__})")
