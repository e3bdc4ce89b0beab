"""What networks cost, and the choice among several students."""

import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

import yolox_distill as yd
from tests.inference import small
from tests.support.builders import tiny_network
from tests.support.commands import command
from tests.support.plans import Frontier, ModelScores, Point
from yolox_distill.data.box_sizes import Aspect
from yolox_distill.exporting import sizing
from yolox_distill.exporting.budget import Budget
from yolox_distill.exporting.latency import Latency
from yolox_distill.exporting.resizing import write_resized
from yolox_distill.exporting.targets import TARGETS

pytest.importorskip("onnxscript")


@pytest.fixture
def by_formula(monkeypatch):
    """Nothing is exported. A network takes a millisecond for each million parameters and 32x32 px."""
    machine = SimpleNamespace(busy=False, timed=[])

    def opened(files, size, *_):
        parameters = sum(parameter.numel() for parameter in files.network.parameters())
        return SimpleNamespace(path=Path(__file__), ms=parameters / 1e6 * size[0] * size[1] / 1024)

    def latencies(models, *_):
        machine.timed.append(len(models))
        return [Latency(model.ms, "a formula", machine.busy) for model in models]

    monkeypatch.setattr(sizing.TrialFiles, "opened", opened)
    for module in ("exporting.sizing", "commands.profile"):
        monkeypatch.setattr(f"yolox_distill.{module}.latencies", latencies)
    return machine


def profiled(tmp_path, *words):
    assert command("profile", "--json", tmp_path / "profile.json", *words) == 0
    return json.loads((tmp_path / "profile.json").read_text())["models"]


@pytest.mark.slow
def test_parameters_and_gflops_are_those_of_yoloxs_paper(tmp_path, by_formula):
    models = profiled(tmp_path, "yolox-nano", "yolox-tiny", "yolox-s")
    assert [model["input_size"][0] for model in models] == [416, 416, 640]
    assert [model["parameters"] for model in models] == pytest.approx([0.91e6, 5.06e6, 9.0e6], rel=0.02)
    assert [model["gflops"] for model in models] == pytest.approx([1.08, 6.45, 26.8], rel=0.12)


@pytest.mark.slow
def test_a_checkpoint_and_its_file_cost_the_same(tmp_path, capsys):
    checkpoint = small.small_checkpoint(tmp_path / "small.pth", small.Exp().get_model())
    assert command("export", "-f", small.__file__, "-c", checkpoint, "--output", tmp_path / "small.onnx") == 0
    file, weights = profiled(tmp_path, tmp_path / "small.onnx", "-f", small.__file__, "-c", checkpoint, "--threads", 2)
    assert "onnxruntime, CPUExecutionProvider, 2 threads" in capsys.readouterr().out
    assert file["file_bytes"] == (tmp_path / "small.onnx").stat().st_size
    assert (
        file["gflops"] == pytest.approx(weights["gflops"], rel=0.2)
        and min(file["latency_ms"], weights["latency_ms"]) > 0
    )
    assert file["parameters"] == pytest.approx(weights["parameters"], rel=0.05)

    # A file that is given another size is the network at that size.
    files, images = sizing.TrialFiles(small.Exp().get_model(), TARGETS["cpu"], tmp_path), 255 * torch.rand(1, 3, 96, 32)
    write_resized(files.at((64, 64)), files.opened((64, 64), 1).info, (96, 32), tmp_path / "resized.onnx")
    found = yd.Detector.load(tmp_path / "resized.onnx").network.run(images)
    assert torch.allclose(found[..., :4], files.network(images).raw_boxes, atol=1e-3)


def test_a_students_settings_are_those_that_were_measured(tmp_path, by_formula):
    (model,) = profiled(tmp_path, "yolox-nano", "--tsize", 64, "act", "relu")
    assert (model["input_size"], model["settings"]["input_size"]) == ([64, 64], [64, 64])
    assert model["settings"]["act"] == "relu"


@pytest.mark.parametrize(("cells", "side"), [(3.9, None), (4.1, 64), (49.1, 224), (48.9, 192), (1e6, 800)])
def test_the_largest_size_leaves_a_tenth_of_the_budget_and_is_found_in_few_tries(cells, side, by_formula):
    network = torch.nn.Conv2d(3, 25, 1)  # 100 parameters
    size = sizing.largest_size(network, Aspect(np.array([[640, 640]])), Budget(cells * 1e-4 / 0.9), TARGETS["cpu"])
    assert size == (side and (side, side)) and len(by_formula.timed) <= 2


def test_a_standard_network_is_converted_once_for_all_sizes(tmp_path, monkeypatch):
    converted = []
    monkeypatch.setattr(sizing.TrialFiles, "_convert", lambda _, size, file: converted.append(size))
    monkeypatch.setattr(sizing, "write_resized", lambda *_: None)
    for network, conversions in ((tiny_network(0.0625, depthwise=True), 1), (small.Exp().get_model(), 2)):
        converted.clear()
        files = sizing.TrialFiles(network, TARGETS["ethos-u"], tmp_path)
        assert files.at((64, 64)) != files.at((64, 96)) and len(converted) == conversions


