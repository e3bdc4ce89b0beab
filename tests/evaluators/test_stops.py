"""What would lower a score through no fault of the detector stops the scoring."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch

import yolox_distill as yd
from tests.support import light
from tests.support.builders import differences, run_outcome
from tests.support.commands import CPU, command
from yolox_distill.data.dataset import open_dataset
from yolox_distill.errors import UserError
from yolox_distill.evaluators.evaluator import Evaluator, against_teacher
from yolox_distill.inference import detections
from yolox_distill.inference.layouts import ExportInfo, Suppression
from yolox_distill.inference.onnx_model import OnnxModel
from yolox_distill.precision import Precision
from yolox_distill.training.monitor import Monitor


@pytest.fixture
def data(tiny_data, tmp_path):
    return shutil.copytree(tiny_data, tmp_path / "data")


@pytest.fixture(scope="module")
def evaluator(tiny_data):
    return Evaluator(open_dataset(tiny_data).for_evaluation(), (64, 64))


def answering(*row):
    """A network with one candidate for each image: corners, score and class."""
    return lambda images: torch.tensor(row).expand(len(images), 1, 6)


@pytest.mark.slow
def test_images_that_vanish_stop_the_run_which_resumes_once_they_are_back(data, tiny_overrides, tmp_path, capsys):
    words, stepped = ["train", "-f", light.__file__, *tiny_overrides, "data_dir", data], Monitor.stepped

    def unplug(monitor, step):
        stepped(monitor, step)
        if step == 5:
            (data / "val2017").rename(data / "away")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Monitor, "stepped", unplug)
        assert command(*words) == 1
    printed = capsys.readouterr().err
    assert "5 of the 5 images to score cannot be read" in printed and "--resume" in printed
    assert "Training is done" not in printed
    (data / "away").rename(data / "val2017")
    assert command(*words, "--resume") == command(*words, "exp_name", "unbroken") == 0
    assert not differences(*(run_outcome(tmp_path / "runs" / name) for name in ("run", "unbroken")))


def test_an_image_that_is_cut_short_stops_eval_and_a_run_before_it_starts(
    data, tiny_teacher, tiny_overrides, tmp_path, capsys
):
    damaged = data / "val2017/0002.jpg"
    damaged.write_bytes(damaged.read_bytes()[:900])
    assert command("eval", "-c", tiny_teacher, "--data", data, "--tsize", 64) == 1
    assert command("train", "-n", "yolox-s", *tiny_overrides, "data_dir", data) == 1
    printed = capsys.readouterr()
    assert printed.err.count("1 of the 5 images to score cannot be read") == 2 and str(damaged) in printed.err
    assert not printed.out and not (tmp_path / "runs/run").exists()


@pytest.mark.parametrize("row", [(0, 0, 9, 9, np.nan, 0), (0, 0, np.inf, 9, 0.9, 0)])
def test_an_output_that_is_not_finite_is_not_scored(row, evaluator, logged):
    with pytest.raises(UserError, match=r"not finite on 5 of 5 images.*diverged"):
        evaluator.evaluate(answering(*row), CPU)
    with pytest.raises(UserError, match="Leave --fp16 and --bf16 off"):
        evaluator.evaluate(answering(*row), Precision.choose("cpu", bf16=True))
    assert replace(evaluator, may_overflow=True).evaluate(answering(*row), CPU).ap == 0
    assert "not finite on 5 of 5 images" in logged[-1]


def test_a_box_below_the_threshold_may_be_anything(evaluator):
    assert not len(evaluator.detect(answering(0, 0, np.inf, 9, 0.001, 0), CPU))


def test_a_young_network_that_overflows_in_validation_trains_on(light_exp, monkeypatch, logged):
    candidates = detections.candidates
    monkeypatch.setattr(detections, "candidates", lambda output: candidates(output) * torch.nan)
    light_exp.merge(["max_epoch", "1", "batch_size", "12"])
    assert (yd.train(light_exp).folder / "pictures/validation.jpg").is_file()
    assert any("not finite on 5 of 5 images" in line for line in logged)


def test_agreement_with_a_teacher_that_finds_nothing_is_no_figure(evaluator):
    assert len(against_teacher(evaluator, answering(0, 0, 9, 9, 0.31, 0), CPU).annotations.boxes)
    assert (
        against_teacher(evaluator, answering(0, 0, 9, 9, 0.29, 0), CPU)
        .evaluate(answering(0, 0, 9, 9, 0.9, 0), CPU)
        .figures["AP"]
        is None
    )


def quantised_file(path, box_step, score_step, shared_step=None):
    """Raw rows for 64 px, whose boxes and scores are rounded apart, and then perhaps together."""
    onnx = pytest.importorskip("onnx")
    pytest.importorskip("onnxruntime")
    last = "shared = QuantizeLinear(rows, step) rounded = DequantizeLinear(shared, step) output = Identity(rounded)"
    graph = f"""
        <ir_version: 8, opset_import: ["" : 13]>
        detector (float[1, 3, 64, 64] images) => (float[1, 84, 9] output)
        <float box_step = {{{box_step}}}, float score_step = {{{score_step}}}, float step = {{{shared_step or 1.0}}},
         int64[3] box_shape = {{1, 84, 4}}, int64[3] score_shape = {{1, 84, 5}}, float half = {{0.5}}>
        {{
            exact_boxes = Expand(half, box_shape)
            whole_boxes = QuantizeLinear(exact_boxes, box_step)
            boxes = DequantizeLinear(whole_boxes, box_step)
            exact_scores = Expand(half, score_shape)
            whole_scores = QuantizeLinear(exact_scores, score_step)
            scores = DequantizeLinear(whole_scores, score_step)
            rows = Concat<axis = 2>(boxes, scores)
            {last if shared_step else "output = Identity(rows)"}
        }}
    """
    onnx.save(onnx.parser.parse_model(graph), path)
    return path


@pytest.mark.parametrize("steps", [(0.01, 0.004, 2.0), (0.01, 0.004, 0.4), (0.01, 1.6)])
def test_scores_that_quantisation_has_flattened_are_named(steps, tiny_data, tmp_path, capsys):
    assert command("eval", "-c", quantised_file(tmp_path / "int8.onnx", *steps), "--data", tiny_data) == 1
    printed = capsys.readouterr().err
    assert "Quantisation has flattened the scores" in printed and f"steps of {steps[-1]:g}," in printed


@pytest.mark.parametrize("steps", [(1.6, 0.004), (0.01, 0.004, 0.03)])
def test_scores_with_a_fine_step_pass_however_coarse_the_boxes_are(steps, tmp_path):
    model = OnnxModel(quantised_file(tmp_path / "int8.onnx", *steps), CPU)
    assert model.info.precision == "int8"
    assert model(torch.zeros(1, 3, 64, 64))[0, 0, 4] == pytest.approx(0.25, abs=0.02)


def test_a_threshold_that_a_file_s_own_nms_would_overrule_is_refused(tiny_data, tmp_path, capsys):
    onnx = pytest.importorskip("onnx")
    pytest.importorskip("onnxruntime")
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 13]>
        detector (float[1, 3, 64, 64] images) => (float[1, 1, 6] output) {
            output = Constant<value = float[1, 1, 6] {0, 0, 9, 9, 0.9, 0}>()
        }
    """)
    info = ExportInfo("nms", (64, 64), (8,), 1, ("star",), Suppression(0.5, 0.45, 1))
    onnx.helper.set_model_props(model, info.as_metadata())
    onnx.save(model, tmp_path / "nms.onnx")
    words = ("predict", tiny_data / "val2017/0001.jpg", "-c", tmp_path / "nms.onnx", "--output", tmp_path / "out")
    flags = ([], ["--conf", 0.6], ["--conf", 0.1], ["--nms", 0.7])
    assert [command(*words, *given) for given in flags] == [0, 0, 1, 1]
    assert capsys.readouterr().err.count("error: ") == 2
