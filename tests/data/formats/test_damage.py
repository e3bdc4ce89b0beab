"""Whatever happens to a dataset's files, reading gives a sound table or our own error."""

import json
import random

import numpy as np
import pytest

from tests.data.formats.forms import FORMS
from tests.support.plans import check_dataset
from tests.support.scene import SCENE, coco_document, draw_all, write
from yolox_distill.data.dataset import open_dataset
from yolox_distill.errors import UserError

ROUNDS = 15
TOKENS = [b"", b"9" * 400, b"\0", b"\xff", b"\n", *b"-1 1e308 nan null [] {} , ../ *a".split()]
NUMBERS = [-1, 0.5, 1e308, -1e308, 10**400, float("nan")]
VALUES = [*NUMBERS, None, True, "", "x", "\0", "\ud800", "/" + "x" * 5000, [], [[]], {}]

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def is_image(file):
    return file.suffix.lower() in (".jpg", ".png", ".webp")


def read_or_refuse(path, decode=False):
    try:
        dataset = open_dataset(path)
        tables = [*dataset.tables().values(), *dataset.for_training()]
        (check_dataset(dataset).text() if decode else dataset.summary()).encode()
    except UserError:
        return "refused"
    for table in tables:
        edges = np.repeat(table.sizes[:, ::-1], np.diff(table.offsets), axis=0)
        assert (table.sizes > 0).all()
        assert (table.boxes[:, :2] >= 0).all()
        assert ((table.boxes[:, :2] <= table.boxes[:, 2:]) & (table.boxes[:, 2:] <= edges)).all()
        assert np.isfinite(table.areas).all()
        assert set(table.labels) <= set(range(len(table.classes)))
    return "read"


@pytest.mark.parametrize("name", FORMS)
def test_damaged_bytes(name, tmp_path):
    path = FORMS[name].write(tmp_path)
    files = [path] if path.suffix == ".zip" else sorted(file for file in tmp_path.rglob("*") if file.is_file())
    chance, outcomes = random.Random(name), []
    for _ in range(ROUNDS):
        file = chance.choice(files)
        original = file.read_bytes()
        start = chance.randint(0, len(original))
        stop = chance.choice([start, start + 1, start + 5, len(original)])
        file.write_bytes(original[:start] + chance.choice(TOKENS) + original[stop:])
        outcome = read_or_refuse(path, decode=is_image(file))
        outcomes.append(outcome)
        assert outcome == "read" or not is_image(file), f"one damaged image, {file}, stopped the run"
        file.write_bytes(original)
    assert "read" in outcomes or path.suffix == ".zip"
    assert read_or_refuse(path, decode=True) == "read"


def slots(node):
    for key in node if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from slots(node[key])


def test_json_values_of_any_type(tmp_path):
    draw_all(tmp_path, SCENE)
    chance = random.Random(0)
    outcomes = set()
    for _ in range(12 * ROUNDS):
        document = coco_document(SCENE)
        document["annotations"][0].update(bbox=None, segmentation=[[1, 1, 9, 1, 9, 9]])
        for node, key in chance.sample(list(slots(document)), 2):
            node[key] = chance.choice(VALUES)
        outcomes.add(read_or_refuse(write(tmp_path / "boxes.json", json.dumps(document))))
    assert outcomes == {"read", "refused"}
