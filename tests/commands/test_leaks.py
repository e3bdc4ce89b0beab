"""No score counts an image that was trained on, by the run itself or by the weights behind it."""

import json
import shutil

import pytest
import torch

import yolox_distill as yd
from tests.support import light
from tests.support.commands import command, exp_file
from tests.support.photos import numbers, photo, save, yolo_split
from tests.support.plans import Frontier, Point, built, planned
from tests.support.runs import evaluated, stop_after, watched_loops, watched_scoring
from yolox_distill.data.dataset import open_dataset
from yolox_distill.errors import UserError
from yolox_distill.exp import get_exp

SETTINGS = "depth 0.33 width 0.0625 input_size 64 multiscale_range 0 batch_size 4 max_epoch 1 seed 0 data_num_workers 0"


def exp_on(data, *more, exp=None):
    exp = exp or light.Exp()
    words = [
        "teacher_check_images",
        "0",
        "data_dir",
        data,
        "output_dir",
        data.parent / "runs",
        "exp_name",
        "run",
        *more,
    ]
    exp.merge([*SETTINGS.split(), *map(str, words)])
    return exp


def taught_by(checkpoint):
    return {"teacher": checkpoint, "teacher_exp": light.__file__}


def dataset(root, **splits):
    for split, seeds in splits.items():
        yolo_split(root, split, seeds)
    return root


def trained_on(plan):
    return [numbers(source.annotations) for source in plan.loader.batches.sources]


def scored_by_eval(path, data, split=None):
    return numbers(evaluated(path, exp=exp_on(data), split=split).truth)


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    """It has learnt the photos 0 to 7, which are gone."""
    data = dataset(tmp_path_factory.mktemp("first") / "data", train=range(8), valid=[8, 9])
    checkpoint = yd.train(exp_on(data)).best_checkpoint
    shutil.rmtree(data)
    return checkpoint


@pytest.fixture
def grown(tmp_path):
    """A later export, shuffled anew and compressed otherwise."""
    for split, seeds in {"train": [0, 1, 9, 10], "valid": [2, 8, 11], "test": [3, 12, 13]}.items():
        yolo_split(tmp_path / "data", split, seeds, quality=60)
    return tmp_path / "data"


@pytest.mark.parametrize("role", ["teacher", "checkpoint", "pretrained"])
def test_validation_leaves_out_what_a_teacher_or_a_start_has_learnt(teacher, grown, role, logged):
    exp = exp_on(grown, *["pretrained", teacher] * (role == "pretrained"))
    plan = built(exp, **{"teacher": taught_by(teacher), "checkpoint": {role: teacher}}.get(role, {}))
    assert (trained_on(plan), numbers(plan.evaluator.annotations)) == ([{0, 1, 9, 10}], {8, 11})
    assert any("1 of 3 val images are left out of the scores" in line for line in logged)


def test_eval_leaves_out_what_the_network_or_its_teacher_has_learnt(teacher, grown, tmp_path):
    assert [scored_by_eval(teacher, grown, split) for split in (None, "test")] == [{8, 11}, {12, 13}]
    assert scored_by_eval(teacher, grown, "train") == {0, 1, 9, 10}
    student = yd.train(exp_on(grown), **taught_by(teacher)).best_checkpoint
    assert scored_by_eval(student, dataset(tmp_path / "other", valid=[4, 10, 20, 21])) == {20, 21}
    with pytest.raises(UserError, match="Too few val images are left to score"):
        scored_by_eval(student, dataset(tmp_path / "seen", valid=[4, 10]))


@pytest.mark.slow
def test_compare_chooses_on_a_held_out_share_and_judges_on_test(teacher, tmp_path):
    data = dataset(tmp_path / "data", train=[0, 1, *range(20, 25)], test=[3, 12, 13])
    with watched_loops() as loops, watched_scoring() as passes:
        comparison = yd.compare(exp_on(data), **taught_by(teacher), seeds=1)
    distilled, alone = map(trained_on, loops)
    held = {0, 1, *range(20, 25)} - alone[0]
    assert distilled == alone and set() < held < set(range(20, 25))
    assert {frozenset(numbers(one.truth)) for one in passes} >= {frozenset(held), frozenset({12, 13})}
    assert comparison.split == "test" and "on 2 test images, which chose nothing" in comparison.report()
    shutil.rmtree(data / "test")
    assert "not on a test split" in yd.compare(exp_on(data), **taught_by(teacher), seeds=1).report()


def test_the_best_student_is_chosen_on_val():
    lucky, steady = Point("a", "alone", "", [0.5], 1, val_aps=[0.3]), Point("b", "alone", "", [0.4], 1, val_aps=[0.4])
    assert Frontier([lucky, steady], {}, "test", "", 2).best == steady


def test_unlabelled_copies_of_scored_images_are_left_out(teacher, grown, tmp_path):
    for seed in (11, 12, 30, 31):
        save(photo(seed).resize((96, 72)), tmp_path / f"raw/{seed}.png")
    plan = built(exp_on(grown, "unlabeled_dir", tmp_path / "raw"), **taught_by(teacher))
    assert trained_on(plan)[1] == {30, 31}


