import base64
import io
import json
from dataclasses import replace

import lxml.html
import numpy as np
import pytest
from PIL import Image

import yolox_distill as yd
from tests.evaluators.test_scoring import detected, table
from tests.support.commands import command, exp_file
from yolox_distill.data.table import TextColumn
from yolox_distill.evaluators.evaluator import Evaluator
from yolox_distill.report import ModelRow, Report, SplitDetections, write_report
from yolox_distill.training.trackers import read_metrics

BOXES = [(0, 0, 0, 20, 20, 0), (0, 100, 0, 150, 50, 0), (1, 0, 0, 200, 200, 1), (1, 300, 0, 350, 50, 1)]
FOUND = [
    (0, 0, 0, 20, 20, 0.9, 0),
    (1, 300, 0, 350, 50, 0.8, 0),  # a b, taken for an a
    (0, 100, 0, 150, 50, 0.7, 0),
    (1, 0, 0, 200, 200, 0.6004, 1),
    (1, 300, 300, 350, 350, 0.2, 1),  # on nothing
]


def split(truth, found, **settings):
    evaluator = Evaluator(truth, (64, 64), read=lambda path, size: np.full((*size, 3), (255, 0, 0), np.uint8))
    return SplitDetections(replace(evaluator, **settings), detected(found))


def page_of(folder, **contents):
    report = Report(**{"title": "A run", "verdict": ["It works"]} | contents)
    return opened(write_report(report, folder / "report.html"))


def opened(path):
    return lxml.html.fromstring(path.read_text(encoding="utf-8"))


def texts(page, path):
    return [" ".join(element.text_content().split()) for element in page.xpath(path)]


def rows(page, section):
    return [texts(row, "th|td") for row in page.xpath(f"//*[@id='{section}']//tr[not(ancestor::thead)]")]


def tiles(page):
    return dict(zip(texts(page, "//header//dt"), texts(page, "//dd[@class='figure']"), strict=True))


def test_the_figures_by_hand(tmp_path):
    page = page_of(tmp_path, val=split(table(BOXES, images=2), FOUND))
    # Of COCO's 101 recalls, a has 51 at precision 1 and 50 at 2/3, and b has 51 at 1.
    assert list(tiles(page).values()) == ["67.0", "67.0", "75 %", "75 %", "0.600"]
    assert rows(page, "classes")[:2] == [
        ["b", "50.5", "50.5", "2", "100 %", "50 %", "0.600"],
        ["a", "83.5", "83.5", "2", "67 %", "100 %", "0.700"],
    ]
    assert [row[3] for row in rows(page, "classes")[2:]] == ["1", "2", "1"]
    assert rows(page, "threshold")[1] == ["Balanced", "0.600", "75 %", "75 %"]
    assert rows(page, "confusion") == [["a", "2", "", ""], ["b", "1", "1", ""], ["(no object)", "", "", ""]]
    assert texts(page, "//*[@id='pictures']//figcaption/*") == ["1 missed: b", "1 false: a", "1"]
    assert page.xpath("//g[@class='missed']/path/@d") == ["M300.0 0.0H350.0V50.0H300.0Z"]
    picture = Image.open(io.BytesIO(base64.b64decode(page.xpath("//image/@href")[0].partition(",")[2])))
    assert picture.getpixel((0, 0)) == pytest.approx((0, 0, 255), abs=3)


def test_the_threshold_is_chosen_on_val_and_measured_on_test(tmp_path):
    truth = table(BOXES, images=2)
    test = split(truth, [(*box[:5], score, box[5]) for box, score in zip(BOXES, (0.9, 0.3, 0.3, 0.3), strict=True)])
    page = page_of(tmp_path, val=split(truth, FOUND), test=test)
    assert list(tiles(page).values()) == ["100.0", "100.0", "25 %", "100 %", "0.600"]


