"""Each method against a plain float64 loop written from its formula."""

import copy
import itertools
import math

import numpy as np
import pytest
import torch

from tests.support.builders import CPU, STRIDES, predictions_from_raw, random_batch, tiny_network, tiny_parts
from yolox_distill.distill import DistillContext
from yolox_distill.distill.feature_losses import keep_raw_maps
from yolox_distill.distill.methods import METHODS, method_weights
from yolox_distill.distill.teachers.frozen import Teacher
from yolox_distill.errors import UserError
from yolox_distill.losses import detection_loss, simota
from yolox_distill.models.network import describe
from yolox_distill.structures import network_input

BATCH = random_batch()
IMAGES = network_input(BATCH.images)


def lively(network):
    """A fresh network in eval mode answers almost the same everywhere; this one does not."""
    for module in network.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
    network(IMAGES)
    network.head.initialize_biases(0.3)
    return network.eval()


def context_of(student, teacher):
    predictions, taught = student(IMAGES), teacher(IMAGES)
    return DistillContext(
        student=predictions,
        teacher_features=taught.features,
        teacher_predictions=taught.predictions,
        targets=BATCH.targets,
        assignment=simota(predictions, BATCH.targets),
        finish_with_teacher_head=taught.finish_head,
        teacher_stage_features=taught.stages,
    )


def array(tensor):
    return tensor.detach().double().numpy()


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def bce(logit, target):
    return -(target * np.log(sigmoid(logit)) + (1 - target) * np.log(sigmoid(-logit)))


def softmax(x):
    return np.exp(x - x.max()) / np.exp(x - x.max()).sum()


def z(maps):
    channels = [maps[:, c] for c in range(maps.shape[1])]
    return np.stack([(channel - channel.mean()) / math.sqrt(channel.var() + 1e-5) for channel in channels], axis=1)


def conv(layer, maps):
    weight, reach = array(layer.weight), layer.kernel_size[0] // 2
    padded = np.pad(maps, [(0, 0), (0, 0), (reach, reach), (reach, reach)])
    output = array(layer.bias)[:, None, None]
    for dy, dx in itertools.product(range(2 * reach + 1), repeat=2):
        window = padded[:, :, dy : dy + maps.shape[2], dx : dx + maps.shape[3]]
        output = output + np.einsum("oi,nihw->nohw", weight[:, :, dy, dx], window)
    return output


def two_convs(layers, maps, z):
    return conv(layers[2], np.maximum(z(conv(layers[0], maps)), 0))


def raw(maps):
    return maps


def levels(loss, context, adapt=conv):
    for adapter, student, teacher in zip(
        loss.adapters.levels, context.student.features, context.teacher_features, strict=True
    ):
        yield adapt(adapter, array(student)), array(teacher)


def anchors(*both):
    """For each anchor of each image, each network's (raw box, objectness, classes, corners)."""
    grid = [(x, y, stride) for stride in STRIDES for y in range(64 // stride) for x in range(64 // stride)]
    outputs = [[array(tensor) for tensor in (one.raw_boxes, one.objectness, one.classes)] for one in both]
    for image, (anchor, (x, y, stride)) in itertools.product(range(2), enumerate(grid)):
        row = []
        for boxes, objectness, classes in outputs:
            raw = boxes[image, anchor]
            centre, half = (raw[:2] + np.array([x, y])) * stride, np.exp(raw[2:]) * stride / 2
            row.append(
                (raw, objectness[image, anchor], classes[image, anchor], np.hstack([centre - half, centre + half]))
            )
        yield row


def objectness_scaled(student, teacher, distance=abs):
    sums, objects = np.zeros(3), 0.0
    for (s_box, s_obj, s_cls, _), (t_box, t_obj, t_cls, _) in anchors(student, teacher):
        o = sigmoid(t_obj)
        class_part = sum(bce(s, sigmoid(t)) - bce(t, sigmoid(t)) for s, t in zip(s_cls, t_cls, strict=True))
        sums += [bce(s_obj, o) - bce(t_obj, o), o * class_part, o * sum(map(distance, s_box - t_box))]
        objects += o
    return list(sums / max(objects, 1))


def objectness(loss, context, teacher):
    return objectness_scaled(context.student, context.teacher)


def bckd(loss, context, teacher):
    sums = np.zeros(3)
    for (_, s_obj, s_cls, a), (_, t_obj, t_cls, b) in anchors(context.student, context.teacher):
        o = sigmoid(t_obj)
        overlap = np.prod(np.maximum(np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2]), 0))
        union = np.prod(a[2:] - a[:2]) + np.prod(b[2:] - b[:2]) - overlap
        hull = np.prod(np.maximum(a[2:], b[2:]) - np.minimum(a[:2], b[:2]))
        u = max(abs(sigmoid(s_obj) * sigmoid(s_cls) - o * sigmoid(t_cls)))
        sums += [
            abs(sigmoid(s_obj) - o) * bce(s_obj, o),
            o * sum(abs(sigmoid(s_cls) - sigmoid(t_cls)) * bce(s_cls, sigmoid(t_cls))),
            4 * u * (1 - (overlap / union - (hull - union) / hull)),
        ]
    return list(sums / int((context.assignment.matched_box >= 0).sum()))


