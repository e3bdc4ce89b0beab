import json
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import yolox_distill as yd
from tests.support.builders import CPU, differences, predictions_from_raw, random_batch, run_outcome, tiny_network
from yolox_distill.data.dataset import open_dataset
from yolox_distill.data.table import TextColumn
from yolox_distill.evaluators.evaluator import Evaluator
from yolox_distill.precision import Precision
from yolox_distill.training.monitor import Monitor
from yolox_distill.training.pictures import Pictures

pytestmark = pytest.mark.full_size
SIDE, GAP, TITLE = 384, 4, 24
FIRST_CLASS_COLOUR = (255, 102, 102)


@pytest.fixture(scope="module")
def evaluator(tiny_data):
    return Evaluator(open_dataset(tiny_data).for_evaluation(), (64, 64))


def seeing(box_logit, calls=None):
    """Finds one box of the first class, from (16, 16) to (48, 48), or nothing. It draws a random number."""

    def predict(images):
        if calls is not None:
            calls.append(torch.rand(1))
        raw = torch.full((len(images), 84, 9), -9.0)
        raw[:, 80, :6] = torch.tensor([1, 1, 0, 0, box_logit, 9])
        return predictions_from_raw(raw, (64, 64))

    return predict


def columns(file):
    with Image.open(file) as picture:
        return (picture.width + GAP) / (SIDE + GAP)


def test_the_teacher_is_asked_once_and_each_column_shows_its_own_boxes(evaluator, tmp_path):
    calls, state = [], torch.get_rng_state()
    pictures = Pictures(tmp_path, evaluator, Precision(CPU), seeing(9, calls))
    files = {pictures.validation(seeing(-9)) for _ in range(2)}
    assert files == set(tmp_path.iterdir()) == {tmp_path / "validation.jpg"}
    assert len(calls) == 1 and torch.equal(state, torch.get_rng_state())
    assert columns(tmp_path / "validation.jpg") == 3

    pixels = np.asarray(Image.open(tmp_path / "validation.jpg"), dtype=float)
    captions = (pixels[TITLE + 84 : TITLE + 95, column * (SIDE + GAP) + 98 :][:, :30] for column in (1, 2))
    teacher, student = ((np.abs(caption - FIRST_CLASS_COLOUR).max(axis=2) < 40).mean() for caption in captions)
    assert teacher > 0.2 > student


def test_columns_that_there_is_nothing_for_are_left_out(evaluator, tmp_path):
    table = evaluator.annotations
    empty = replace(table, offsets=0 * table.offsets, boxes=table.boxes[:0], labels=table.labels[:0])
    make = partial(Pictures, tmp_path, precision=Precision(CPU))
    assert columns(make(evaluator).validation(seeing(9))) == 2
    assert columns(make(evaluator, teacher=seeing(9), labelled=False).validation(seeing(9))) == 2
    assert columns(make(replace(evaluator, annotations=empty)).validation(seeing(9))) == 1
    lost = replace(table, paths=TextColumn(["lost.jpg"] * len(table)))
    assert make(replace(evaluator, annotations=lost)).validation(seeing(9)) is None


def test_a_large_batch_is_cut_to_sixteen_images(evaluator, tmp_path):
    with Image.open(Pictures(tmp_path, evaluator, Precision(CPU)).first_batch(random_batch(20))) as picture:
        assert picture.size == (4 * (SIDE + GAP) - GAP,) * 2


class Schedule:
    steps = 300


class Counting:
    def __init__(self):
        self.steps = []

    def log_picture(self, step, file):
        self.steps.append(step)


def test_trackers_get_a_bounded_number_of_pictures_and_the_last(tmp_path):
    class Drawn:
        def validation(self, network):
            return tmp_path

    tracker = Counting()
    monitor = Monitor(Schedule(), 4, [tracker], pictures=Drawn())
    for step in range(1, 301):
        monitor.show_validation(step, None)
    assert tracker.steps == [1, *range(6, 301, 6)]


def test_a_picture_that_cannot_be_saved_warns_once_and_stops_nothing(evaluator, tmp_path, logged):
    (tmp_path / "taken").touch()
    pictures = Pictures(tmp_path / "taken", evaluator, Precision(CPU))
    monitor = Monitor(Schedule(), 4, [Counting()], pictures=pictures)
    monitor.show_first_batch(random_batch())
    monitor.show_validation(3, seeing(9))
    assert sum("goes on without pictures" in line for line in logged) == 1


@pytest.mark.slow
def test_pictures_reach_tensorboard_and_change_no_result(light_exp, light_teacher, monkeypatch):
    drawn = yd.train(light_exp, **light_teacher, distill="objectness").folder
    for name in ("first_batch", "validation"):
        monkeypatch.setattr(Pictures, name, lambda *_: None)
    plain = yd.train(light_exp, **light_teacher, distill="objectness", exp_name="plain").folder
    assert not differences(run_outcome(drawn), run_outcome(plain))

    events = EventAccumulator(str(drawn / "tensorboard")).Reload()
    assert [event.step for event in events.Images("pictures/first_batch")] == [0]
    assert [event.step for event in events.Images("pictures/validation")] == [3, 6]
    last = events.Images("pictures/validation")[-1]
    assert last.encoded_image_string == (drawn / "pictures/validation.jpg").read_bytes()


def test_agreement_is_never_called_ap(tiny_exp, tiny_data, tmp_path, logged):
    teacher = tiny_network(0.0625, num_classes=4)
    teacher.head.initialize_biases(0.9)  # It finds something everywhere.
    torch.save(teacher.state_dict(), tmp_path / "teacher.pth")
    images = {"data_dir": None, "unlabeled": tiny_data / "train2017"}
    folder = yd.train(tiny_exp, teacher=tmp_path / "teacher.pth", **images, max_epoch=1).folder
    line, tables = next(logged[at : at + 2] for at, line in enumerate(logged) if "validation: " in line)
    assert "validation: agreement 0.00 (best 0.00)" in line and "agreement50" in tables.partition("class")[2]
    assert "AP" not in line + tables and "AR" not in tables
    keys = json.loads((folder / "metrics.jsonl").read_text().splitlines()[-1])
    assert {"val/agreement", "val/agreement50", "val/agreement_recall100"} <= set(keys) and "AP" not in str(keys)
    best = torch.load(folder / "best_ckpt.pth", weights_only=True)
    assert best["agreement"] == keys["val/agreement"] and "ap" not in best
