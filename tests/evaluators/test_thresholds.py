from dataclasses import astuple, replace

import numpy as np
import pytest
from PIL import Image

from tests.evaluators.test_scoring import HIT_REPEAT_HIT, THREE, detected, noisy_scene, table
from tests.support.commands import scored
from yolox_distill.evaluators.metrics import coco_scores
from yolox_distill.evaluators.plots import draw_plots
from yolox_distill.evaluators.thresholds import confusions, study_thresholds


def test_the_curves_give_pycocotools_ap50_with_crowds_and_difficult_boxes():
    truth, found = noisy_scene()
    found = detected(found)
    truth = replace(truth, difficult=np.arange(len(truth.boxes)) % 19 == 0)
    expected = coco_scores(truth, found, max_dets=1000, backend="pycocotools").per_class
    curves = study_thresholds(truth, found).per_class
    assert [curves[label].envelope().mean() for label in curves] == pytest.approx([expected[n]["AP50"] for n in "ab"])


def test_the_best_threshold_by_hand():
    study = study_thresholds(table(THREE), detected([*HIT_REPEAT_HIT, (0, 0, 90, 9, 99, 0.6, 0)]))
    assert study.overall.f1 == pytest.approx([2 / 4, 2 / 5, 4 / 6, 4 / 7])
    assert astuple(study.overall.best()) == pytest.approx((0.7, 2 / 3, 2 / 3, 2 / 3))
    assert study.overall.best(beta=0.5).threshold == 0.9  # 5/7 there, and 2/3 at 0.7
    assert astuple(study.overall.at(0.75)) == pytest.approx((0.75, 1 / 2, 1 / 3, 2 / 5))
    assert study.matrix()[[0, 0, 3], [0, 3, 0]].tolist() == [2, 1, 1]


def test_no_threshold_parts_equal_scores():
    found = detected([(0, 0, 0, 50, 50, 0.5, 0), (0, 0, 90, 9, 99, 0.5, 0)])
    assert astuple(study_thresholds(table(THREE), found).overall.best()) == pytest.approx((0.5, 1 / 2, 1 / 3, 2 / 5))


def test_confusion_by_hand():
    truth = table([*THREE, (0, 0, 100, 50, 150, 1)])
    truth = replace(truth, difficult=np.array([False, False, False, True]))
    found = [
        (0, 0, 0, 50, 50, 0.9, 1),  # a false alarm, since the next has this box's class
        (0, 0, 0, 50, 50, 0.8, 0),
        (0, 100, 0, 150, 50, 0.7, 2),  # an a, taken for a c
        (0, 0, 100, 50, 150, 0.6, 1),  # on the difficult box
    ]
    assert confusions(truth, detected(found)) == {(0, 0): 1, (0, 2): 1, (0, 3): 1, (3, 1): 1}


def test_class_names_stay_text_and_nothing_need_be_found(tmp_path):
    truth = table([(0, 0, 0, 9, 9, label) for label in range(3)], classes=("$x^$", "_hidden", "猫"))
    study = study_thresholds(truth, detected(np.zeros((0, 7))))
    assert "No threshold is best" in study.report() and study.as_json()["best_f1"] is None
    assert study.matrix()[:, -1].tolist() == [1, 1, 1, 0]
    assert [Image.open(path).format for path in draw_plots(study, tmp_path)] == ["PNG"] * 3


def test_eval_adds_the_reports(tiny_teacher, tiny_data, tmp_path, capsys):
    words = ("-c", tiny_teacher, "--data", tiny_data, "--tsize", 64)
    scores = scored(tmp_path, *words, "--latency", "--plots", tmp_path / "new" / "plots")
    assert {path.stem for path in (tmp_path / "new/plots").iterdir()} == {"precision_recall", "f1", "confusion_matrix"}
    labels = (tiny_data / "annotations/instances_val2017.json").read_text().count('"bbox"')
    assert np.sum(scores["confusion"]["counts"][:-1]) == labels
    assert f"{scores['latency_ms']:.1f} ms" in capsys.readouterr().out