def cwd(loss, context, teacher):
    total = 0.0
    for s, t in ((z(s), z(t)) for s, t in levels(loss, context)):
        pairs = [(softmax(s[n, c]), softmax(t[n, c])) for n, c in np.ndindex(s.shape[:2])]
        total += np.mean([(p * np.log(p / q)).sum() for q, p in pairs])
    return [total]


def pkd(loss, context, teacher):
    return [sum(((z(s) - z(t)) ** 2).mean() / 2 for s, t in levels(loss, context))]


def hint(loss, context, teacher):
    return [sum(((s - t) ** 2).mean() for s, t in levels(loss, context))]


def weighted_hint(loss, context, teacher, z=z):
    best = np.reshape([sigmoid(obj) * sigmoid(cls).max() for ((_, obj, cls, _),) in anchors(context.teacher)], (2, -1))
    total, a_level = 0.0, best.sum() / 3
    for s, t in levels(loss, context, lambda layers, maps: two_convs(layers, maps, z)):
        m, best = best[:, : t[0, 0].size].reshape(2, 1, *t.shape[2:]), best[:, t[0, 0].size :]
        total += (m * (z(s) - z(t)) ** 2).sum() / (t.shape[1] * (m.sum() if z is raw else a_level))
    return [total]


def mgd(loss, context, teacher, z=z):
    total = 0.0
    for generator, (s, t) in zip(loss.generators.levels, levels(loss, context), strict=True):
        kept = array(torch.rand(2, 1, *t.shape[2:])) >= 0.65
        total += ((z(two_convs(generator, z(s) * kept, z)) - z(t)) ** 2).sum() / 2
    return [total]


def global_context(block, maps, gain):
    pooled = (maps * softmax(conv(block.attention, maps[None])[0])).sum((1, 2))
    hidden = array(block.squeeze.weight) @ pooled + array(block.squeeze.bias)
    hidden = (hidden - hidden.mean()) / math.sqrt(hidden.var() + 1e-5) * array(block.norm.weight) + array(
        block.norm.bias
    )
    return maps + gain * (array(block.expand.weight) @ np.maximum(hidden, 0) + array(block.expand.bias))[:, None, None]


def fgd(loss, context, teacher, z=z):
    def attention(maps):
        return maps[0].size * softmax(abs(maps).mean(0) / 0.5), len(maps) * softmax(abs(maps).mean((1, 2)) / 0.5)

    sums = np.zeros(4)
    for level, (students, teachers) in enumerate(levels(loss, context)):
        for s, t, boxes in zip(z(students), z(teachers), array(context.targets.boxes) / STRIDES[level], strict=True):
            foreground = np.zeros(t.shape[1:])
            for x1, y1, x2, y2 in boxes:
                cells = foreground[math.floor(y1) : math.ceil(y2), math.floor(x1) : math.ceil(x2)]
                np.maximum(cells, 1 / cells.size, out=cells)
            background = (foreground == 0) / max((foreground == 0).sum(), 1)
            (a_s, b_s), (a_t, b_t) = attention(s), attention(t)
            error = a_t * b_t[:, None, None] * (s - t) ** 2
            gain = 1 if z is raw else 1 / len(t)
            gap = global_context(loss.student_contexts[level], s, gain)
            gap -= global_context(loss.teacher_contexts[level], t, gain)
            sums += [
                (foreground * error).sum(),
                (background * error).sum(),
                abs(a_s - a_t).sum() + abs(b_s - b_t).sum(),
                (gap**2).sum(),
            ]
    return list(sums / 2 * ([2e-3, 1e-3, 1e-3, 1e-5] if z is raw else [2e-4, 1e-3, 5e-4, 4e-5]))


