"""Exp files that were written for YOLOX."""

import multiprocessing
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.support.commands import CPU, command, exp_file, scored, write_devkit
from tests.support.plans import built
from tests.support.scene import CLASSES, TRAIN, VAL, expected, observed
from yolox_distill.checkpoint.contents import load_checkpoint
from yolox_distill.compat.loaders import OwnLoader
from yolox_distill.data.loading.loader import TrainLoader
from yolox_distill.errors import UserError
from yolox_distill.exp import get_exp
from yolox_distill.inference.detections import DetectionTable

EXPS = Path(__file__).parent / "exps"
SMALL = ("batch_size", 4, "seed", 1)
PLAIN = ("mosaic_prob", 0, "hsv_prob", 0)


@pytest.fixture(autouse=True)
def data_folders(tiny_data, tmp_path, monkeypatch):
    write_devkit(tmp_path, ("learn", "check"))
    monkeypatch.setenv("YOLOX_DATADIR", str(tmp_path))
    monkeypatch.setenv("SHAPES", str(tiny_data))


def assert_boxes_are_on_the_squares(batch):
    assert batch.images.dtype == torch.uint8
    assert batch.targets.valid.sum(1).tolist() == [1] * len(batch.images)
    for image, box in zip(batch.images, batch.targets.boxes[:, 0], strict=True):
        rows, columns = np.nonzero(image[..., 0].numpy() > 200)
        assert box.tolist() == pytest.approx([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1], abs=1)


@pytest.mark.parametrize(
    ("name", "images", "metric"),
    [("attributes_only", 5, "coco"), ("own_model", 5, "coco"), ("voc_hooks", 2, "voc07"), ("own_loader", 3, "coco")],
)
@pytest.mark.slow
def test_each_style_trains_and_evaluates_unchanged(name, images, metric, tmp_path):
    file, best = EXPS / f"{name}.py", tmp_path / "run" / "best_ckpt.pth"
    assert command("train", "-f", file, "-b", 12, "-expn", "run", "--device", "cpu", "output_dir", tmp_path) == 0
    scores = scored(tmp_path, "-f", file, "-c", best)
    assert (scores["images"], scores["metric"]) == (images, metric)
    assert scores["AP"] == pytest.approx(load_checkpoint(best).contents["ap"], abs=1e-4)


def test_a_frozen_part_keeps_its_weights_and_statistics_and_the_adapters_join_the_optimizer(tiny_teacher):
    run = built(get_exp(EXPS / "own_model.py"), *SMALL, "teacher_check_images", 0, teacher=tiny_teacher)
    student, trainer = run.student, run.make_trainer()
    before = {name: tensor.clone() for name, tensor in run.model.state_dict().items()}
    run.model.train()
    trainer.step(run.loader.trial_batch(), run.schedule.at(0))
    changed = [name for name, tensor in run.model.state_dict().items() if not torch.equal(tensor, before[name])]
    assert not [name for name in changed if name.startswith("student.backbone.backbone.")]
    assert "student.head.stems.0.bn.running_mean" in changed
    assert any(name.startswith("distill.") for name in changed)
    assert student.head.training and run.info.architecture.depthwise
    assert run.schedule.at(2).rate == pytest.approx(run.schedule.at(0).rate / 2)


def test_the_usual_loader_becomes_our_own_with_the_settings_written_in_the_hooks():
    run = built(get_exp(EXPS / "voc_hooks.py"), *SMALL, "flip_prob", 0.75)
    assert type(run.loader) is TrainLoader
    augmenter = run.loader.batches.augmenter
    assert (augmenter.settings.degrees, augmenter.settings.mixup_prob, augmenter.settings.flip_prob) == (
        (-3, 3),
        0,
        0.75,
    )
    assert (run.evaluator.confidence, run.info.classes) == (0.002, CLASSES)
    assert observed(augmenter.source.annotations) == expected(TRAIN)
    assert observed(run.evaluator.annotations) == expected(VAL)


def test_the_command_lines_data_and_class_order_reach_a_hooks_dataset(tmp_path, monkeypatch):
    monkeypatch.setenv("YOLOX_DATADIR", str(tmp_path / "nowhere"))
    with pytest.raises(UserError, match=r"voc_hooks.py, line \d+: There is no folder .*nowhere"):
        built(get_exp(EXPS / "voc_hooks.py"), *SMALL)
    order = ",".join(CLASSES[::-1])
    run = built(get_exp(EXPS / "voc_hooks.py"), *SMALL, "data_dir", tmp_path / "VOCdevkit", "class_names", order)
    assert run.info.classes == CLASSES[::-1]
    assert observed(run.evaluator.annotations) == expected(VAL)


