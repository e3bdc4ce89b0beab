"""The size, the class order and the overrides with which a trained model is opened."""

from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from torch import nn

import yolox_distill as yd
from tests.support.builders import tiny_network
from tests.support.commands import command, exp_file
from tests.support.runs import evaluated
from tests.support.scene import TRAIN, draw_all, label_all, write
from yolox_distill.checkpoint.contents import ModelInfo, load_checkpoint, save_checkpoint
from yolox_distill.data.classes import COCO_CLASSES
from yolox_distill.errors import UserError
from yolox_distill.exp import Exp, get_exp
from yolox_distill.models.network import Architecture


def overridden(words="", exp=None):
    exp = exp or Exp()
    exp.merge(words.split())
    return exp


@pytest.fixture(scope="module")
def ours(tmp_path_factory):
    """Trained at 96 px with max_epoch 7, and scored at 64 px."""
    path = tmp_path_factory.mktemp("ours") / "ours.pth"
    info = ModelInfo(Architecture(0.33, 0.0625, False, 4), ("circle", "square", "star", "triangle"), (96, 96), (64, 64))
    save_checkpoint(path, tiny_network(0.0625, 4), info, run={"settings": {"max_epoch": 7}})
    return path


@pytest.fixture
def run(ours, tiny_teacher, tiny_data, tmp_path, monkeypatch, capsys):
    """Returns the exit status and the messages of a command."""
    monkeypatch.chdir(tmp_path)
    files = {"OURS": ours, "YOLOXS": tiny_teacher, "DATA": tiny_data, "PHOTOS": tiny_data / "val2017"}
    return lambda words: (command(*(files.get(word, word) for word in words.split())), capsys.readouterr().err)


@pytest.mark.parametrize(
    "words",
    [
        "eval --data DATA",
        "side-by-side --data DATA",
        "predict PHOTOS",
        "label PHOTOS",
        "export --output m.pth",
        "train --int8 --data DATA",
    ],
)
def test_a_size_that_nothing_gives_is_asked_for(words, run):
    status, printed = run(f"{words} -c YOLOXS")
    assert status == 1 and "does not record its input size" in printed
    assert not [file for file in Path().rglob("*") if file.is_file()]


def test_the_size_comes_from_an_override_the_file_or_the_exp(ours, tiny_teacher, tmp_path):
    with pytest.raises(UserError, match="size= in Detector"):
        yd.Detector.load(tiny_teacher)
    for file, exp, side in (
        (ours, Exp(), 64),
        (ours, overridden("input_size 128"), 128),
        (ours, overridden("input_size 96"), 64),  # as in its run
        (tiny_teacher, overridden("input_size 128"), 128),
        (tiny_teacher, overridden("input_size 128 width 0.125 depthwise False", get_exp(exp_name="yolox-nano")), 128),
        (tiny_teacher, overridden("width 0.125 depthwise False", get_exp(exp_name="yolox-nano")), 416),
    ):
        assert yd.export(file, tmp_path / "slim.pth", exp=exp).size == (side, side)


def test_a_releases_file_is_known_by_its_name_network_and_classes(tmp_path):
    for name, count, size in (("yolox_nano", 80, (416, 416)), ("yolox_s", 80, None), ("yolox_nano", 3, None)):
        torch.save({"model": tiny_network(0.25, count, depthwise=True).state_dict()}, file := tmp_path / f"{name}.pth")
        with nullcontext() if size else pytest.raises(UserError, match="does not record its input size"):
            assert yd.export(file, tmp_path / "slim.pth").size == size
            assert yd.Detector.load(file).size == size


