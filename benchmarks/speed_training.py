"""The stages of speed.py that run on the device: the loss, the step and a whole epoch."""

import copy
import sys
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np
import peer
import torch
from measuring import DEVICE, Elsewhere, assets, extra_megabytes, in_turns, operator_calls, seconds
from torch import Tensor

from yolox_distill.checkpoint.contents import load_checkpoint
from yolox_distill.checkpoint.weights import read_architecture
from yolox_distill.data.dataset import open_dataset
from yolox_distill.data.loading.augment import Augmentation, Augmenter
from yolox_distill.data.loading.batches import TrainBatches, steps_per_epoch
from yolox_distill.data.loading.loader import TrainLoader
from yolox_distill.data.loading.source import ImageSource
from yolox_distill.distill.methods import METHODS
from yolox_distill.distill.teachers.frozen import Teacher
from yolox_distill.losses import detection_loss, simota
from yolox_distill.models.network import Architecture, describe, to_channels_last
from yolox_distill.precision import Precision
from yolox_distill.structures import Batch, Targets, network_input
from yolox_distill.training.compiling import compiled
from yolox_distill.training.ema import Ema
from yolox_distill.training.model import TrainingModel
from yolox_distill.training.monitor import StepMeter
from yolox_distill.training.optimizer import build_optimizer
from yolox_distill.training.preflight import preflight
from yolox_distill.training.schedule import StepPlan
from yolox_distill.training.trainer import Trainer

Figures = dict[str, Any]
Weights = tuple[Architecture, dict[str, Tensor]]
# Low, so that both sides time the same weights all along; the peer does not clip.
_LEARNING_RATE = 1e-5
_PLAN = StepPlan(_LEARNING_RATE)
_PLAIN = Augmentation(mosaic_prob=0, hsv_prob=0, flip_prob=0)


def _batches(dataset: str, split: str, side: int, batch_size: int, recipe: Augmentation) -> TrainBatches:
    source = ImageSource(open_dataset(assets() / "data" / dataset).split(split), (side, side))
    return TrainBatches(Augmenter(source, recipe), batch_size, 0, ((side, side),), sys.maxsize)


def _stored(name: str) -> Weights:
    checkpoint = load_checkpoint(assets() / "weights" / name)
    return read_architecture(checkpoint, "-f"), checkpoint.weights


def _random(architecture: Architecture, images: Tensor) -> Weights:
    """With statistics from real images: fresh ones shrink the activations to denormals, which are slow."""
    torch.manual_seed(0)
    network = architecture.build()
    for module in network.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
    with torch.no_grad():
        network(network_input(images[:4].cpu()))
    return architecture, network.state_dict()


def _network(weights: Weights) -> torch.nn.Module:
    network = weights[0].build()
    network.load_state_dict(weights[1])
    return network.to(DEVICE)


def _trainer(
    student: Weights, teacher: Weights, batch: Batch, dtype: torch.dtype = torch.float32, **options: Any
) -> Trainer:
    precision, size = Precision(DEVICE, dtype), (64, 64)
    precision.activate()
    network, frozen = _network(student), Teacher(_network(teacher), DEVICE, size)
    torch.manual_seed(0)
    losses = {name: METHODS[name](describe(network, size), frozen.spec) for name in ("objectness", "cwd")}
    model = TrainingModel(network, losses).to(DEVICE)
    to_channels_last(model)
    scale = preflight(model, frozen, batch, precision).loss_scale if precision.is_half else 1.0
    optimizer, ema = build_optimizer("sgd", model, _LEARNING_RATE, 0.9, 5e-4), Ema(network, 0.9998, 2000)
    return Trainer(model, frozen, optimizer, precision, ema=ema, max_grad_norm=10.0, loss_scale=scale, **options)


def _peer_parts(student: Weights, teacher: Weights, ours: Trainer) -> tuple[Any, ...]:
    losses = {name: copy.deepcopy(loss).cpu() for name, loss in ours.model.losses.items()}
    return student, teacher, losses, _LEARNING_RATE


def _same(ours: Tensor, theirs: Tensor) -> float:
    """Proof that both sides do the same work."""
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=0)
    return ours.item()


def loss(recipe: Augmentation = _PLAIN) -> Figures:
    """YOLOX-Nano's outputs for 16 COCO images at 640 px."""
    batch = _batches("coco128", "val", 640, 16, recipe)[0][0].to(DEVICE)
    with torch.no_grad():
        outputs = _network(_stored("yolox_nano_coco.pth")).eval()(network_input(batch.images))
    for tensor in (outputs.raw_boxes, outputs.objectness, outputs.classes):
        tensor.requires_grad_()

    def ours() -> Tensor:
        predictions = replace(outputs)  # without the anchor grid of the last call
        return sum(detection_loss(predictions, batch.targets, simota(predictions, batch.targets)).values())

    jobs = {"ours": ours, "peer": peer.loss_job(outputs, batch.targets)}
    return {
        "loss": _same(ours(), jobs["peer"]()),
        "boxes": int(batch.targets.valid.sum()),
        "seconds": in_turns(jobs, rounds=11),
        "seconds_with_backward": in_turns(
            {side: lambda job=job: job().backward() for side, job in jobs.items()}, rounds=5
        ),
        "operators": {side: operator_calls(job) for side, job in jobs.items()},
    }


