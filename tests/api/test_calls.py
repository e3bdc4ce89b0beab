import argparse
import inspect
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest
import torch

import yolox_distill as yd
from tests.api.global_state import changes_since, snapshot
from tests.support.builders import tiny_network
from tests.support.commands import command, parser_of, scored
from tests.support.plans import SETTING_NAMES, requested
from tests.support.processes import REPOSITORY
from yolox_distill.checkpoint.releases import ARCHITECTURES, MIRROR_VARIABLE
from yolox_distill.errors import Interrupted
from yolox_distill.models.network import Architecture
from yolox_distill.training.monitor import Monitor

# Flags that are a positional argument of the calls, or that only a program needs.
OTHER_FLAGS = {"help", "json", "exp_file", "name", "ckpt", "test", "dynamic", "output_name"}
OTHER_FLAGS |= {"devices", "num_machines", "machine_rank", "dist_url", "dist_backend"}
CELL = """
import yolox_distill as yd
from tests.support import light

class Small(yd.Exp):
    depth, width, input_size, test_size, multiscale_range = 0.33, 0.0625, 64, 64, 0
    batch_size, max_epoch, seed, data_num_workers, teacher_check_images = 4, 1, 0, 0, 0
    test_conf = 0.0
    note = "mine"

    def get_model(self):
        return light.Exp.get_model(self)
"""


@pytest.fixture(scope="module")
def small():
    """An Exp class as a notebook makes it: in `__main__`, from no file."""
    namespace = {"__name__": "__main__"}
    exec(compile(CELL, "<cell 1>", "exec"), namespace)
    return namespace["Small"]


@pytest.fixture(scope="module")
def distilled(small, tiny_data, light_teacher, tmp_path_factory):
    return yd.train(
        small,
        **{key: str(file) for key, file in light_teacher.items()},
        data=tiny_data,
        output_dir=tmp_path_factory.mktemp("runs"),
    )


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def same_weights(first, second):
    first, second = (torch.load(result.folder / "latest_ckpt.pth")["model"] for result in (first, second))
    return all(torch.equal(first[name], second[name]) for name in first)


def signal_after_the_first_step(monkeypatch, number):
    stepped = Monitor.stepped
    monkeypatch.setattr(Monitor, "stepped", lambda self, n: (stepped(self, n), n == 1 and signal.raise_signal(number)))


def test_a_notebook_s_class_is_distilled(distilled):
    saved = torch.load(distilled.best_checkpoint)
    assert distilled.folder.name == "small"
    assert saved["ap"] == distilled.best_ap
    assert saved["run"]["losses"]


@pytest.mark.slow
def test_a_second_call_on_a_thread_repeats_the_first(distilled, small, tiny_data, light_teacher):
    exp = small()
    with ThreadPoolExecutor(1) as thread:
        again = thread.submit(yd.train, exp, **light_teacher, data=tiny_data, data_num_workers=1).result()
    assert same_weights(again, distilled)
    assert vars(exp) == {}


@pytest.mark.slow
def test_calls_leave_the_process_as_it_was(distilled, small, tiny_data, light_teacher, monkeypatch):
    # As on a GPU, and as under an Exp's own loader.
    def activate(_):
        torch.backends.cudnn.benchmark = True
        np.random.seed(1)

    monkeypatch.setattr("yolox_distill.precision.Precision.activate", activate)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
    with torch.no_grad():
        before = snapshot()
        again = yd.train(small, **light_teacher, data=tiny_data)
        assert not changes_since(before)
        yd.evaluate(again.best_checkpoint, exp=small, data=tiny_data)
        assert not changes_since(before)
        with pytest.raises(yd.UserError):
            yd.train(small, data=tiny_data, num_classes=9)
        assert not changes_since(before)
    assert same_weights(again, distilled)


@pytest.mark.slow
def test_an_interrupt_is_a_keyboard_interrupt_and_can_be_resumed(
    distilled, small, tiny_data, light_teacher, monkeypatch
):
    signal_after_the_first_step(monkeypatch, signal.SIGINT)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            yd.train(small, **light_teacher, data=tiny_data)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert same_weights(yd.train(small, **light_teacher, data=tiny_data, resume=True), distilled)


