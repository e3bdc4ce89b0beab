import pickle
import sys
from pathlib import Path
from types import ModuleType

import pytest
import torch

from tests.support.commands import command, exp_file
from tests.support.plans import SETTING_NAMES, built
from tests.support.scene import write
from yolox_distill import models
from yolox_distill.errors import UserError
from yolox_distill.exp import Exp, get_exp

ROOT = Path(__file__).parents[2]


def test_yolox_means_this_package_in_an_exp_file_and_nowhere_else(tmp_path, monkeypatch):
    real = ModuleType("yolox")
    monkeypatch.setitem(sys.modules, "yolox", real)
    body = """
    def look(self):
        import sys, yolox.models.yolo_head as head
        return head.YOLOXHead, sys.modules["yolox"]
    """
    paths = list(sys.path)
    exp = get_exp(exp_file(tmp_path / "my exp.v2.py", body))
    assert isinstance(exp, Exp) and exp.exp_name == "my exp.v2"
    assert exp.look() == (models.YOLOXHead, real)
    assert sys.path == paths
    assert [name for name in sys.modules if name.partition(".")[0] == "yolox"] == ["yolox"]


def test_files_and_siblings_of_the_same_name_do_not_collide(tmp_path):
    for folder, width in (("teacher", 0.5), ("student", 0.25)):
        exp_file(tmp_path / folder / "common.py", f"width = {width}")
        write(tmp_path / folder / "exp.py", "import common\nclass Exp(common.Exp): pass")
    exps = [get_exp(tmp_path / folder / "exp.py") for folder in ("teacher", "student", "teacher")]
    assert [exp.width for exp in pickle.loads(pickle.dumps(exps))] == [0.5, 0.25, 0.5]
    assert "common" not in sys.modules


@pytest.mark.parametrize("source", ["recipes.base.small", "yolox.exp.default.yolox_tiny"])
def test_a_parent_may_come_from_the_working_folder_or_from_yolox(source, tmp_path, monkeypatch):
    exp_file(tmp_path / "recipes" / "base" / "small.py", "width = WIDTH", "from .sizes import WIDTH\n")
    write(tmp_path / "recipes" / "base" / "sizes.py", "WIDTH = 0.375")
    monkeypatch.chdir(tmp_path)
    file = write(tmp_path / "mine" / "exp.py", f"from {source} import Exp as Base\nclass Exp(Base): pass")
    assert get_exp(file).width == 0.375


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("width = 1 / 0", r"exp.py, line 3: ZeroDivisionError.*\n    width = 1 / 0"),
        ("width = (", "exp.py, line 3: SyntaxError"),
        ("def __init__(self):\n    import no_such_module", "line 4: ModuleNotFoundError.*'no_such_module'"),
        ("from yolox.models import YoloxHead; YoloxHead(1)", "line 3: .*yolox.models.YoloxHead is not supported"),
        ("import sibling", "sibling.py, line 2: NameError"),
        *(
            (f"def {hook}(self, *_):\n    return {{}}['key']", "exp.py, line 4: KeyError")
            for hook in ("get_data", "get_model", "get_lr_scheduler", "get_optimizer", "get_eval_loader")
        ),
    ],
)
def test_an_error_shows_the_users_own_line(body, message, tmp_path, tiny_overrides):
    write(tmp_path / "sibling.py", "\nundefined")
    with pytest.raises(UserError, match=message):
        built(get_exp(exp_file(tmp_path / "exp.py", body)), *tiny_overrides).preflight()


def test_an_error_in_the_middle_of_a_run_shows_the_line_too(tmp_path, tiny_overrides, capsys):
    body = "def get_lr_scheduler(self, *_): return self\ndef update_lr(self, step): return 0.01 / (2 - step)"
    assert command("train", "-f", exp_file(tmp_path / "exp.py", body), "--device", "cpu", *tiny_overrides) == 1
    assert "exp.py, line 4: ZeroDivisionError" in capsys.readouterr().err


def test_a_file_without_an_exp_is_refused(tmp_path):
    with pytest.raises(UserError, match="must define a class named Exp"):
        get_exp(write(tmp_path / "exp.py", "from yolox.exp import Exp"))


def test_near_misses_get_one_warning_and_other_attributes_none(tiny_overrides, tmp_path, logged):
    body = """
    max_epochs, nms_thre, scale = 3, 0.5, (1, 2)
    train_dir, val_name, dataset_name, test_images, cls_names_file = "a", "b", "c", "d", "e"
    def get_dataloader(self): pass
    def get_labels(self): pass
    """
    exp = get_exp(exp_file(tmp_path / "exp.py", body))
    built(exp, *tiny_overrides)
    meant = [line.rpartition("Did you mean ")[2].strip("?\n") for line in logged if line.startswith("WARNING")]
    assert meant == ["max_epoch", "nmsthre", "mosaic_scale", "get_data_loader"]


@pytest.mark.parametrize(
    ("size", "parameters", "side"),
    [("nano", 912_159, 416), ("tiny", 5_055_855, 416), ("s", 8_968_255, 640), ("x", 99_071_455, 640)],
)
def test_presets_have_the_published_sizes(size, parameters, side):
    exp = get_exp(exp_name=f"yolox-{size}")
    with torch.device("meta"):
        assert sum(parameter.numel() for parameter in exp.get_model().parameters()) == parameters
    assert exp.test_size == (side, side)


@pytest.mark.parametrize("name", [*(f"yolox-{size}" for size in ("nano", "tiny", "s", "m", "l", "x")), "yolov3"])
def test_the_default_files_are_the_presets(name):
    by_file, by_name = get_exp(ROOT / "exps" / "default" / f"{name.replace('-', '_')}.py"), get_exp(exp_name=name)
    assert [getattr(by_file, key) for key in SETTING_NAMES] == [getattr(by_name, key) for key in SETTING_NAMES]


def test_an_unknown_preset_gets_a_suggestion():
    with pytest.raises(UserError, match="Did you mean 'yolox-nano'"):
        get_exp(exp_name="yolox-nanno")
