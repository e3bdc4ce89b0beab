"""The manual's commands, Python blocks and links."""

import re
import shlex
import shutil
from itertools import dropwhile
from pathlib import Path

import pytest
import torch
import torchvision

import yolox_distill
from tests.support.builders import tiny_network
from tests.support.commands import command, flags, parser_of
from tests.support.plans import requested
from yolox_distill.checkpoint.releases import ARCHITECTURES
from yolox_distill.exp import Exp
from yolox_distill.models.network import Architecture

REPOSITORY = Path(__file__).parents[1]
PAGES = [REPOSITORY / "README.md", REPOSITORY / "CHANGELOG.md", *sorted(REPOSITORY.glob("docs/*.md"))]
TOOLS = {"train": "train", "eval": "eval", "demo": "predict", "export_onnx": "export"}
# Two steps, since float16 may skip one, and a run that applies none is an error.
TINY = "width 0.0625 depthwise False input_size 64 max_epoch 1 batch_size 6 seed 0 data_num_workers 0 --device cpu"
# The teachers are random, and so are not scored.
SHORTENED = {
    "auto": "width 0.0625 depthwise False batch_size 6 data_num_workers 0 --time 0.001",
    "train": f"teacher_check_images 0 {TINY}",
    "export": "--batch-size 1",  # which takes half the time of a free one
    "profile": TINY.partition(" max_epoch")[0],
    "compare": f"teacher_check_images 0 {TINY} --seeds 1",
}


def commands_in(page, blocks=slice(None)):
    """The words of each command in the page's code blocks, from the name that `yolox-distill` has for it."""
    code = "".join(re.findall(r"^```\w*\n(.*?)^```", page.read_text(), re.S | re.M)[blocks]).replace("\\\n", " ")
    for tool, rest in re.findall(r"^(?:yolox-distill|(?:python|torchrun .*?) tools/(\w+)\.py) (.*)", code, re.M):
        yield [*([TOOLS[tool]] if tool else []), *shlex.split(rest.replace("...", ""), comments=True)]


def python_in(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.S | re.M)


def links_in(page):
    return re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text())


def pages_with(find):
    return pytest.mark.parametrize("page", [page for page in PAGES if any(find(page))], ids=lambda page: page.stem)


@pytest.fixture
def readers_files(tiny_data, tiny_teacher, tmp_path, monkeypatch):
    """A working folder with the files that the manual takes its reader to have."""
    pytest.importorskip("onnxscript")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    Path("hub/checkpoints").mkdir(parents=True)
    for size in ("nano", "s"):
        monkeypatch.setitem(ARCHITECTURES, f"yolox-{size}", Architecture(0.33, 0.0625, False, 80))
        torch.save({"model": tiny_network(0.0625, num_classes=80).state_dict()}, f"hub/checkpoints/yolox_{size}.pth")
    Path("exps").symlink_to(REPOSITORY / "exps")
    Path("PATH").symlink_to(tiny_data)
    photo = next(tiny_data.rglob("*.jpg"))
    for folder in ("DIR", "photos"):
        shutil.copytree(photo.parent, folder)
    for file in ("ckpt.pth", "teacher.pth"):
        shutil.copy(tiny_teacher, file)
    shutil.copy(photo, "photo.jpg")


@pages_with(commands_in)
def test_every_command_has_only_flags_and_settings_that_exist(page):
    commands = list(commands_in(page))
    lines = re.findall(r"^\s*(?:yolox-distill |(?:python|torchrun) .*tools/)", page.read_text(), re.M)
    assert len(commands) == len(lines)
    for name, *words in commands:
        parser = parser_of(name)
        for action in parser._actions:
            if not action.choices:
                action.type = None  # The files are the reader's own.
        args = parser.parse_intermixed_args(words)
        pairs = [action.dest for action in parser._actions if action.nargs == "*" and not action.option_strings]
        overrides = getattr(args, pairs[-1]) if pairs else []
        if name == "profile":  # Its models come first.
            overrides = list(dropwhile(lambda word: not word.isidentifier(), overrides))
        Exp().merge(overrides)


def test_every_flag_in_the_text_exists():
    benchmarks = "".join(file.read_text() for file in REPOSITORY.glob("benchmarks/*.py"))
    known = {*re.findall(r'"(--[\w-]+)"', benchmarks), "--shm-size"}.union(*flags().values())
    texts = {page.name: page.read_text() for page in PAGES}
    named = {(name, flag) for name, text in texts.items() for flag in re.findall(r"(?<=\s`)--[\w-]+", text)}
    assert len(named) > 20
    assert sorted((name, flag) for name, flag in named if flag not in known) == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("page", "blocks", "results"),
    [
        ("README.md", slice(2), ["YOLOX_outputs/shapes_auto/model.onnx", "student.onnx"]),
        ("docs/train.md", slice(1), ["report/f1.png", "YOLOX_outputs/predict/photos/detections.json"]),
        ("docs/distillation.md", slice(1, None), ["YOLOX_outputs/student.old1/pictures/validation.jpg"]),
    ],
)
def test_the_commands_of_a_walk_through_run_in_their_order(page, blocks, results, readers_files):
    for words in commands_in(REPOSITORY / page, blocks):
        assert command(*words, *SHORTENED.get(words[0], "").split()) == 0, words
    assert [file for file in results if not Path(file).is_file()] == []


@pytest.mark.slow
@pages_with(python_in)
def test_the_python_blocks_run_and_so_do_the_hooks_that_they_define(page, readers_files, tiny_data, monkeypatch):
    annotations = shutil.copytree(tiny_data, "my_data") / Path("annotations")
    shutil.copytree("my_data/val2017", "my_data/test2017")
    shutil.copy(annotations / "instances_val2017.json", annotations / "instances_test2017.json")
    for name in "ab":
        shutil.copy("photo.jpg", f"photos/{name}.jpg")
    if '"student.onnx"' in "".join(python_in(page)):
        yolox_distill.export("yolox-s", "student.onnx", test_size=64, batch_size=1)
    # No long runs, and no downloads.
    train, resnet = yolox_distill.train, torchvision.models.resnet18
    tiny = dict(zip(TINY.split()[:-2:2], TINY.split()[1::2], strict=False)) | {
        "test_size": 64,
        "teacher_check_images": 0,
    }
    monkeypatch.setitem(vars(yolox_distill), "train", lambda exp, **keywords: train(exp, **keywords | tiny))
    monkeypatch.setattr(torchvision.models, "resnet18", lambda weights: resnet())

    names = {"__name__": "__main__"}
    for block in python_in(page):
        exec(compile(block, page.name, "exec"), names)
        if (exp_class := names.get("Exp", Exp)) is not Exp:
            exp = exp_class()
            exp.merge(["num_classes", "2"])
            requested(train, exp)  # which checks its settings
            for hook in sorted(vars(exp_class).keys() & {"get_data", "get_model", "get_teacher"}):
                built = getattr(exp, hook)()
                assert built.tables() if hook == "get_data" else built(torch.zeros(2, 3, 64, 64))


@pages_with(links_in)
def test_every_link_leads_somewhere(page):
    for file, anchor in links_in(page):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings], file


def test_every_page_that_the_code_names_exists():
    files = [*REPOSITORY.glob("yolox_distill/**/*.py"), *REPOSITORY.glob("benchmarks/*.py"), REPOSITORY / "Makefile"]
    named = {page for file in files for page in re.findall(r"docs/[\w-]+\.md", file.read_text("utf-8"))}
    assert named
    assert sorted(page for page in named if not (REPOSITORY / page).is_file()) == []