def backbone(loss, context, teacher):
    total, taught = 0.0, teacher.network.backbone.backbone(IMAGES)
    for adapter, stride, name in zip(loss.adapters.levels, (4, 8, 16, 32), taught, strict=True):
        s, t = conv(adapter, array(context.student.stage_features[stride])), array(taught[name])
        total += ((z(s) - z(t)) ** 2).mean() / 2
    return [total]


def crosskd(loss, context, teacher):
    head, moved = copy.deepcopy(teacher.network.head).double(), []
    for adapter, s, t in zip(
        loss.adapters.levels, context.student.branch_features, context.teacher.branch_features, strict=True
    ):
        mean, variance = array(t).mean((0, 2, 3), keepdims=True), array(t).var((0, 2, 3), keepdims=True)
        moved.append(torch.tensor(z(conv(adapter, array(s))) * np.sqrt(variance + 1e-5) + mean))
    raw = []
    for level in range(3):
        for_boxes = head.reg_convs[level][1](moved[2 * level + 1])
        classes = head.cls_preds[level](head.cls_convs[level][1](moved[2 * level]))
        raw.append(
            torch.cat([head.reg_preds[level](for_boxes), head.obj_preds[level](for_boxes), classes], 1).flatten(2)
        )
    crossed = predictions_from_raw(torch.cat(raw, 2).transpose(1, 2), (64, 64))
    return objectness_scaled(crossed, context.teacher, lambda d: d * d / 0.2 if abs(d) < 0.1 else abs(d) - 0.05)


RESCALED = ("weighted_hint", "mgd", "fgd")


@pytest.mark.parametrize(
    ("name", "as_released"), [*((name, False) for name in METHODS), *((name, True) for name in RESCALED)]
)
def test_a_method_equals_its_formula(name, as_released):
    student, teacher = (
        lively(tiny_network(0.0625, depthwise=True)),
        Teacher(lively(tiny_network(seed=1)), CPU, (64, 64)),
    )
    loss, context = METHODS[name](describe(student, (64, 64)), teacher.spec), context_of(student, teacher)
    for parameter in loss.parameters():
        torch.nn.init.normal_(parameter, std=0.2)
    if as_released:
        keep_raw_maps(loss)
    torch.manual_seed(5)
    terms = [term.item() for term in loss(context).values()]
    torch.manual_seed(5)
    assert terms == pytest.approx(globals()[name](loss, context, teacher, *[raw] * as_released), rel=1e-4)
    assert min(terms) > 0


@pytest.mark.parametrize("name", ["objectness", "bckd", "crosskd"])
def test_prediction_losses_have_no_gradient_when_the_student_equals_the_teacher(name, monkeypatch):
    # IoU has a kink where two boxes are equal, so the teacher must round as the student does, and not be fused.
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)

    def gradient_norm(student_seed):
        teacher, student = (Teacher(lively(tiny_network(seed=seed)), CPU, (64, 64)) for seed in (1, student_seed))
        network = student.network.requires_grad_()
        total = sum(METHODS[name](student.spec, teacher.spec)(context_of(network, teacher)).values())
        gradients = torch.autograd.grad(total, list(network.head.parameters()), materialize_grads=True)
        return torch.cat([gradient.flatten() for gradient in gradients]).norm().item()

    # Zero but for float32's rounding in crosskd's rescaling.
    assert gradient_norm(student_seed=1) <= (1e-4 if name == "crosskd" else 1e-6) * gradient_norm(student_seed=2)


def test_lad_trains_on_the_teachers_assignment():
    model, teacher = tiny_parts([], teacher=lively(tiny_network(seed=1)), teacher_assigns=True)
    predictions, taught = model.student(IMAGES), teacher(IMAGES)
    by_teacher, by_student = (simota(one, BATCH.targets) for one in (taught.predictions, predictions))
    assert not torch.equal(by_teacher.matched_box, by_student.matched_box)
    assert model(IMAGES, BATCH.targets, taught).terms == {
        "detection": detection_loss(predictions, BATCH.targets, by_teacher)
    }


def test_recipes_take_names_and_weights():
    assert method_weights(["cwd=4, pkd", "lad"]) == {"cwd": 4, "pkd": 6, "lad": 1}
    assert method_weights({"mgd": 1e-5}) == {"mgd": 1e-5}


@pytest.mark.parametrize(
    ("recipe", "message"), [("cdw", "'cwd'"), ("cwd=much", "number"), ("cwd=nan", "number"), ("cwd,cwd", "twice")]
)
def test_a_bad_recipe_is_refused(recipe, message):
    with pytest.raises(UserError, match=message):
        method_weights([recipe])