@pytest.mark.parametrize("reads_itself", [False, True])
def test_a_coco_dataset_hook_gives_the_batches_of_the_plain_run(reads_itself, tmp_path, tiny_overrides, tiny_exp):
    head = "from yolox.data import COCODataset\nclass Mine(COCODataset):\n"
    head += "    def load_image(self, index): return super().load_image(index)\n" if reads_itself else "    pass\n"
    body = """
    def get_dataset(self, cache, cache_type="ram"):
        return Mine(self.data_dir, self.train_ann, img_size=self.input_size, cache=True)
    """
    hooked = built(get_exp(exp_file(tmp_path / "exp.py", body, head)), *tiny_overrides).loader
    for ours, theirs in zip(
        built(tiny_exp).loader.trial_batch().tensors(), hooked.trial_batch().tensors(), strict=True
    ):
        torch.testing.assert_close(ours, theirs)
    assert (hooked.batches.augmenter.source._cache is None) == reads_itself


COCO_HOOKS = """
def get_dataset(self):
    return COCODataset("datasets/COCO", {train!r}, img_size=self.input_size)
def get_eval_dataset(self):
    return COCODataset("datasets/COCO", "instances_val2017.json", "val2017", self.test_size)
"""


@pytest.fixture
def roboflow_export(tiny_data, tmp_path):
    for split, folder in (("train", "train"), ("val", "valid")):
        images = shutil.copytree(tiny_data / f"{split}2017", tmp_path / "export" / folder)
        shutil.copy(tiny_data / f"annotations/instances_{split}2017.json", images / "_annotations.coco.json")
    return tmp_path / "export"


def test_coco_file_names_on_a_roboflow_export_get_its_paths_and_a_remedy(roboflow_export, tmp_path, tiny_overrides):
    body = 'train_ann, val_ann = "instances_train2017.json", "instances_val2017.json"'
    with pytest.raises(UserError, match=r"train/_annotations.coco.json") as refusal:
        built(get_exp(exp_file(tmp_path / "exp.py", body)), *tiny_overrides, "data_dir", roboflow_export)
    assert "train_ann" in str(refusal.value)


@pytest.mark.parametrize("train", ["instances_train2017.json", "train/_annotations.coco.json", "night.json"])
def test_coco_hooks_on_a_roboflow_export_read_it_or_name_its_files(train, roboflow_export, tmp_path, tiny_overrides):
    exp = get_exp(exp_file(tmp_path / "exp.py", COCO_HOOKS.format(train=train), "from yolox.data import COCODataset\n"))
    overrides = [*tiny_overrides, "data_dir", roboflow_export]
    if train == "night.json":
        with pytest.raises(UserError, match=r"json_file: train/_annotations.coco.json, valid/_annotations.coco.json"):
            built(exp, *overrides)
        return
    run = built(exp, *overrides)
    tables = (run.loader.batches.augmenter.source.annotations, run.evaluator.annotations)
    assert [(len(table), Path(table.paths[0]).parent.name) for table in tables] == [(12, "train"), (5, "valid")]


def test_class_map_changes_the_labels_that_a_stock_dataset_trains_and_is_scored_on(tmp_path, tiny_overrides):
    body = COCO_HOOKS.format(train="instances_train2017.json")
    exp = get_exp(exp_file(tmp_path / "exp.py", body, "from yolox.data import COCODataset\n"))
    plain = built(exp, *tiny_overrides).dataset
    mapped = built(exp, "class_map", {"circle": None, "square": "angular", "triangle": "angular"}).dataset
    assert (plain.classes, mapped.classes) == (("circle", "square", "star", "triangle"), ("angular", "star"))
    for before, after in zip(plain.for_training(), mapped.for_training(), strict=True):
        source = mapped.images(after, exp.input_size)
        labels = np.concatenate([source.boxes(index)[1] for index in range(len(after))])
        assert labels.tolist() == [int(label == 2) for label in before.labels if label != 0]


@pytest.mark.parametrize(("name", "source"), [("own_dataset", "pull_item"), ("own_loader", "own loader")])
def test_class_map_is_refused_where_the_users_code_gives_the_labels(name, source):
    exp = get_exp(EXPS / f"{name}.py")
    with pytest.raises(UserError, match=f"class_map cannot change the labels that .*{source} gives"):
        built(exp, "batch_size", 2, "class_map", {"0": None})


