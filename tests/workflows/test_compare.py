import json

import pytest

from yolox_distill.cli import main
from yolox_distill.training.trainer import Trainer
from yolox_distill.workflows.comparison import Comparison, Contestant, Gain


def test_compare_trains_each_run_once_and_reports_them(tiny_overrides, tiny_teacher, tmp_path, monkeypatch, capsys):
    step, steps = Trainer.step, []
    monkeypatch.setattr(Trainer, "step", lambda trainer, *args: steps.append(trainer) or step(trainer, *args))

    def compare(*more):
        arguments = ["compare", "-n", "yolox-s", "--teacher", str(tiny_teacher), "--json", str(tmp_path / "out.json")]
        with pytest.raises(SystemExit, match="0"):
            main([*arguments, *tiny_overrides, "max_epoch", "1", *more])
        return json.loads((tmp_path / "out.json").read_text())

    first = compare("--seeds", "1", "--distill", "cwd")
    assert len(steps) == 2 * 3
    assert "cannot be told from noise" in capsys.readouterr().out
    second = compare("--seeds", "2", "--distill", "cwd", "--split", "val")
    assert len(steps) == 4 * 3
    assert (second["baseline_ap"][:1], second["distilled_ap"]["cwd"][:1]) == (
        first["baseline_ap"],
        first["distilled_ap"]["cwd"],
    )
    assert second["parameters"]["teacher"] > second["parameters"]["baseline"] == second["parameters"]["cwd"]
    assert 0 <= second["teacher_ap"] < 0.05
    assert (tmp_path / "runs/run_compare/curves.png").read_bytes().startswith(b"\x89PNG")
    compare("--seeds", "1", "--distill", "cwd", "distill_ramp", "0.5")
    assert len(steps) == 5 * 3


def test_the_figures_by_hand():
    def one(*aps):
        return Contestant(aps, 1000, 1.0)

    recipes = {"good": one(0.39, 0.42, 0.45), "noisy": one(0.29, 0.38, 0.35), "bad": one(0.21, 0.22, 0.23)}
    comparison = Comparison("val", [0, 1, 2], one(0.52), one(0.30, 0.32, 0.34), recipes)
    assert comparison.gain("good").mean == pytest.approx(0.10)
    assert comparison.gain("good").margin == pytest.approx(4.303 * 0.01 / 3**0.5)
    assert comparison.lead_recovered("good") == pytest.approx(0.5)
    report = comparison.report()
    assert all(part in report for part in ("42.00 ± 3.00", "+10.00 ± 1.00", "50%", "good: distillation helped"))
    assert all(part in report for part in ("noisy: +2.00 AP is within the noise", "bad: distillation hurt"))
    assert Gain([0.2]).within_noise