@pytest.mark.parametrize("changed", ["raw/30.png", "data/train/images/10.jpg", "data/valid/images/11.jpg"])
def test_resuming_notices_another_image_of_the_same_size(teacher, grown, tmp_path, changed):
    for seed in (30, 31):
        save(photo(seed), tmp_path / f"raw/{seed}.png")
    exp = exp_on(grown, "unlabeled_dir", tmp_path / "raw", "max_epoch", 2)
    stop_after(1, exp, **taught_by(teacher))
    options = taught_by(teacher) | {"resume": True}
    planned(exp, **options)
    save(photo(77), tmp_path / changed)
    with pytest.raises(UserError, match=f"the files of the {'validation' if 'valid' in changed else 'training'}"):
        planned(exp, **options)


def test_a_class_of_only_crowds_stops_the_run(tiny_data, tmp_path):
    data = shutil.copytree(tiny_data, tmp_path / "data")
    document = json.loads((labels := data / "annotations/instances_train2017.json").read_text())
    for box in document["annotations"]:
        box["iscrowd"] = int(box["category_id"] == 3)
    labels.write_text(json.dumps(document))
    with pytest.raises(UserError, match=r"only crowds \(iscrowd\) of .?star.*use_crowds True"):
        planned(exp_on(data))
    assert "star" in planned(exp_on(data, "use_crowds", True)).classes


def test_what_a_start_had_learnt_stays_out_of_the_scores_among_similar_photos(tmp_path):
    def export(root, splits, quality):
        for split, shots in splits.items():
            for shot in shots:
                image = photo(99)
                image.paste((255, 255, 255), (20 * shot, 40, 20 * shot + 4, 44))
                save(image, yolo_split(root, split, [100 + shot]) / f"{split}/images/{100 + shot}.jpg", quality=quality)
        return dataset(root, valid=[50, 51])

    start = yd.train(exp_on(export(tmp_path / "a/data", {"train": [0, 1, 2]}, 90))).best_checkpoint
    exp = exp_on(data := export(tmp_path / "b/data", {"train": [1, 2], "valid": [0]}, 80), "max_epoch", 2)
    stop_after(1, exp, checkpoint=start)
    assert numbers(planned(exp, checkpoint=start, resume=True).val) == {50, 51}
    assert scored_by_eval(tmp_path / "b/runs/run/latest_ckpt.pth", data) == {50, 51}


@pytest.mark.slow
def test_exports_are_scored_on_what_their_run_held_out(tmp_path):
    data = dataset(tmp_path / "data", train=range(40))
    usual, released = (
        numbers(one.for_training()[1]) for one in (open_dataset(data), open_dataset(data).parted_as_released())
    )
    spared = set(range(8, 40)) - usual - released
    other = yd.train(exp_on(dataset(tmp_path / "other", train=set(range(40)) - spared, valid=[50])))
    student = yd.train(exp_on(data), checkpoint=other.best_checkpoint).best_checkpoint
    yd.export(student, slim := tmp_path / "slim.pth", exp=light.Exp)
    assert scored_by_eval(slim, data) == scored_by_eval(student, data) <= spared
    torch.save({key: value for key, value in torch.load(slim).items() if key != "held_out"}, slim)
    assert scored_by_eval(slim, data) <= released


def test_models_side_by_side_are_scored_on_the_same_images(teacher, grown, tmp_path, capsys):
    nameless = tmp_path / "nameless.pth"
    torch.save(torch.load(teacher)["model"], nameless)
    words = ("-c", nameless, "-c", teacher, "--data", grown, "--tsize", 64, "--output", tmp_path / "sheet.png")
    assert command("side-by-side", "-f", light.__file__, *words) == 0
    assert capsys.readouterr().err.count(" on 2 images at ") == 2


def test_a_dataset_class_of_the_users_loses_its_copies_too(tmp_path):
    head = """import numpy as np
from tests.support.photos import photo
from yolox.data import Dataset
class Own(Dataset):
    class_names = ("cat",)
    def __init__(self, seeds):
        super().__init__((64, 64))
        self.seeds = seeds
    def __len__(self):
        return len(self.seeds)
    def pull_item(self, index):
        return np.array(photo(self.seeds[index])), np.array([[4.0, 4, 40, 30, 0]]), (96, 128), index
"""
    hooks = "def get_dataset(self):\n    return Own([5, 1, 2])\ndef get_eval_dataset(self):\n    return Own([5, 6])"
    exp = get_exp(exp_file(tmp_path / "exp.py", hooks, head))
    exp.merge([*SETTINGS.split(), "input_size", "96,128"])
    source = built(exp).loader.batches.sources[0]
    assert [source.image(row).tobytes() for row in range(len(source))] == [photo(1).tobytes(), photo(2).tobytes()]
