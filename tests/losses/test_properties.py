"""Every term and gradient is finite under half autocast, however extreme the inputs."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.support.builders import CPU, STRIDES, predictions_from_raw, reference_case
from yolox_distill.boxes import iou
from yolox_distill.distill import DistillContext
from yolox_distill.distill.methods import METHODS
from yolox_distill.losses import detection_loss, simota
from yolox_distill.precision import Precision, float32_region
from yolox_distill.structures import NetworkSpec, Targets

HALVES = [torch.float16, torch.bfloat16]
SIZE, WIDTH, CLASSES = (64, 96), 4, 3
ANCHORS = sum(SIZE[0] * SIZE[1] // stride**2 for stride in STRIDES)


def assert_sound(terms, assignment, inputs):
    for name, term in terms.items():
        assert (term.dtype, term.dim(), bool(term.isfinite())) == (torch.float32, 0, True), name
    gradients = torch.autograd.grad(sum(terms.values()), inputs, materialize_grads=True)
    assert all(gradient.isfinite().all() for gradient in gradients)
    assert 0 <= assignment.matched_iou.min() <= assignment.matched_iou.max() <= 1


@pytest.mark.parametrize("dtype", HALVES)
def test_boxes_whose_areas_pass_float16(assets, dtype):
    case, raw, targets = reference_case(assets, "loss_large_boxes")
    predictions = predictions_from_raw(raw.requires_grad_().to(dtype), case["size"])
    with Precision(CPU, dtype).autocast():
        assignment = simota(predictions, targets)
        terms = detection_loss(predictions, targets, assignment, use_l1=True)
    assert_sound(terms, assignment, [raw])
    assert terms["iou"].item() == pytest.approx(case["loss_iou"], rel=0.03)


def extreme_case(seed, dtype):
    rng = np.random.default_rng(seed)

    def network():
        raw = rng.normal(0, rng.choice([1, 10, 200]), (2, ANCHORS, 5 + CLASSES))
        maps = [rng.normal(0, rng.choice([1, 100]), (2, WIDTH, SIZE[0] // s, SIZE[1] // s)) for s in STRIDES]
        for level in maps:
            level[:, 0] = 7.0
        raw, *maps = inputs = [torch.tensor(array, dtype=torch.float32, requires_grad=True) for array in (raw, *maps)]
        return predictions_from_raw(raw.to(dtype), SIZE, tuple(level.to(dtype) for level in maps)), inputs

    counts = [0, 0] if seed % 4 == 0 else rng.integers(0, 12, size=2)
    centres = [rng.uniform(0, 64, (count, 2)) for count in counts]
    halves = [10 ** rng.uniform(-4, 4, (count, 2)) for count in counts]
    boxes = [np.hstack([centre - half, centre + half]) for centre, half in zip(centres, halves, strict=True)]
    return network(), network()[0], Targets.padded(boxes, [rng.integers(CLASSES, size=count) for count in counts])


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("seed", range(24))
def test_huge_and_tiny_boxes_saturated_logits_constant_channels_and_empty_batches(seed, dtype):
    (student, inputs), teacher, targets = extreme_case(seed, dtype)
    spec = NetworkSpec((WIDTH,) * 3, STRIDES, CLASSES, branch_widths=(WIDTH,) * 3)
    student, teacher = (
        replace(one, branch_features=one.features, stage_features={8: one.features[0]}) for one in (student, teacher)
    )
    spec = replace(spec, stage_widths={8: spec.widths[0]})
    torch.manual_seed(seed)
    with Precision(CPU, dtype).autocast():
        assignment = simota(student, targets)
        terms = detection_loss(student, targets, assignment, use_l1=True)

        def toy_head(maps):
            by_anchor = torch.cat([level.flatten(2) for level in maps], dim=2).transpose(1, 2)
            return predictions_from_raw(by_anchor.repeat(1, 1, 2), SIZE)

        context = DistillContext(
            student=student.float(),
            teacher_features=teacher.float().features,
            teacher_predictions=teacher.float(),
            targets=targets,
            assignment=assignment,
            finish_with_teacher_head=toy_head,
            teacher_stage_features=teacher.stage_features,
        )
        with float32_region():
            for method in METHODS.values():
                terms |= {name: method.loss_weight * term for name, term in method(spec, spec)(context).items()}
    assert_sound(terms, assignment, inputs)
    overlaps = iou(student.boxes()[:, :, None], torch.cat([targets.boxes, student.boxes()], dim=1)[:, None])
    assert 0 <= overlaps.min() <= overlaps.max() <= 1


def test_an_empty_batch_has_only_the_objectness_term():
    predictions = predictions_from_raw(torch.zeros(2, ANCHORS, 8), SIZE)
    targets = Targets.padded([[], []], [[], []])
    terms = detection_loss(predictions, targets, simota(predictions, targets))
    assert {name: term.item() for name, term in terms.items()} == pytest.approx(
        {"iou": 0, "obj": 2 * ANCHORS * np.log(2), "cls": 0, "l1": 0}
    )


def test_nan_predictions_reach_the_loss_without_an_error():
    predictions = predictions_from_raw(torch.full((1, ANCHORS, 8), torch.nan), SIZE)
    targets = Targets.padded([[[8, 8, 40, 40]]], [[1]])
    assert detection_loss(predictions, targets, simota(predictions, targets))["obj"].isnan()
