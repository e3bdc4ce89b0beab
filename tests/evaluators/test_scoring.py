import contextlib
import importlib.util
import io
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from tests.data.formats.forms import FORMS
from tests.support.plans import built
from yolox_distill.data.dataset import open_dataset
from yolox_distill.data.table import Annotations, TextColumn
from yolox_distill.evaluators.evaluator import Evaluator
from yolox_distill.evaluators.metrics import coco_scores, voc_scores
from yolox_distill.evaluators.thresholds import study_thresholds
from yolox_distill.inference.detections import DetectionTable

METRICS = ("coco", "voc07", "voc")
BACKENDS = [name for name in ("pycocotools", "hotcoco") if importlib.util.find_spec(name)]


def table(rows, images=1, classes=("a", "b", "c")):
    """`rows` are (image, x1, y1, x2, y2, class), by image."""
    rows = np.array(rows, dtype=np.float32)
    return Annotations(
        classes,
        TextColumn(map(str, range(images))),
        np.full((images, 2), 400, dtype=np.int32),
        np.searchsorted(rows[:, 0], np.arange(images + 1)),
        rows[:, 1:5],
        rows[:, 5].astype(np.int32),
        (rows[:, 3:5] - rows[:, 1:3]).prod(axis=1),
        np.zeros(len(rows), dtype=bool),
        np.zeros(len(rows), dtype=bool),
    )


def detected(rows):
    """`rows` are (image, x1, y1, x2, y2, score, class)."""
    rows = np.array(rows, dtype=float)
    return DetectionTable(rows[:, 0].astype(int), rows[:, 1:5], rows[:, 5], rows[:, 6].astype(int))


def given_back(truth):
    images = np.repeat(np.arange(len(truth)), np.diff(truth.offsets))
    return np.column_stack([images, truth.boxes, np.linspace(0.9, 0.5, len(images)), truth.labels])


def score(truth, detections, metric, max_dets=None):
    return Evaluator(truth, (64, 64), max_dets=max_dets, metric=metric).score(detected(detections))


def noisy_scene(boxes=300, images=6, classes=2):
    """Boxes of all sizes, a few of them crowds, and up to three rough detections of each."""
    rng = np.random.default_rng(0)
    low = rng.uniform(0, 200, (boxes, 2))
    corners = np.hstack([low, low + rng.uniform(8, 150, (boxes, 1)) * rng.uniform(0.7, 1.3, (boxes, 2))])
    rows = np.column_stack([np.sort(rng.integers(images - 1, size=boxes)), corners, rng.integers(classes, size=boxes)])
    truth = replace(table(rows, images, ("a", "b", *map(str, range(classes - 1)))), crowd=rng.random(boxes) < 0.03)
    found = np.repeat(given_back(truth), rng.integers(4, size=boxes), axis=0)
    found[:, 1:5] += rng.normal(0, 0.06, (len(found), 4)) * (found[:, [3]] - found[:, [1]])
    found[:, 5] = rng.random(len(found))
    found[::17, 6], found[::23, 0] = classes, images - 1
    return truth, found


THREE = [(0, 0, 0, 50, 50, 0), (0, 100, 0, 150, 50, 0), (0, 200, 0, 250, 50, 0)]
# A hit, a repeat of it, and a second hit: precision 1 up to a recall of 1/3, then 2/3 up to 2/3.
HIT_REPEAT_HIT = [(0, 0, 0, 50, 50, 0.9, 0), (0, 0, 0, 50, 50, 0.8, 0), (0, 100, 0, 150, 50, 0.7, 0)]


@pytest.mark.parametrize(
    ("metric", "ap"), [("coco", (34 + 33 * 2 / 3) / 101), ("voc07", (4 + 3 * 2 / 3) / 11), ("voc", 1 / 3 + 2 / 9)]
)
def test_ap_by_hand(metric, ap):
    scores = score(table(THREE), HIT_REPEAT_HIT, metric)
    assert (scores.ap, scores.figures["AP50"]) == pytest.approx((ap, ap))
    assert scores.per_class["b"]["AP"] is None and "\nb " not in scores.report()


@pytest.mark.parametrize("metric", METRICS)
def test_a_difficult_box_is_neither_hit_nor_miss(metric):
    truth = replace(table(THREE), difficult=np.array([True, False, True]))
    assert score(truth, HIT_REPEAT_HIT[::2], metric).ap == pytest.approx(1)
    assert score(truth, HIT_REPEAT_HIT[:1], metric).ap == 0


def test_voc_counts_pixels_inclusively_and_averages_over_classes_and_thresholds():
    truth = table([(0, 0, 0, 9, 9, 0), (0, 0, 0, 9, 9, 1)])
    # 50 of 100 pixels, where COCO sees 36 of 81.
    scores = voc_scores(truth, detected([(0, 0, 0, 9, 4, 0.9, 0)]), eleven_points=False)
    assert scores.figures == pytest.approx({"AP": 0.05, "AP50": 0.5, "AP75": 0})


@pytest.mark.parametrize("metric", METRICS)
def test_no_detections_score_zero(metric):
    assert score(table(THREE), np.zeros((0, 7)), metric).figures["AP"] == 0