def test_act_builds_the_network_that_is_exported(run, tiny_data):
    assert run("export -c YOLOXS --tsize 64 --output m.pth act relu")[0] == 0
    assert load_checkpoint("m.pth").info.architecture == Architecture(0.33, 0.125, False, 4, "relu")
    kinds = {type(layer) for layer in evaluated("m.pth", data=tiny_data).network.modules()}
    assert nn.ReLU in kinds and not any(issubclass(kind, nn.SiLU) for kind in kinds)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("export -c OURS act relu", "trained with act silu, not relu"),
        ("eval -c OURS --data DATA width 0.5", "trained with width 0.0625"),
        ("predict PHOTOS -c YOLOXS --tsize 64 width 0.0625", "do not fit"),
        ("predict PHOTOS -c OURS num_classes 5", "has 4 classes, not 5"),
        ("predict PHOTOS -c OURS metric voc", "metric has no effect on predict"),
        ("eval -c OURS --data DATA max_epoch 8", "max_epoch has no effect on eval"),
        ("eval -c OURS --data DATA --metric voc max_dets 300", "with metric voc"),
        ("eval -c OURS --data DATA --tsize 64 input_size 128", "beside --tsize"),
        ("eval -c OURS --data DATA --tsize 64 test_size 128", "--tsize and test_size set one thing"),
        ("export -c OURS --with-nms test_conf 0.1", "Use --with-nms --conf"),
        ("export -c OURS --data DATA class_map {'star':'sun'}", "Rename those with class_names"),
        ("export -c OURS --tsize 96 160", "--tsize 96,160"),
        ("export -c OURS input_size 96 160", "input_size 96,160"),
        ("export -c OURS class_names cat dog", "class_names cat,dog"),
        ("export -c OURS --tsize 96x160", "320,640"),
    ],
)
def test_an_override_that_cannot_take_effect_stops_the_command(words, message, run):
    status, printed = run(words)
    assert status and message in printed


def test_overrides_that_are_true_of_the_checkpoint_pass(run, ours, tiny_data):
    assert run("export -c OURS --output m.pth max_epoch 7 width 0.0625 act silu num_classes 4 input_size 96")[0] == 0
    with pytest.raises(UserError, match="max_epoch has no effect"):
        yd.evaluate(ours, data=tiny_data, max_epoch=8)


def test_a_get_model_that_ignores_act_is_refused(tiny_teacher, tmp_path):
    head = "from yolox_distill.models.network import Architecture\n"
    file = exp_file(tmp_path / "a.py", "def get_model(self): return Architecture(0.33, 0.125, False, 4).build()", head)
    with pytest.raises(UserError, match="does not follow act relu"):
        yd.export(tiny_teacher, tmp_path / "slim.pth", exp=file, act="relu")


def test_cocos_names_in_another_order_do_not_rename_a_coco_network(tmp_path):
    draw_all(tmp_path / "data/valid/images", TRAIN[:1])
    label_all(tmp_path / "data/valid/labels", TRAIN[:1], classes=sorted(COCO_CLASSES))
    write(tmp_path / "data/data.yaml", f"val: valid/images\nnames: {sorted(COCO_CLASSES)}")
    torch.save(tiny_network(0.0625, 80).state_dict(), tmp_path / "coco.pth")
    result = yd.export(tmp_path / "coco.pth", tmp_path / "m.pth", data=tmp_path / "data", test_size=64)
    assert result.classes[:2] == ("person", "bicycle")


@pytest.mark.slow
def test_a_nameless_checkpoint_takes_the_order_that_the_data_shows(assets, few_cells, tmp_path):
    trained, file = assets / "weights/bccd_nano_best_ckpt.pth", tmp_path / "moved.pth"
    weights = load_checkpoint(trained).weights  # of Platelets, RBC and WBC
    torch.save({name: one[[2, 0, 1]] if "cls_preds" in name else one for name, one in weights.items()}, file)
    keywords = {"data": few_cells, "test_size": 128}
    assert yd.export(file, tmp_path / "m.pth", **keywords).classes == ("WBC", "Platelets", "RBC")

    def scores(path):
        return yd.evaluate(path, **keywords).per_class

    assert (moved := scores(file)) == scores(trained) and moved["RBC"]["AP"] > 0.2
    with pytest.raises(UserError, match="the data shows WBC,Platelets,RBC"):
        yd.evaluate(file, class_names=("Platelets", "RBC", "WBC"), **keywords)
