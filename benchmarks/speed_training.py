"""The stages of speed.py that run on the device: the loss, the step and a whole epoch."""

import copy
import sys
from collections.abc import Generator
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import peer
import torch
from measuring import DEVICE, Job, Stream, extra_megabytes, in_turns, operator_calls, repeated, seconds
from speed_inputs import Inputs, Weights, random_weights
from torch import Tensor

from yolox_distill.data.loading.augment import Augmentation, Augmenter
from yolox_distill.data.loading.batches import TrainBatches, steps_per_epoch
from yolox_distill.data.loading.loader import TrainLoader
from yolox_distill.data.loading.source import ImageSource
from yolox_distill.data.table import Annotations
from yolox_distill.distill.methods import METHODS
from yolox_distill.distill.teachers.frozen import Teacher
from yolox_distill.losses import detection_loss, simota
from yolox_distill.models.network import Architecture, describe, to_channels_last
from yolox_distill.precision import Precision
from yolox_distill.structures import Batch, Targets, network_input
from yolox_distill.training.compiling import compiled
from yolox_distill.training.ema import Ema
from yolox_distill.training.graphs import GraphedStep
from yolox_distill.training.model import TrainingModel
from yolox_distill.training.monitor import StepMeter
from yolox_distill.training.optimizer import build_optimizer
from yolox_distill.training.preflight import preflight
from yolox_distill.training.schedule import StepPlan
from yolox_distill.training.trainer import Trainer

Figures = dict[str, Any]
_ON_GPU = DEVICE.type == "cuda"
_COMPARED = Precision(DEVICE, torch.float16 if _ON_GPU else torch.float32)  # as users train there
# Low, so that both sides time the same weights all along; the peer does not clip.
_LEARNING_RATE = 1e-5
_PLAN = StepPlan(_LEARNING_RATE)
_PLAIN = Augmentation(mosaic_prob=0, hsv_prob=0, flip_prob=0)


def _batches(table: Annotations, side: int, batch_size: int, recipe: Augmentation) -> TrainBatches:
    source = ImageSource(table, (side, side))
    return TrainBatches(Augmenter(source, recipe), batch_size, 0, ((side, side),), sys.maxsize)


def _coco_batch(inputs: Inputs, side: int, images: int, recipe: Augmentation) -> Batch:
    return _batches(inputs.table("coco128", "val"), inputs.side(side), inputs.count(images), recipe)[0][0].to(DEVICE)


def _network(weights: Weights) -> torch.nn.Module:
    network = weights[0].build()
    network.load_state_dict(weights[1])
    return network.to(DEVICE)