def test_sigterm_reaches_the_program_s_handler_once_the_run_is_saved(small, tiny_data, monkeypatch):
    signal_after_the_first_step(monkeypatch, signal.SIGTERM)
    latest, saved_steps = Path("YOLOX_outputs/small/latest_ckpt.pth"), []
    previous = signal.signal(
        signal.SIGTERM, lambda *_: saved_steps.append(torch.load(latest)["training"]["progress"]["step"])
    )
    try:
        with pytest.raises(Interrupted):
            yd.train(small, data=tiny_data)
    finally:
        signal.signal(signal.SIGTERM, previous)
    assert saved_steps == [1]


@pytest.mark.slow
def test_evaluate_gives_the_command_s_figures(assets):
    weights, data = assets / "weights/yolox_nano_coco.pth", assets / "data/coco50"
    more = {"latency": True, "plots": "plots", "device": torch.device("cpu")}
    scores = yd.evaluate(str(weights), data=data, split="train", test_size=128, **more)
    figures = scored(Path(), "-c", weights, "--data", data, "--split=train", "--tsize=128", "--best-f1")
    assert scores.ap == figures["AP"] > 0.01
    assert asdict(scores.best_f1) == figures["best_f1"] and scores.latency_ms > 0
    assert "best F1" in scores.report() and f"{scores.latency_ms:.1f} ms" in scores.report()
    assert (scores.as_json()["best_f1"], scores.as_json()["latency_ms"]) == (figures["best_f1"], scores.latency_ms)
    assert len(list(Path("plots").glob("*.png"))) == 3


@pytest.mark.slow
def test_compare_trains_both_students(distilled, small, tiny_data, light_teacher):
    comparison = yd.compare(small, **light_teacher, data=tiny_data, recipes="cwd", seeds=1, device="cpu", seed=7)
    assert (list(comparison.distilled), comparison.seeds, len(comparison.baseline.aps)) == (["cwd"], [7], 1)


@pytest.mark.parametrize(
    ("exp", "width", "name"),
    [
        ("yolox-tiny", 0.375, "yolox_tiny"),
        (REPOSITORY / "exps/default/yolox_m.py", 0.75, "yolox_m"),
        (str(REPOSITORY / "exps/default/yolox_x.py"), 1.25, "yolox_x"),
        (yd.Exp, 1.0, None),
    ],
)
def test_an_exp_comes_in_any_form(exp, width, name):
    exp = requested(yd.train, exp).settings
    assert (exp.width, exp.exp_name) == (width, name)


def test_settings_are_python_values_and_count_as_overrides(small):
    settings = {"input_size": np.array([64, 96]), "basic_lr_per_img": np.float64(1e-5), "max_grad_norm": None}
    settings |= {"class_names": ["it's, a", "細胞"], "distill": {"cwd": 2}, "note": None}
    asked = requested(yd.train, small, teacher="yolox-l", data=Path("a b"), **settings)
    exp = asked.settings
    assert [getattr(exp, key) for key in settings] == [(64, 96), 1e-5, None, ("it's, a", "細胞"), {"cwd": 2.0}, None]
    assert exp.data_dir == "a b"
    assert asked.overridden == {*settings, "data_dir"}


def test_a_folder_s_name_is_not_parsed():
    exp = requested(yd.train, "yolox-s", teacher="yolox-l", data="none", unlabeled=Path("null")).settings
    assert (exp.data_dir, exp.unlabeled_dir) == ("none", "null")


def test_teachers_are_files_and_names_in_their_order():
    teachers = ["hf:./models/dino/", Path("~/a.pth"), "timm:resnet50.a1_in1k", "yolox-l"]
    options = requested(yd.train, "yolox-s", teacher=teachers, teacher_exp="a.py").options
    assert options.teacher == [teachers[0], str(Path.home() / "a.pth"), *teachers[2:]]
    assert options.teacher_exp == [Path("a.py")]


@pytest.mark.slow
def test_an_exp_may_bring_its_own_teacher(small, tiny_data):
    class Taught(small):
        def get_teacher(self):
            return tiny_network(0.125, num_classes=4)

    result = yd.train(Taught, data=tiny_data, distill="cwd", batch_size=12)
    assert "cwd" in str(torch.load(result.best_checkpoint)["run"]["losses"])


