"""No score counts an image that was trained on, by the run itself or by the weights behind it."""

import json
import shutil

import pytest
import torch

from tests.support.commands import CPU, exp_file
from tests.support.photos import numbers, photo, save, yolo_split
from tests.support.runs import stop_after
from yolox_distill.assembly.evaluation import prepare_evaluation
from yolox_distill.assembly.options import ExportOptions, ScoringOptions, TrainOptions
from yolox_distill.assembly.resolve import resolve
from yolox_distill.assembly.trials import Trials
from yolox_distill.commands.compare import compare
from yolox_distill.commands.export import export
from yolox_distill.commands.frontier import Frontier, Point
from yolox_distill.commands.side_by_side import side_by_side
from yolox_distill.commands.train import train
from yolox_distill.data.dataset import open_dataset
from yolox_distill.errors import UserError
from yolox_distill.exp import Exp, get_exp

SETTINGS = "depth 0.33 width 0.0625 input_size 64 multiscale_range 0 batch_size 4 max_epoch 1 seed 0 data_num_workers 0"
HISTORY_KEYS = ("images", "released_split", "train_files", "val_files", "held_out")


def exp_on(data, *more, exp=None):
    exp = exp or Exp()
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


def dataset(root, **splits):
    for split, seeds in splits.items():
        yolo_split(root, split, seeds)
    return root


def trained_on(plan):
    return [numbers(source.annotations) for source in plan.loader.batches.sources]


def scored_by_eval(path, data, split=None):
    return numbers(prepare_evaluation(path, exp_on(data), CPU, split).evaluator.annotations)


def as_released(path, target):
    contents = torch.load(path)
    contents["run"] = {key: value for key, value in contents["run"].items() if key not in HISTORY_KEYS}
    torch.save(contents, target)
    return target


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    """It has learnt the photos 0 to 7, which are gone."""
    data = dataset(tmp_path_factory.mktemp("first") / "data", train=range(8), valid=[8, 9])
    checkpoint = train(exp_on(data), TrainOptions()).best_checkpoint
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
    plan = resolve(exp, TrainOptions(**{} if role == "pretrained" else {role: teacher}))
    assert (trained_on(plan), numbers(plan.evaluator.annotations)) == ([{0, 1, 9, 10}], {8, 11})
    assert any("1 of 3 val images are left out of the scores" in line for line in logged)


def test_eval_leaves_out_what_the_network_or_its_teacher_has_learnt(teacher, grown, tmp_path):
    assert [scored_by_eval(teacher, grown, split) for split in (None, "test")] == [{8, 11}, {12, 13}]
    assert scored_by_eval(teacher, grown, "train") == {0, 1, 9, 10}
    student = train(exp_on(grown), TrainOptions(teacher=teacher)).best_checkpoint
    assert scored_by_eval(student, dataset(tmp_path / "other", valid=[4, 10, 20, 21])) == {20, 21}
    with pytest.raises(UserError, match="Too few val images are left to score"):
        scored_by_eval(student, dataset(tmp_path / "seen", valid=[4, 10]))


@pytest.mark.slow
def test_compare_chooses_on_a_held_out_share_and_judges_on_test(teacher, tmp_path):
    data = dataset(tmp_path / "data", train=[0, 1, *range(20, 25)], test=[3, 12, 13])
    options = TrainOptions(teacher=teacher)
    trials = Trials(exp_on(data), options, tmp_path / "trials")
    distilled, alone = trials.begin(None, 0), resolve(*trials.alone(0))
    assert numbers(distilled.data.val) == numbers(alone.data.val) < set(range(20, 25))
    assert numbers(distilled.data.dataset.partition.test.table) == {12, 13}
    comparison = compare(exp_on(data), options, seeds=1)
    assert comparison.split == "test" and "on 2 test images, which chose nothing" in comparison.report()
    shutil.rmtree(data / "test")
    assert "not on a test split" in compare(exp_on(data), options, seeds=1).report()