def tray(count, classes=1):
    """One image of so many boxes, which take the classes in turn."""
    corners = [(20 * (at % 20), 20 * (at // 20)) for at in range(count)]
    return table([(0, x, y, x + 15, y + 15, at % classes) for at, (x, y) in enumerate(corners)])


@pytest.mark.parametrize(
    ("boxes", "classes", "cap"), [(100, 1, 100), (200, 2, 100), (101, 1, 300), (144, 1, 300), (420, 2, 500)]
)
def test_the_cap_follows_the_fullest_image_and_class_and_is_named(boxes, classes, cap):
    truth = tray(boxes, classes)
    scores = score(truth, given_back(truth), "coco")
    assert (scores.ap, scores.figures[f"AR{cap}"], scores.as_json()["max_dets"]) == pytest.approx((1, 1, cap))
    assert scores.figures["AR100"] == pytest.approx(100 * classes / boxes)
    assert (f"Up to {cap} detections" in scores.report()) == (cap != 100)


def test_a_cap_that_the_user_sets_holds_even_at_its_default_value(tiny_exp):
    truth = tray(144)
    unset, given = built(tiny_exp), built(tiny_exp, "max_dets", 100)
    aps = [replace(run.evaluator, annotations=truth).score(detected(given_back(truth))).ap for run in (unset, given)]
    # A recall of 100 in 144 reaches 70 of the 101 points.
    assert aps == pytest.approx([1, 70 / 101])
    assert unset.settings.max_dets == 100  # as in earlier runs, which so resume


@pytest.mark.parametrize(("images", "classes"), [(6, 2), (12, 150)])
def test_the_twelve_figures_are_pycocotools_own(images, classes):
    truth, found = noisy_scene(600, images, classes)
    found[:, 5] = found[:, 5].round(2)  # with ties

    def entry(row):
        image, x1, y1, x2, y2, confidence, label = row.tolist()
        return {
            "image_id": int(image),
            "category_id": int(label),
            "bbox": [x1, y1, x2 - x1, y2 - y1],
            "score": confidence,
        }

    boxes = zip(given_back(truth), truth.areas.tolist(), truth.crowd.tolist(), strict=True)
    coco = COCO()
    coco.dataset = {
        "info": {},
        "images": [{"id": image} for image in range(len(truth))],
        "categories": [{"id": label} for label in range(classes + 1)],
        "annotations": [
            entry(row) | {"id": n, "area": area, "iscrowd": crowd} for n, (row, area, crowd) in enumerate(boxes, 1)
        ],
    }
    with contextlib.redirect_stdout(io.StringIO()):
        coco.createIndex()
        reference = COCOeval(coco, coco.loadRes([entry(row) for row in found]), "bbox")
        reference.evaluate()
        reference.accumulate()
        reference.summarize()
    per_class = [values.mean() if values.min() >= 0 else None for values in reference.eval["precision"][..., 0, -1].T]
    for backend in BACKENDS:
        scores = coco_scores(truth, detected(found), backend=backend)
        assert list(scores.figures.values()) == pytest.approx(reference.stats.tolist(), abs=1e-12)
        assert [row["AP"] for row in scores.per_class.values()] == pytest.approx(per_class, abs=1e-12)
        assert 0.1 < scores.ap < 0.9


@pytest.mark.slow
@pytest.mark.parametrize("scorer", [*BACKENDS, "voc", "thresholds"])
def test_classes_and_pairs_that_do_not_occur_cost_no_memory(scorer):
    """All 13,000 classes against all 3,000 images, or against each other, would take gigabytes."""
    truth = table([(50 * at, 0, 0, 50, 50, 200 * at) for at in range(60)], 3000, tuple(map(str, range(13_000))))
    found = detected(given_back(truth)[::2])
    tracemalloc.start()
    try:
        if scorer == "thresholds":
            figures = study_thresholds(truth, found).as_json()
            assert len(figures["confusion"]["pairs"]) == 60 and figures["best_f1"]["recall"] == 0.5
        elif scorer == "voc":
            assert voc_scores(truth, found, eleven_points=False).ap == pytest.approx(0.5)
        else:
            assert coco_scores(truth, found, backend=scorer).ap == pytest.approx(0.5)
        assert tracemalloc.get_traced_memory()[1] < 150e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("case", ["crowds", "no detections", "difficult", "max_dets", "high cap", "tied scores"])
def test_hotcoco_equals_pycocotools(case):
    pytest.importorskip("hotcoco")
    truth, found = noisy_scene()
    if case == "difficult":
        truth = replace(truth, difficult=np.arange(len(truth.labels)) % 5 == 0)
    if case == "tied scores":
        found[:, 5] = found[:, 5].round(1)
    found, max_dets = found[:0] if case == "no detections" else found, {"max_dets": 20, "high cap": 300}.get(case, 100)
    slow, fast = (coco_scores(truth, detected(found), max_dets, backend) for backend in ("pycocotools", "hotcoco"))
    assert fast.figures == pytest.approx(slow.figures, abs=1e-9)
    for name in truth.classes:
        assert fast.per_class[name] == pytest.approx(slow.per_class[name], abs=1e-9)


@pytest.mark.parametrize("name", FORMS)
def test_ground_truth_given_back_scores_one_in_every_dataset_form(name, tmp_path, monkeypatch):
    monkeypatch.setenv("YOLOX_DISTILL_CACHE", str(tmp_path / "cache"))
    for truth in open_dataset(FORMS[name].write(tmp_path / "data")).tables().values():
        assert [score(truth, given_back(truth), metric).ap for metric in METRICS] == pytest.approx([1, 1, 1])
        assert coco_scores(truth, detected(given_back(truth)), backend="pycocotools").ap == pytest.approx(1)
