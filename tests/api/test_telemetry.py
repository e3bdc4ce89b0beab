"""The libraries' telemetry is off unless the user has chosen. Stand-ins take the place of those that would send any."""

import json
import os
import runpy
import subprocess
import sys
from unittest.mock import Mock

import pytest

from tests.support.commands import CPU
from tests.support.processes import REPOSITORY
from yolox_distill.inference.onnx_model import _open_session

OFF = {
    "ORT_DISABLE_TELEMETRY": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "WANDB_ERROR_REPORTING": "false",
}
ON = dict(zip(OFF, ("0", "false", "0", "true"), strict=True))


def environment_at_import(statement, given, folder):
    """The switches as onnxruntime finds them, when `statement` or the line after it imports it."""
    (folder / "onnxruntime.py").write_text(
        "import json, os\nInferenceSession = None\nprint(json.dumps(dict(os.environ)))"
    )
    environment = {name: value for name, value in os.environ.items() if name not in OFF}
    environment |= given | {"PYTHONPATH": os.pathsep.join(map(str, (folder, REPOSITORY)))}
    words = [sys.executable, "-c", f"{statement}\nimport onnxruntime"]
    seen = json.loads(subprocess.run(words, env=environment, cwd=REPOSITORY, capture_output=True, check=True).stdout)
    return {name: seen[name] for name in OFF if name in seen}


@pytest.mark.parametrize("statement", ["import yolox_distill", "import yolox_distill.__main__"])
def test_the_switches_are_set_before_any_library_is_loaded(statement, tmp_path):
    assert environment_at_import(statement, {}, tmp_path) == OFF


def test_the_user_s_own_choice_stands(tmp_path):
    assert environment_at_import("import yolox_distill", ON, tmp_path) == ON


@pytest.mark.parametrize(("given", "expected"), [({}, "1"), (ON, "0")])
def test_the_example_sets_its_switch_before_it_imports_onnxruntime(given, expected, tmp_path):
    assert environment_at_import("import examples.run_onnx", given, tmp_path)["ORT_DISABLE_TELEMETRY"] == expected


@pytest.mark.parametrize(("value", "first_call"), [("1", "disable_telemetry_events"), ("0", "InferenceSession")])
def test_an_onnxruntime_that_was_loaded_earlier_is_told_before_it_sees_a_model(value, first_call, monkeypatch):
    runtime, file = Mock(), REPOSITORY / "examples/run_onnx.py"
    runtime.InferenceSession.side_effect = RuntimeError("far enough")
    monkeypatch.setitem(sys.modules, "onnxruntime", runtime)
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", value)
    for opening in (lambda: _open_session(file, CPU.device, 1), lambda: runpy.run_path(file)["OnnxDetector"]("a")):
        runtime.reset_mock()
        with pytest.raises(Exception, match="far enough"):
            opening()
        assert next(name for name, *_ in runtime.mock_calls if name != "SessionOptions") == first_call