@pytest.mark.slow
def test_a_release_in_the_cache_is_used_by_name(small, tiny_data, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setenv(MIRROR_VARIABLE, tmp_path.as_uri())  # so that a fault cannot start a download
    (tmp_path / "hub/checkpoints").mkdir(parents=True)
    monkeypatch.setitem(ARCHITECTURES, "yolox-s", Architecture(0.33, 0.0625, False, 80))
    release = tiny_network(0.0625, num_classes=80, seed=3).state_dict()
    torch.save({"model": release}, tmp_path / "hub/checkpoints/yolox_s.pth")
    settings = {"batch_size": 12, "basic_lr_per_img": 1e-12, "distill": "cwd"}
    standard = type("Standard", (small,), {"get_model": yd.Exp.get_model})
    result = yd.train(standard, teacher="yolox-s", checkpoint="yolox-s", data=tiny_data, **settings)
    saved, stem = torch.load(result.best_checkpoint), "backbone.backbone.stem.conv.conv.weight"
    assert "cwd" in str(saved["run"]["losses"])
    torch.testing.assert_close(saved["model"][stem], release[stem])
    assert yd.Detector.load("yolox-s").classes[:2] == ("person", "bicycle")


@pytest.mark.parametrize(
    ("call", "name"), [(yd.train, "train"), (yd.evaluate, "eval"), (yd.export, "export"), (yd.compare, None)]
)
def test_every_flag_is_a_keyword_and_every_argument_is_described(call, name):
    parameters = set(inspect.signature(call).parameters)
    described = re.findall(r"^    ([\w, ]+): ", inspect.getdoc(call), re.M)
    assert parameters == set(", ".join(described).split(", "))
    for action in parser_of(name)._actions if name else ():
        spellings = {action.dest, *(flag.lstrip("-").replace("-", "_") for flag in action.option_strings)}
        if action.option_strings and action.help != argparse.SUPPRESS:
            assert spellings & {*parameters, *SETTING_NAMES, *OTHER_FLAGS}, action.option_strings


def test_the_keywords_reach_the_options():
    by_default = requested(yd.train, "yolox-s").options
    assert by_default == requested(command, "train", "-n", "yolox-s").options
    given = {"legacy": True, "resume": True, "allow_changes": True, "fp16": True, "compile": True, "device": "cpu"}
    given |= {"cache": "disk", "accumulate": 2, "tracker": "wandb", "checkpoint": Path("yolox-s")}
    assert vars(requested(yd.train, "yolox-s", **given).options) == vars(by_default) | given


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: yd.train("yolox-z"), "Did you mean"),
        (lambda: yd.train("exps/none.py"), "no Python file"),
        (lambda: yd.train(dict), "must be an Exp"),
        (lambda: yd.train("yolox-s", max_epochs=3), "Did you mean 'max_epoch'"),
        (lambda: yd.train("yolox-s", techer="a.pth"), "Did you mean 'teacher'"),
        (lambda: yd.train("yolox-s", max_epoch=2.5), "whole number"),
        (lambda: yd.train("yolox-s", exp_name=object()), "exp_name cannot be"),
        (lambda: yd.train("yolox-s", data="a", data_dir="b"), "Pass one of them"),
        (lambda: yd.train("yolox-s", distill="cwd"), "without a teacher"),
        (lambda: yd.train("yolox-s", teacher=torch.nn.Identity()), "Save it to a file"),
        (lambda: yd.train("yolox-s", cache="gpu"), "one of ram, disk"),
        (lambda: yd.train("yolox-s", accumulate=0), "from 1"),
        (lambda: yd.train("yolox-s", device="tpu"), "not a device"),
        (lambda: yd.compare("yolox-s", teacher="a.pth", seeds=0), "from 1"),
        (lambda: yd.compare("yolox-s"), "needs a teacher"),
        (lambda: yd.compare("yolox-s", teacher="a.pth", fp61=True), "Did you mean 'fp16'"),
        (lambda: yd.evaluate("none.pth"), "no checkpoint file"),
    ],
)
def test_a_mistake_is_a_user_error(call, message, tmp_path):
    with pytest.raises(yd.UserError, match=message):
        call()
    assert not list(tmp_path.glob("*/[!.]*"))  # the lock of a run folder is a hidden file