def test_a_budget_takes_the_shape_and_the_classes_of_the_data(tmp_path, capsys):
    data = tmp_path / "data"
    for folder in ("images", "labels"):
        (data / folder).mkdir(parents=True)
    Image.new("RGB", (1280, 720)).save(data / "images/a.jpg")
    (data / "labels/a.txt").write_text("0 0.5 0.5 0.025 0.0444444\n1 0.5 0.5 0.5 0.5")
    (data / "classes.txt").write_text("ball\nplayer")
    words = ["yolox-s", "width", 0.0625, "--target", "rknn", "--budget"]
    *_, own = profiled(tmp_path, *words, "330px", "--data", data)
    assert (own["input_size"], own["latency_ms"]) == ([192, 320], None)
    assert "Too small to find at 192x320 px: ball (8.0 px, needs 480x832)" in capsys.readouterr().err
    # Each class has a filter of 16 weights and a bias on each of three levels.
    *_, coco = profiled(tmp_path, *words, f"{own['gflops']}gflops")
    assert coco["parameters"] - own["parameters"] == (80 - 2) * 3 * 17
    assert coco["input_size"] == [224, 224] and coco["gflops"] <= own["gflops"]


def test_a_busy_machine_is_named_with_the_size(tmp_path, by_formula, capsys, logged):
    by_formula.busy = True
    assert sizing.largest_size(torch.nn.Conv2d(3, 1, 1), Aspect.like((64, 64)), Budget(1), TARGETS["cpu"])
    assert any(line.startswith("WARNING The machine is busy") for line in logged)
    profiled(tmp_path, "-f", small.__file__, "--tsize", 64)
    assert "machine is busy" in capsys.readouterr().out and json.loads((tmp_path / "profile.json").read_text())["busy"]


@pytest.mark.parametrize(
    ("text", "budget"),
    [(15, "15 ms"), ("1.5ms", "1.5 ms"), (" 320 PX", "320 px"), (".5gflops", "0.5 GFLOPs"), ("2 GFLOPs", "2 GFLOPs")],
)
def test_budgets_are_read_with_their_units(text, budget):
    assert str(Budget.parse(text)) == budget


@pytest.mark.slow
def test_the_students_within_a_budget_go_through_compare(tiny_overrides, tiny_teacher, tmp_path, by_formula, capsys):
    models = profiled(tmp_path, "yolox-s", "--budget", 1.55, "width", 0.125, "input_size", 64, "num_classes", 4)
    assert [(model["settings"]["width"], model["input_size"][0]) for model in models] == [(0.0625, 96), (0.09375, 64)]
    words = ["compare", "-n", "yolox-s", "--teacher", tiny_teacher, "--seeds", 1, "--json", tmp_path / "out.json"]
    words += ["--student", tmp_path / "profile.json", *tiny_overrides, "max_epoch", 1, "batch_size", 12]
    document = json.loads((tmp_path / "profile.json").read_text())
    for model in document["models"]:
        assert model["settings"].pop("pretrained") == "yolox-s"
    (tmp_path / "profile.json").write_text(json.dumps(document))
    assert command(*words) == 0
    result = json.loads((tmp_path / "out.json").read_text())
    assert list(result["students"]) == ["width 0.0625, 96 px", "width 0.09375, 64 px"]
    assert [point["kind"] for point in result["points"]] == ["alone", "distilled"] * 2 + ["teacher"]
    assert [point["latency_ms"] for point in result["points"][:4:2]] == [model["latency_ms"] for model in models]
    assert result["budget_ms"] == 1.55 and "The best within 1.55 ms is width" in capsys.readouterr().out
    assert (tmp_path / "runs/run_compare/students.png").read_bytes().startswith(b"\x89PNG")


def test_the_unbeaten_points_and_the_best_within_the_budget_by_hand():
    figures = {
        "fast": (0.1, 1),
        "tied and slower": (0.1, 2),
        "good": (0.3, 3),
        "beside it": (0.2, 3),
        "large": (0.5, 9),
    }
    points = [Point(name, "distilled", "", [ap], latency) for name, (ap, latency) in figures.items()]
    assert [point.name for point in Frontier(points, {}, "val", "", None).unbeaten] == ["fast", "good", "large"]
    assert Frontier(points, {}, "val", "", 8).best.name == "good"
    assert "None runs within 0.5 ms" in Frontier(points, {}, "val", "", 0.5).report()


def test_a_students_verdict_names_the_methods_that_really_ran():
    alone, distilled = ModelScores([0.1], 1, 1), ModelScores([0.2], 1, 1, start="from yolox-nano", methods=["cwd"])
    comparison = yd.Comparison("val", [0], alone, alone, {"cwd,backbone": distilled, "objectness": alone})
    report = Frontier([Point("small", "alone", "", [0.1], 1)], {"small": comparison}, "val", "", None).report()
    assert "small, cwd, from yolox-nano: +10.00 AP" in report


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["profile"], "Name what to profile"),
        (["profile", "absent.onnx"], "There is no file absent.onnx"),
        (["profile", "yolox-s", "--budget", "0"], "above 0"),
        (["profile", "yolox-s", "--budget", "30fps"], "as 15ms"),
        (["profile", "yolox-s", "--budget", "1,5"], "as 15ms"),
        (["profile", "yolox-s", "--budget", "5", "--target", "rknn"], "320px"),
        (["profile", "yolox-s", "--budget", "5", "--tsize", "64"], "leave --tsize out"),
        (["profile", "yolox-s", "max_epoch", "3"], "no effect on profile"),
        (["profile", "yolox-s", "--target", "rknn"], "gives outputs, and no time"),
        (["profile", "yolox-s", "--target", "hailo"], "Hailo's own compiler"),
        (["profile", "yolox-s", "--target", "tensorrt"], "trtexec"),
        (["profile", "yolox-s", "--target", "ethos-u", "--threads", "2"], "Leave --threads off"),
        (["compare", "--student", "width"], "takes pairs"),
        (["compare", "--student", "other.json"], "does not list students"),
        (["compare", "-n", "yolox-s", "--student", "widht 1"], "Did you mean 'width'"),
    ],
)
def test_mistakes_are_named(words, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.json").write_text("[]")
    assert command(*words) in (1, 2)
    assert message in capsys.readouterr().err