def _trainer(
    student: Weights, teacher: Weights, batch: Batch, dtype: torch.dtype = _COMPARED.dtype, **options: Any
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


def _steppers(inputs: Inputs, student: Weights, teacher: Weights, batch: Batch) -> dict[str, Trainer | GraphedStep]:
    """Returns our step, and on a GPU also its CUDA graph. A small run takes both anywhere, to try the code."""
    steppers: dict[str, Trainer | GraphedStep] = {"ours": _trainer(student, teacher, batch)}
    if _ON_GPU or inputs.small:
        steppers["ours_graph"] = GraphedStep(_trainer(student, teacher, batch))
    return steppers


def _replays(steppers: dict[str, Trainer | GraphedStep]) -> Figures:
    return {"replays": steppers["ours_graph"].replays} if "ours_graph" in steppers else {}


def _peer_step(student: Weights, teacher: Weights, ours: Trainer, tuned: bool = False) -> peer.Step:
    losses = {name: copy.deepcopy(loss).cpu() for name, loss in ours.model.losses.items()}
    return peer.Step(student, teacher, losses, _LEARNING_RATE, ours.precision, tuned)


def _peer_job(step: peer.Step, batch: Batch) -> Job:
    return partial(step, network_input(batch.images).contiguous(memory_format=step.layout), peer.labels(batch.targets))


def _same(ours: Tensor, theirs: Tensor) -> float:
    """Proof that both sides do the same work. On a GPU the peer rounds its labels to half, and assigns otherwise."""
    torch.testing.assert_close(ours, theirs, rtol=0.1 if _ON_GPU else 1e-3, atol=0, check_dtype=False)
    return ours.item()


def _each_in_turns(inputs: Inputs, jobs: dict[str, Job], rounds: int) -> dict[str, float]:
    """Returns the seconds of one call. A GPU gets many at once, so that the host runs ahead of it as in training."""
    calls = inputs.count(20) if _ON_GPU else 1
    times = in_turns({name: repeated(job, calls) for name, job in jobs.items()}, inputs.count(rounds))
    return {name: time / calls for name, time in times.items()}


def loss(inputs: Inputs, recipe: Augmentation = _PLAIN) -> Figures:
    """YOLOX-Nano's outputs for 16 COCO images at 640 px."""
    batch = _coco_batch(inputs, 640, 16, recipe)
    with torch.no_grad():
        outputs = _network(inputs.nano("yolox_nano_coco.pth", batch.images)).eval()(network_input(batch.images))
    for tensor in (outputs.raw_boxes, outputs.objectness, outputs.classes):
        tensor.requires_grad_()

    def ours() -> Tensor:
        predictions = replace(outputs)  # without the anchor grid of the last call
        return sum(detection_loss(predictions, batch.targets, simota(predictions, batch.targets)).values())

    jobs, figures = {"ours": ours}, {}
    if inputs.with_peer:
        jobs["peer"] = peer.loss_job(outputs, batch.targets)
        figures["loss"] = _same(ours(), jobs["peer"]())
    with_backward = {side: lambda job=job: job().backward() for side, job in jobs.items()}
    return figures | {
        "boxes": int(batch.targets.valid.sum()),
        "seconds": _each_in_turns(inputs, jobs, rounds=11),
        "seconds_with_backward": _each_in_turns(inputs, with_backward, rounds=5),
        "operators": {side: operator_calls(job) for side, job in jobs.items()},
    }


def crowded_assignment(inputs: Inputs) -> Figures:
    """16 images of 1,000 boxes at 640 px, with 80 classes."""
    rng = np.random.default_rng(0)
    images = _coco_batch(inputs, 640, 16, _PLAIN).images
    student = inputs.nano("yolox_nano_coco.pth", images)
    low = rng.uniform(0, images.shape[1] - 40, (len(images), 1000, 2))
    boxes = np.concatenate([low, low + rng.uniform(4, 40, low.shape)], axis=2)
    classes = rng.integers(student[0].num_classes, size=low.shape[:2])
    batch = Batch(images, Targets.padded(list(boxes), list(classes))).to(DEVICE)
    with torch.no_grad():
        predictions = _network(student).eval()(network_input(batch.images))

    def job() -> None:
        simota(predictions, batch.targets)

    return {
        "extra_megabytes": extra_megabytes(job),
        "seconds": {"ours": seconds(job)},
        "operators": operator_calls(job),
    }


def _s_into_nano(inputs: Inputs) -> tuple[Weights, Weights, Batch]:
    batch = _coco_batch(inputs, 416, 8, Augmentation())
    student = inputs.nano("yolox_nano_coco.pth", batch.images)
    return student, random_weights(Architecture(0.33, 0.5, False, student[0].num_classes), batch.images), batch


def step(inputs: Inputs) -> Figures:
    """YOLOX-s into nano, on 8 augmented COCO images at 416 px, against the peer as it ships and tuned."""
    student, teacher, batch = _s_into_nano(inputs)
    steppers, figures = _steppers(inputs, student, teacher, batch), {"precision": _COMPARED.name}
    ours, jobs = steppers["ours"], {name: partial(stepper.step, batch, _PLAN) for name, stepper in steppers.items()}
    if inputs.with_peer:
        jobs["peer"] = _peer_job(_peer_step(student, teacher, ours), batch)
        jobs["tuned_peer"] = _peer_job(_peer_step(student, teacher, ours, tuned=True), batch)
        first_loss = jobs["ours"]().terms["total"]
        for name in ("peer", "tuned_peer"):
            figures["loss"] = _same(first_loss, jobs[name]())
    figures["seconds"] = _each_in_turns(inputs, jobs, rounds=11)
    meter = StepMeter(DEVICE, ours.world)
    figures["operators"] = {"ours": operator_calls(lambda: meter.add(jobs["ours"]()))}
    if inputs.with_peer:
        figures["operators"]["peer"] = operator_calls(jobs["peer"])
    return figures | _replays(steppers)


def step_options(inputs: Inputs, with_compile: bool = False) -> Figures:
    """The same step in float32, in float16 and in parts."""
    student, teacher, batch = _s_into_nano(inputs)
    trainers = {
        "ours": _trainer(student, teacher, batch, torch.float32),
        "ours_float16": _trainer(student, teacher, batch, torch.float16),
        "ours_accumulate_4": _trainer(student, teacher, batch, torch.float32, accumulate=inputs.count(4)),
    }
    jobs, figures = {name: partial(trainer.step, batch, _PLAN) for name, trainer in trainers.items()}, {}
    with ExitStack() as compile_flags:
        if with_compile:
            fast, first_loss = _trainer(student, teacher, batch, torch.float32), jobs["ours"]().terms["total"]
            compile_flags.enter_context(compiled([fast.model.student, fast.teacher.network], multi_scale=False))
            jobs["ours_compiled"] = partial(fast.step, batch, _PLAN)
            figures["compile_seconds"] = seconds(lambda: _same(jobs["ours_compiled"]().terms["total"], first_loss))
        figures["seconds"] = _each_in_turns(inputs, jobs, rounds=7)
    figures["extra_megabytes"] = {name: extra_megabytes(jobs[name]) for name in ("ours", "ours_accumulate_4")}

    def update(trainer: Trainer) -> None:
        trainer.ema.update(trainer._update(_LEARNING_RATE, torch.ones((), dtype=torch.bool, device=DEVICE))[1])

    updates = {name: partial(update, trainers[name]) for name in ("ours", "ours_float16")}
    if inputs.with_peer:
        theirs = _peer_step(student, teacher, trainers["ours"])
        _peer_job(theirs, batch)()  # for gradients to update from
        updates["peer"] = theirs.update
    return figures | {"update_operators": {name: operator_calls(job) for name, job in updates.items()}}


def epoch(inputs: Inputs) -> Figures:
    """BCCD from its JPEG files, each side with its default workers and cache.

    On a GPU it is the starter's YOLOX-s into nano at 416 px; on a CPU, nano into a student of width 0.125 at 256 px.
    """
    side, images = inputs.side(416 if _ON_GPU else 256), inputs.count(8)
    table, recipe = inputs.table("bccd", "train"), {"mosaic_prob": 0.5, "mosaic_scale": (0.5, 1.5)}
    loader = TrainLoader(_batches(table, side, images, Augmentation(mixup_prob=0, **recipe)), None, DEVICE)
    figures = {"workers": loader.workers, "seconds_to_cache_once": seconds(partial(loader.cache, None, asked=False))}
    first = loader.trial_batch()
    nano = inputs.nano("bccd_nano_best_ckpt.pth", first.images)
    # A random student, since these trained weights come near float16's limit, against which the peer has no guard.
    student = random_weights(replace(nano[0], width=0.25 if _ON_GPU else 0.125), first.images)
    teacher = random_weights(replace(nano[0], width=0.5, depthwise=False), first.images) if _ON_GPU else nano
    steppers = _steppers(inputs, student, teacher, first)

    def ours(stepper: Trainer | GraphedStep) -> Generator[object]:
        with closing(loader.load(range(sys.maxsize))) as batches:
            for batch in batches:
                yield stepper.step(batch, _PLAN)

    sides = {name: partial(ours, stepper) for name, stepper in steppers.items()}
    if inputs.with_peer:
        theirs = _peer_step(student, teacher, steppers["ours"])
        settings = recipe | {"enable_mixup": False, "input_size": (side, side)}
        sides["peer"] = peer.steps_from_files(theirs, student[0], settings, table, images)
    # A GPU must first use up all that the workers make ahead. A CPU is too slow ever to do so.
    per_epoch, (lead_in, epochs) = steps_per_epoch(len(table), images), (40, 3) if _ON_GPU else (3, 1)
    timed = inputs.count(epochs * per_epoch)
    streams = {name: Stream(steps, inputs.count(lead_in), timed) for name, steps in sides.items()}
    times = in_turns(streams, rounds=inputs.count(3), warm_up=0)
    return figures | _replays(steppers) | {"seconds": {name: time / timed * per_epoch for name, time in times.items()}}
