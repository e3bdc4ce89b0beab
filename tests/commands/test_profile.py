"""What networks cost, and the choice among several students."""

import json
from dataclasses import replace

import pytest

import yolox_distill as yd
from tests.inference import small
from tests.support.commands import command
from tests.support.plans import Frontier, ModelScores, Point, largest_within
from yolox_distill.exporting.costs import Costs
from yolox_distill.exporting.formats import FORMATS

pytest.importorskip("onnxscript")


@pytest.fixture
def by_formula(monkeypatch):
    """Nothing is exported. A network takes a millisecond for each million parameters and 32x32 px."""
    written = []

    def file_costs(_, size, *__):
        parameters = sum(parameter.numel() for parameter in written.pop().network.parameters())
        return Costs(size, parameters, 1.0, 1, parameters / 1e6 * size[0] * size[1] / 1024, "a formula")

    monkeypatch.setitem(FORMATS, ".onnx", replace(FORMATS[".onnx"], write=lambda source, _: written.append(source)))
    monkeypatch.setattr("yolox_distill.exporting.costs.file_costs", file_costs)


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


def test_a_students_settings_are_those_that_were_measured(tmp_path, by_formula):
    (model,) = profiled(tmp_path, "yolox-nano", "--tsize", 64, "act", "relu")
    assert (model["input_size"], model["settings"]["input_size"]) == ([64, 64], [64, 64])
    assert model["settings"]["act"] == "relu"


@pytest.mark.parametrize(("budget", "rows"), [(4, None), (5, 2), (50, 7), (49.9, 6), (1e9, 40)])
def test_the_search_finds_the_largest_size_in_few_tries(budget, rows):
    tried = []
    assert largest_within(budget, lambda rows: tried.append(rows) or 1 + rows**2, 13) == rows
    assert len(tried) <= 4


@pytest.mark.slow
def test_the_students_within_a_budget_go_through_compare(tiny_overrides, tiny_teacher, tmp_path, by_formula, capsys):
    models = profiled(tmp_path, "yolox-s", "--budget", 1.4, "width", 0.125, "input_size", 64, "num_classes", 4)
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
    assert result["budget_ms"] == 1.4 and "The best within 1.4 ms is width" in capsys.readouterr().out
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
    comparison = yd.Comparison("val", [0], alone, alone, {"cwd,backbone": distilled})
    report = Frontier([Point("small", "alone", "", [0.1], 1)], {"small": comparison}, "val", "", None).report()
    assert "small, cwd, from yolox-nano: +10.00 AP" in report


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["profile"], "Name what to profile"),
        (["profile", "absent.onnx"], "There is no file absent.onnx"),
        (["profile", "yolox-s", "--budget", "0"], "above 0"),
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