def crowded_assignment() -> Figures:
    """16 images of 1,000 boxes at 640 px, with 80 classes."""
    rng = np.random.default_rng(0)
    low = rng.uniform(0, 600, (16, 1000, 2))
    boxes = np.concatenate([low, low + rng.uniform(4, 40, low.shape)], axis=2)
    images = _batches("coco128", "val", 640, 16, _PLAIN)[0][0].images
    batch = Batch(images, Targets.padded(list(boxes), list(rng.integers(80, size=(16, 1000))))).to(DEVICE)
    with torch.no_grad():
        predictions = _network(_stored("yolox_nano_coco.pth")).eval()(network_input(batch.images))

    def job() -> None:
        simota(predictions, batch.targets)

    return {
        "extra_megabytes": extra_megabytes(job),
        "seconds": {"ours": seconds(job)},
        "operators": operator_calls(job),
    }


def step(with_compile: bool) -> Figures:
    """YOLOX-s into nano, on 8 augmented COCO images at 416 px."""
    batch = _batches("coco128", "val", 416, 8, Augmentation())[0][0].to(DEVICE)
    student, teacher = _stored("yolox_nano_coco.pth"), _random(Architecture(0.33, 0.5, False, 80), batch.images)
    trainers = {
        "ours": _trainer(student, teacher, batch),
        "ours_float16": _trainer(student, teacher, batch, torch.float16),
        "ours_accumulate_4": _trainer(student, teacher, batch, accumulate=4),
    }
    ours, figures = trainers["ours"], {}
    peers = {
        name: peer.Step(*_peer_parts(student, teacher, ours), tuned)
        for name, tuned in (("peer", False), ("peer_tuned", True))
    }
    images, rows = network_input(batch.images).contiguous(), peer.labels(batch.targets)
    first_loss = ours.step(batch, _PLAN).terms["total"]
    figures["loss"] = _same(first_loss, peers["peer"](images, rows))
    compile_flags = ExitStack()
    if with_compile:
        fast = trainers["ours_compiled"] = _trainer(student, teacher, batch)
        compile_flags.enter_context(compiled([fast.model.student, fast.teacher.network], multi_scale=False))
        figures["compile_seconds"] = seconds(lambda: _same(fast.step(batch, _PLAN).terms["total"], first_loss))

    jobs = {name: lambda trainer=trainer: trainer.step(batch, _PLAN) for name, trainer in trainers.items()}
    jobs |= {name: lambda step=step: step(images, rows) for name, step in peers.items()}
    as_shipped = Elsewhere(peer.step_job, _peer_parts(student, teacher, ours), images.cpu(), rows.cpu())
    with compile_flags:
        figures["seconds"] = in_turns(jobs | {"peer": as_shipped}, rounds=9)
    figures["extra_megabytes"] = {name: extra_megabytes(jobs[name]) for name in ("ours", "ours_accumulate_4")}

    def update(trainer: Trainer) -> None:
        trainer.ema.update(trainer._update(_LEARNING_RATE, yes)[1])

    meter, yes = StepMeter(DEVICE, ours.world), torch.ones((), dtype=torch.bool, device=DEVICE)
    figures["operators"] = {
        "ours": operator_calls(lambda: meter.add(jobs["ours"]())),
        "peer": operator_calls(jobs["peer"]),
    }
    figures["update_operators"] = {
        **{name: operator_calls(lambda name=name: update(trainers[name])) for name in ("ours", "ours_float16")},
        "peer": operator_calls(peers["peer"].update),
    }
    return figures


def epoch() -> Figures:
    """BCCD from its JPEG files, with two loader workers: nano into a student of width 0.125, at 256 px."""
    recipe = Augmentation(mosaic_prob=0.5, mixup_prob=0, mosaic_scale=(0.5, 1.5))
    batches = _batches("bccd", "train", 256, 8, recipe)
    table, first = batches.augmenter.source.annotations, batches[0][0].to(DEVICE)
    student, teacher = _random(Architecture(0.33, 0.125, True, 3), first.images), _stored("bccd_nano_best_ckpt.pth")
    trainer, steps = _trainer(student, teacher, first), steps_per_epoch(len(table), 8)
    shared = {"mosaic_prob": 0.5, "enable_mixup": False, "mosaic_scale": (0.5, 1.5), "input_size": (256, 256)}
    theirs = Elsewhere(
        peer.epoch_job, _peer_parts(student, teacher, trainer), shared | {"data_num_workers": 2}, table, 8
    )

    def ours() -> None:
        for batch in TrainLoader(batches, 2, DEVICE).load(range(steps)):
            trainer.step(batch, _PLAN)

    return {"seconds": in_turns({"ours": ours, "peer": theirs}, rounds=5, warm_up=int(DEVICE.type == "cuda"))}