def test_a_dataset_class_of_ones_own_is_augmented_and_scored():
    run = built(get_exp(EXPS / "own_dataset.py"), *SMALL, *PLAIN)
    assert_boxes_are_on_the_squares(run.loader.trial_batch())
    truth = run.evaluator.annotations
    assert truth.areas.tolist() == [32 * 32] * 3
    assert (run.evaluator[0].images[2, 8:24, 20:36] == 255).all()
    perfect = DetectionTable(np.arange(3), truth.boxes, np.ones(3), truth.labels)
    assert run.evaluator.score(perfect).ap == pytest.approx(1)


@pytest.mark.slow
def test_a_dataset_class_from_a_sibling_file_works_in_a_spawned_worker(tmp_path):
    file = tmp_path / "child.py"
    file.write_text(f"import sys\nsys.path.append({str(EXPS)!r})\nfrom own_dataset import Exp\nsys.path.pop()\n")
    loader = built(get_exp(file), *SMALL, *PLAIN, "data_num_workers", 1).loader
    before = multiprocessing.get_start_method()
    multiprocessing.set_start_method("spawn", force=True)
    try:
        (batch,) = loader.load(range(1))
    finally:
        multiprocessing.set_start_method(before, force=True)
    assert torch.equal(batch.images, loader.trial_batch().images)


def test_a_loader_of_ones_own_is_run_resized_and_warns_on_resuming(logged):
    run = built(get_exp(EXPS / "own_loader.py"), "batch_size", 2, "random_size", "4,4")
    assert (type(run.loader), run.schedule.steps) == (OwnLoader, 4)
    batches = list(run.loader.load(range(4)))
    assert [batch.images.shape for batch in batches] == [(2, 128, 128, 3)] * 4
    assert_boxes_are_on_the_squares(batches[0])
    assert "data order" not in "".join(logged)
    next(run.loader.load(range(1, 4)))
    assert "data order may differ" in logged[-1]


def test_mosaic_in_a_loader_of_ones_own_closes_on_time():
    run = built(get_exp(EXPS / "own_loader.py"), *SMALL, "with_mosaic", True)
    with_mosaic, closing = run.loader.load(range(2))
    assert with_mosaic.targets.valid.sum() > 4
    assert_boxes_are_on_the_squares(closing)


@pytest.mark.parametrize(
    ("images", "labels", "cause"),
    [
        (torch.full((1, 3, 64, 64), -0.5), torch.ones(1, 1, 5), "Normalising"),
        (torch.zeros(1, 64, 64, 3), torch.ones(1, 1, 5), "must yield"),
        (torch.zeros(1, 3, 64, 64), torch.full((1, 1, 5), 2), "class outside 0 to 1"),
    ],
)
def test_batches_of_another_form_are_refused(images, labels, cause):
    with pytest.raises(UserError, match=cause):
        OwnLoader([(images, labels)], 2, 0, ((64, 64),), 0, CPU.device).trial_batch()


HOOK = "def get_dataset(self):\n    from yolox import data\n    return data.{}"
HEAD = """
def get_model(self):
    model = super().get_model()
    model.head.{}
    return model
"""


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ("perspective = 0.001", "perspective"),
        ("rgb_means = (0.485, 0.456, 0.406)", "rgb_means.*--legacy"),
        ("scheduler = 'yoloxsemiwarmcos'", "scheduler"),
        *(
            (f"def {name}(self): pass", rf"{name}\(\)")
            for name in ("preprocess", "random_resize", "eval", "get_trainer")
        ),
        (HOOK.format("MOTDataset()"), "line 5: .*MOTDataset is not supported"),
        (HOOK.format("TrainTransform(rgb_means=(0, 0, 0), std=(1, 1, 1))"), "line 5: .*rgb_means with std"),
        (HOOK.format("ValTransform(legacy=True)"), "legacy"),
        (HOOK.format("MosaicDetection(None, (64, 64), perspective=0.1)"), "perspective"),
        (HEAD.format("get_losses = print"), "YOLOXHead.get_losses"),
        (HEAD.format("use_l1 = True"), "YOLOXHead.use_l1"),
        ("def get_evaluator(self, batch_size, is_distributed): return self", "evaluator of your own"),
        ("def get_data_loader(self, *_): return super().get_data_loader(3, False)", "batches of 3"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(body, named, tmp_path, tiny_overrides):
    with pytest.raises(UserError, match=named):
        built(get_exp(exp_file(tmp_path / "exp.py", body)), *tiny_overrides)


def test_a_loader_of_ones_own_may_pad_a_batch_of_backgrounds_to_no_rows():
    batches = [(torch.full((2, 3, 32, 32), 114.0), torch.zeros(2, 0, 5))]
    batch = OwnLoader(batches, 3, 0, ((32, 32),), 0, CPU.device).trial_batch()
    assert batch.targets.valid.tolist() == [[False], [False]]