def test_the_best_student_is_chosen_on_val():
    lucky, steady = Point("a", "alone", "", [0.5], 1, val_aps=[0.3]), Point("b", "alone", "", [0.4], 1, val_aps=[0.4])
    assert Frontier([lucky, steady], {}, "test", "", 2).best == steady


def test_unlabelled_copies_of_scored_images_are_left_out(teacher, grown, tmp_path):
    for seed in (11, 12, 30, 31):
        save(photo(seed).resize((96, 72)), tmp_path / f"raw/{seed}.png")
    plan = resolve(exp_on(grown, "unlabeled_dir", tmp_path / "raw"), TrainOptions(teacher=teacher))
    assert trained_on(plan)[1] == {30, 31}


@pytest.mark.parametrize("changed", ["raw/30.png", "data/train/images/10.jpg", "data/valid/images/11.jpg"])
def test_resuming_notices_another_image_of_the_same_size(teacher, grown, tmp_path, monkeypatch, changed):
    for seed in (30, 31):
        save(photo(seed), tmp_path / f"raw/{seed}.png")
    exp = exp_on(grown, "unlabeled_dir", tmp_path / "raw", "max_epoch", 2)
    stop_after(1, exp, TrainOptions(teacher=teacher), monkeypatch)
    resolve(exp, options := TrainOptions(teacher=teacher, resume=True))
    save(photo(77), tmp_path / changed)
    with pytest.raises(UserError, match=f"the files of the {'validation' if 'valid' in changed else 'training'}"):
        resolve(exp, options)


def test_a_comparison_reuses_no_run_after_boxes_were_marked_difficult(tiny_data, tmp_path):
    data = shutil.copytree(tiny_data, tmp_path / "data")
    before = Trials(exp_on(data), TrainOptions(), tmp_path).alone(0).exp.exp_name
    document = json.loads((labels := data / "annotations/instances_val2017.json").read_text())
    document["annotations"][0]["difficult"] = 1
    labels.write_text(json.dumps(document))
    assert Trials(exp_on(data), TrainOptions(), tmp_path).alone(0).exp.exp_name != before


def test_a_class_of_only_crowds_stops_the_run(tiny_data, tmp_path):
    data = shutil.copytree(tiny_data, tmp_path / "data")
    document = json.loads((labels := data / "annotations/instances_train2017.json").read_text())
    for box in document["annotations"]:
        box["iscrowd"] = int(box["category_id"] == 3)
    labels.write_text(json.dumps(document))
    with pytest.raises(UserError, match=r"only crowds \(iscrowd\) of .?star.*use_crowds True"):
        resolve(exp_on(data), TrainOptions())
    assert "star" in resolve(exp_on(data, "use_crowds", True), TrainOptions()).data.classes


def test_a_released_run_keeps_its_split_and_is_scored_without_its_copies(tmp_path, monkeypatch, logged):
    data = dataset(tmp_path / "data", train=range(14))
    kept, held = map(numbers, open_dataset(data).parted_as_released().for_training())
    shutil.copy(data / f"train/images/{min(held)}.jpg", data / f"train/images/{min(kept)}.jpg")
    exp, latest = exp_on(data, "max_epoch", 2), tmp_path / "runs/run/latest_ckpt.pth"
    with monkeypatch.context() as patched:
        patched.setattr("yolox_distill.assembly.lineage.Lineage.parted", lambda _, one: one.parted_as_released())
        stop_after(1, exp, TrainOptions(), monkeypatch)
    old = as_released(latest, tmp_path / "old.pth")
    as_released(latest, latest)
    stop_after(1, exp, TrainOptions(resume=True), monkeypatch)
    plan = resolve(exp, TrainOptions(resume=True))
    assert (trained_on(plan), numbers(plan.data.val)) == ([kept], held)
    assert any("has learnt 1 of its 3 validation images" in line for line in logged)
    assert scored_by_eval(old, data) == scored_by_eval(latest, data) == held - {min(held)}
    assert numbers(resolve(exp_on(data), TrainOptions(teacher=old)).data.val) == held - {min(held)}
    (data / "train/labels/0.txt").write_text("0 0.5 0.5 0.3 0.3\n")  # It is then no longer just that run's dataset.
    assert scored_by_eval(old, data) <= held
    assert numbers(resolve(exp_on(dataset(data, test=[60])), TrainOptions(teacher=old)).data.val) <= held


