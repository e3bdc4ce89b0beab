import errno
import io
import json
import re
import shutil
import sys

import pytest

from tests.support.commands import command, flags
from tests.support.plans import explain

FAULTS = [MemoryError(), RuntimeError("CUDA out of memory"), OSError(errno.ENOSPC, "No space left on device")]


@pytest.mark.parametrize("fault", FAULTS, ids=["memory", "gpu", "disk"])
def test_the_advice_on_a_fault_names_only_flags_that_the_command_has(fault):
    commands = flags()
    advised = {name: set(re.findall(r"(?<= )--?[a-z]+", explain(fault, name))) for name in commands}
    assert {name: words for name in commands if (words := advised[name] - set(commands[name]))} == {}
    assert "--resume" in advised["train"]


@pytest.mark.parametrize("sizes", [["input_size", 32], ["random_size", "1,2", "max_epoch", 9]])
@pytest.mark.slow
def test_one_image_at_32_px_gets_one_message_at_whichever_step(sizes, tiny_overrides, capsys):
    assert command("train", "-n", "yolox-s", "--device", "cpu", *tiny_overrides, "batch_size", 1, *sizes) == 1
    (message,) = [line for line in capsys.readouterr().err.splitlines() if " error: " in line]
    assert "-b" in message and "32" in message


@pytest.mark.parametrize("name", ["check-data", "eval"])
def test_names_that_the_console_cannot_encode_are_spelt_out(name, tiny_data, tiny_teacher, tmp_path, monkeypatch):
    data = shutil.copytree(tiny_data, tmp_path / "data")
    for file in data.glob("annotations/*.json"):
        coco = json.loads(file.read_text())
        coco["categories"][0]["name"] = "箱子"
        file.write_text(json.dumps(coco))
    console = io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True)
    monkeypatch.setattr(sys, "stdout", console)
    monkeypatch.setattr(sys, "stderr", console)
    monkeypatch.chdir(tmp_path)
    words = [data] if name == "check-data" else ["-c", tiny_teacher, "--data", data, "--tsize", 64]
    assert command(name, *words, "--json", "report.json") == 0
    assert rb"\u7bb1\u5b50" in console.buffer.getvalue()
    assert "箱子" in str(json.loads((tmp_path / "report.json").read_bytes()))
