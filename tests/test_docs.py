"""The manual's commands and links."""

import importlib
import re
import shlex
import shutil
from pathlib import Path

import pytest
import torch

from tests.support.builders import tiny_network
from tests.support.commands import command
from yolox_distill.cli.arguments import Parser
from yolox_distill.cli.entry import COMMANDS
from yolox_distill.exp import Exp

REPOSITORY = Path(__file__).parents[1]
PAGES = [REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/*.md"))]
TOOLS = {"train": "train", "eval": "eval", "demo": "predict", "export_onnx": "export"}
TINY = "width 0.0625 depthwise False input_size 64 max_epoch 1 batch_size 12 data_num_workers 0 --device cpu"
SHORTENED = {"train": TINY, "compare": f"{TINY} --seeds 1"}


def commands_in(page):
    """The words of each command in the page's code blocks, from the name that `yolox-distill` has for it."""
    code = "".join(re.findall(r"^```\w*\n(.*?)^```", page.read_text(), re.S | re.M)).replace("\\\n", " ")
    for tool, rest in re.findall(r"^(?:yolox-distill|(?:python|torchrun .*?) tools/(\w+)\.py) (.*)", code, re.M):
        yield [*([TOOLS[tool]] if tool else []), *shlex.split(rest.replace("...", ""), comments=True)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_every_command_has_only_flags_and_settings_that_exist(page):
    for name, *words in commands_in(page):
        parser = Parser(name, "")
        importlib.import_module(f"yolox_distill.cli.{COMMANDS[name][0]}").add_arguments(parser)
        for action in parser._actions:
            if not action.choices:
                action.type = None  # The files are the reader's own.
        Exp().merge(getattr(parser.parse_command(words), "overrides", []))


@pytest.mark.parametrize(
    ("page", "results"),
    [
        ("README.md", ["YOLOX_outputs/student_compare/curves.png", "student.onnx"]),
        ("docs/your-data.md", ["report/f1.png", "YOLOX_outputs/predict/photos/detections.json"]),
        ("docs/teachers.md", ["YOLOX_outputs/student.old2/pictures/validation.jpg"]),
    ],
)
def test_the_commands_of_a_walk_through_run_in_their_order(
    page, results, tiny_data, tiny_teacher, tmp_path, monkeypatch
):
    pytest.importorskip("onnxscript")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    Path("hub/checkpoints").mkdir(parents=True)
    torch.save({"model": tiny_network(0.0625, num_classes=80).state_dict()}, "hub/checkpoints/yolox_s.pth")
    Path("exps").symlink_to(REPOSITORY / "exps")
    Path("PATH").symlink_to(tiny_data)
    for folder in ("DIR", "photos"):
        shutil.copytree(next(tiny_data.rglob("*.jpg")).parent, folder)
    for file in ("ckpt.pth", "other.pth"):
        shutil.copy(tiny_teacher, file)

    for words in commands_in(REPOSITORY / page):
        assert command(*words, *SHORTENED.get(words[0], "").split()) == 0, words
    assert [file for file in results if not Path(file).is_file()] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_every_link_leads_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings], file