def test_a_released_comparison_keeps_its_held_out_share(teacher, tmp_path, monkeypatch):
    data, options = dataset(tmp_path / "data", train=range(20, 40)), TrainOptions(teacher=teacher)
    with monkeypatch.context() as patched:
        patched.setattr("yolox_distill.assembly.lineage.Lineage.parted", lambda _, one: one.parted_as_released())
        begun = Trials(exp_on(data), options, tmp_path).distilled(None, 0)
        stop_after(1, begun.exp, begun.options, monkeypatch)
    trials = Trials(exp_on(data), options, tmp_path)
    held = numbers(trials.begin(None, 0).data.val)
    assert held == numbers(open_dataset(data).parted_as_released().for_training()[1])
    assert trials.distilled(None, 0).options.resume and numbers(resolve(*trials.alone(0)).data.val) == held


def test_what_a_start_had_learnt_stays_out_of_the_scores_among_similar_photos(tmp_path, monkeypatch):
    def export(root, splits, quality):
        for split, shots in splits.items():
            for shot in shots:
                image = photo(99)
                image.paste((255, 255, 255), (20 * shot, 40, 20 * shot + 4, 44))
                save(image, yolo_split(root, split, [100 + shot]) / f"{split}/images/{100 + shot}.jpg", quality=quality)
        return dataset(root, valid=[50, 51])

    start = train(exp_on(export(tmp_path / "a/data", {"train": [0, 1, 2]}, 90)), TrainOptions()).best_checkpoint
    exp = exp_on(data := export(tmp_path / "b/data", {"train": [1, 2], "valid": [0]}, 80), "max_epoch", 2)
    stop_after(1, exp, TrainOptions(checkpoint=start), monkeypatch)
    assert numbers(resolve(exp, TrainOptions(checkpoint=start, resume=True)).data.val) == {50, 51}
    assert scored_by_eval(tmp_path / "b/runs/run/latest_ckpt.pth", data) == {50, 51}


@pytest.mark.slow
def test_exports_are_scored_on_what_their_run_held_out(tmp_path):
    data = dataset(tmp_path / "data", train=range(40))
    usual, released = (
        numbers(one.for_training()[1]) for one in (open_dataset(data), open_dataset(data).parted_as_released())
    )
    spared = set(range(8, 40)) - usual - released
    other = train(exp_on(dataset(tmp_path / "other", train=set(range(40)) - spared, valid=[50])), TrainOptions())
    student = train(exp_on(data), TrainOptions(checkpoint=other.best_checkpoint)).best_checkpoint
    export(student, slim := tmp_path / "slim.pth", Exp(), ExportOptions())
    assert scored_by_eval(slim, data) == scored_by_eval(student, data) <= spared
    torch.save({key: value for key, value in torch.load(slim).items() if key != "held_out"}, slim)
    assert scored_by_eval(slim, data) <= released


def test_models_side_by_side_are_scored_on_the_same_images(teacher, grown, tmp_path, logged):
    nameless = tmp_path / "nameless.pth"
    torch.save(torch.load(teacher)["model"], nameless)
    side_by_side([nameless, teacher], tmp_path / "sheet.png", exp_on(grown), ScoringOptions())
    assert sum(" on 2 images at " in line for line in logged) == 2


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
    source = resolve(exp, TrainOptions()).loader.batches.sources[0]
    assert [source.image(row).tobytes() for row in range(len(source))] == [photo(1).tobytes(), photo(2).tobytes()]