def test_every_name_stays_text_and_nothing_is_fetched(tmp_path):
    name = '"></title><script>{{ 7 * 7 }}&amp;'
    truth = table(BOXES, images=2, classes=(name, "<script>", "c"))
    truth = replace(truth, paths=TextColumn([name, "<script>\udcff\x1b.jpg"]))
    (tmp_path / "metrics.jsonl").write_text(json.dumps({"step": 3, "epoch": 1, "val/AP": 0.5}))
    models = [ModelRow(name, [0.5, 0.6], 2.0, True, {name: name}), ModelRow(name, [0.7], 90.0), ModelRow(name, [])]
    words = {"title": name, "verdict": [name] * 2, "facts": {name: name}, "commands": {name: name}, "models_note": name}
    page = page_of(tmp_path, val=split(truth, FOUND), models=models, runs={name: [tmp_path], "b": [tmp_path]}, **words)
    assert not page.xpath("//script") and "url(" not in page.xpath("//style")[0].text
    assert all(address.startswith("data:") for address in page.xpath("//@href|//@src"))
    assert texts(page, "//h1") == [name] and [row[0] for row in rows(page, "classes")[:2]] == ["<script>", name]
    assert texts(page, "//figcaption/small") == [r"<script>\udcff\x1b.jpg"]
    assert [row[1:3] for row in rows(page, "models")] == [["55.0 ± 7.1", "2.0 ms"], ["70.0", "90.0 ms"], ["–", "–"]]
    # On an axis from 1 to 100 ms, 2 ms lies at log10(2) / 2.
    assert page.xpath("//g[@class='mark chosen']/circle/@cx")[0] == "15.05%"


def test_a_page_of_1200_classes_lists_each_and_stays_small(tmp_path):
    boxes = [(label // 100, 0, 4 * (label % 100), 9, 4 * (label % 100) + 3, label) for label in range(1200)]
    truth = table(boxes, images=12, classes=tuple(f"class {label}" for label in range(1200)))
    found = [(*box[:5], 0.5, box[5] - box[5] % 2) for box in boxes]
    page = page_of(tmp_path, val=split(truth, found, metric="voc"))
    assert {row[0] for row in rows(page, "classes")} == set(truth.classes)
    matrix = rows(page, "confusion")
    assert len(matrix) == 14 and sum(int(cell or 0) for row in matrix for cell in row[1:]) == 1200
    assert (tmp_path / "report.html").stat().st_size < 1e6


@pytest.mark.parametrize("found", [np.zeros((0, 7)), FOUND[-1:]])
def test_a_model_that_finds_nothing_gets_no_threshold(tmp_path, found):
    page = page_of(tmp_path, val=split(table(BOXES, images=2), found))
    assert tiles(page) == {"AP": "0.0", "AP50": "0.0"}
    assert texts(page, "//figcaption/div") == ["2 missed: a", "2 missed: b"]


def test_a_run_reports_its_best_checkpoint_also_after_resuming(light_exp, monkeypatch):
    # With the first epoch's AP made the best, the report must not be about the last.
    score, aps, seen = Evaluator.score, iter([0.5, 0.25, 0.5]), []

    def scripted(evaluator, detections):
        seen.append(detections.scores)
        scores = score(evaluator, detections)
        return replace(scores, figures={**scores.figures, "AP": next(aps)})

    monkeypatch.setattr(Evaluator, "score", scripted)
    result = yd.train(light_exp, test_conf=1e-6)
    assert texts(opened(result.report), "//h1") == ["The model reaches 50.0 AP on 5 validation images"]
    assert len(seen) == 2 and len(opened(result.report).xpath("//*[@id='training']//circle")) == 2
    result.report.unlink()
    assert yd.train(light_exp, test_conf=1e-6, resume=True).report.exists()
    assert np.array_equal(seen[2], seen[0]) and not np.array_equal(seen[2], seen[1])


def test_a_report_that_cannot_be_written_does_not_lose_the_run(light_exp, logged, monkeypatch):
    monkeypatch.setattr("yolox_distill.report.page.analyse", lambda *splits: 1 / 0)
    result = yd.train(light_exp, max_epoch=1)
    assert result.report is None and result.best_checkpoint.exists()
    assert sum(line.startswith("WARNING There is no report") for line in logged) == 1


@pytest.mark.parametrize(("setting", "epochs"), [("", [2, 4, 5]), ("eval_interval = 10", [5])])
def test_a_short_run_gets_a_curve_unless_the_interval_is_set(tiny_overrides, tmp_path, setting, epochs):
    head = "from tests.support.light import Exp as Base\n"
    exp = exp_file(tmp_path / "exp.py", f"no_aug_epochs = 0\n{setting}", head)
    at = tiny_overrides.index("eval_interval")
    assert command("train", "-f", exp, *tiny_overrides[:at], *tiny_overrides[at + 2 :], "max_epoch", "5") == 0
    run = tmp_path / "runs/run"
    assert [line["epoch"] for line in read_metrics(run / "metrics.jsonl") if "val/AP" in line] == epochs
    assert len(opened(run / "report.html").xpath("//*[@id='training']//circle")) == len(epochs)
