"""Small objects that many tests need."""

import json

import numpy as np
import torch

from tests.support import light
from yolox_distill.boxes import corners
from yolox_distill.checkpoint.contents import ModelInfo, save_checkpoint
from yolox_distill.distill.methods import METHODS
from yolox_distill.distill.teachers.frozen import Teacher
from yolox_distill.models.network import Architecture, describe, to_channels_last
from yolox_distill.precision import Precision
from yolox_distill.structures import Batch, Predictions, Targets
from yolox_distill.training.ema import Ema
from yolox_distill.training.model import TrainingModel
from yolox_distill.training.optimizer import build_optimizer
from yolox_distill.training.trainer import Trainer

STRIDES = (8, 16, 32)
CPU = torch.device("cpu")
DTYPES = [torch.float32, torch.float16, torch.bfloat16]


def tiny_network(width=0.125, num_classes=3, depthwise=False, seed=0):
    torch.manual_seed(seed)
    return Architecture(0.33, width, depthwise, num_classes).build()


def numbered_teacher(path, classes, named=True):
    """Its logit for class n is n."""
    network = tiny_network(0.0625, len(classes))
    for output in network.head.cls_preds:
        output.weight.data.zero_()
        output.bias.data = torch.arange(float(len(classes)))
    info = ModelInfo(Architecture(0.33, 0.0625, False, len(classes)), tuple(classes) if named else None)
    save_checkpoint(path, network, info)
    return path


def predictions_from_raw(raw, size, features=None):
    """`raw` is [images, anchors, 4 + 1 + classes], as in the reference files."""
    height, width = size
    features = features or tuple(raw.new_zeros(len(raw), 1, height // s, width // s) for s in STRIDES)
    return Predictions(raw[..., :4], raw[..., 4], raw[..., 5:], features, STRIDES)


def raw_outputs(predictions):
    return torch.cat([predictions.raw_boxes, predictions.objectness[..., None], predictions.classes], dim=2)


def reference_case(assets, name):
    """The arrays of a reference loss file, with its raw outputs and targets as tensors."""
    case = dict(np.load(assets / "reference" / f"{name}.npz"))
    labels = torch.from_numpy(case["labels"])
    targets = Targets(corners(labels[..., 1:3], labels[..., 3:]), labels[..., 0].long(), labels.abs().sum(2) > 0)
    return case, torch.from_numpy(case["raw"]), targets


def random_batch(images=2, size=64, boxes=3, num_classes=3, seed=0):
    rng = np.random.default_rng(seed)
    pixels = torch.from_numpy(rng.integers(0, 256, (images, size, size, 3), dtype=np.uint8))
    low = rng.uniform(0, size / 2, (images, boxes, 2))
    corner_boxes = np.concatenate([low, low + rng.uniform(4, size / 2, low.shape)], axis=2)
    return Batch(pixels, Targets.padded(list(corner_boxes), list(rng.integers(0, num_classes, (images, boxes)))))


def tiny_parts(methods=("objectness", "cwd"), student=None, teacher=None, device=CPU, **model_options):
    """A TrainingModel with the named methods, and its Teacher."""
    student = (student or tiny_network(0.0625)).to(device)
    teacher = Teacher(teacher or tiny_network(0.125, seed=1), device, (64, 64))
    spec = describe(student, (64, 64))
    methods = methods if isinstance(methods, dict) else {name: METHODS[name] for name in methods}
    losses = {name: method(spec, teacher.spec) for name, method in methods.items()}
    model = TrainingModel(student, losses, **model_options).to(device)
    to_channels_last(model)
    return model, teacher


def light_parts(methods=("objectness", "cwd"), **options):
    """The same in networks of few layers, which lack a backbone's stages and the head's branches."""
    exp = light.Exp()
    exp.num_classes = 3
    torch.manual_seed(0)
    return tiny_parts(methods, exp.get_model(), exp.get_model(), **options)


def trainer_for(model, teacher, dtype=torch.float32, optimizer="sgd", **options):
    if isinstance(optimizer, str):
        optimizer = build_optimizer(optimizer, model, 0.01, 0.9, 5e-4)
    precision = Precision(next(model.parameters()).device, dtype)
    options = {"ema": Ema(model.student, 0.9, 2), "max_grad_norm": 10.0, "loss_scale": 4.0} | options
    return Trainer(model, teacher, optimizer, precision, **options)


def leaves(value, path=""):
    """The tensors and plain values in nested containers, copied, by path."""
    if isinstance(value, dict | list | tuple):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return {name: leaf for key, item in items for name, leaf in leaves(item, f"{path}/{key}").items()}
    return {path: value.detach().clone() if isinstance(value, torch.Tensor) else value}


def differences(first, second):
    """The paths at which two results of `leaves` are not bit for bit the same."""

    def same(a, b):
        return torch.equal(a, b) if isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor) else a == b

    return sorted(path for path in first.keys() | second.keys() if not same(first.get(path), second.get(path)))


def run_outcome(folder):
    """All that a run folder holds and that must not depend on restarts, workers or the time taken."""
    # The safe reader is several times slower, and the test has just written these.
    files = {name: torch.load(folder / name, weights_only=False) for name in ("latest_ckpt.pth", "best_ckpt.pth")}
    for contents in files.values():
        del contents["run"]
    files["metrics"] = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    timings = ("/seconds", "/images_per_second", "/data_wait_share")
    return {path: value for path, value in leaves(files).items() if not path.endswith(timings)}
