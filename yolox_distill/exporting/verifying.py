"""Comparing an exported file with the network that it came from."""

import math

import cv2
import numpy as np
import torch
from torch import Tensor

from yolox_distill.data.loading.source import Size, letterbox
from yolox_distill.errors import UserError
from yolox_distill.exporting.graph import Run
from yolox_distill.inference.detections import select_detections
from yolox_distill.inference.layouts import ExportInfo, Suppression
from yolox_distill.structures import network_input

BATCH_SIZES = (1, 3)  # neither is the traced one
# The share of anchors that must agree, and how closely. float16 moves a few boxes far even where AP does not suffer.
TOLERANCES = {"float32": (1.0, 5e-3), "float16": (0.9, 0.15), "int8": (0.9, 5e-3)}
# One value that rounds the other way moves many later ones, until two int8 runs differ as each does from float.
_INT8_NOISE = 3
_SHAPES = 12
_SAME_ROW = 1e-3
_UNMATCHED_SHARE = 0.02  # an overlap or a score on the very threshold may fall either way


def drawn_images(size: Size) -> Tensor:
    """Returns a batch of shapes on soft colours. Noise would drive a trained network far off its range."""
    random, images = np.random.default_rng(0), []
    for _ in range(max(BATCH_SIZES)):
        height, width = (int(side * random.uniform(0.7, 1)) for side in size)
        image = cv2.resize(random.integers(0, 256, (6, 6, 3), dtype=np.uint8), (width, height))
        for _ in range(_SHAPES):
            corners = random.uniform(0, 1, 2) + random.uniform(-0.2, 0.2, (5, 2))
            outline = cv2.convexHull((corners * [width, height]).astype(np.int32))
            cv2.fillConvexPoly(image, outline, random.integers(0, 256, 3).tolist())
        images.append(letterbox(image, size))
    return network_input(torch.from_numpy(np.stack(images))).contiguous()


@torch.no_grad()
def check_outputs(
    run: Run, expected: Tensor, images: Tensor, info: ExportInfo, unrounded: Tensor | None = None
) -> float:
    """Returns how far the file's raw or decoded output is from `expected`, and stops if that is too far.

    The difference is in probability, or a share of a box or its stride. For int8, `expected` comes from the
    simulation, and `unrounded` from the float network.
    """
    if not expected.isfinite().all():
        raise UserError("The network's own output is not finite: it has diverged. Export an earlier checkpoint.")
    share, limit = TOLERANCES[info.precision]
    scale = torch.ones_like(expected)
    if info.layout == "decoded":
        scale[..., :4] = info.grid()[1]
        scale[..., 2:4] += expected[..., 2:4]

    def difference(output: Tensor) -> float:
        by_anchor = ((output - expected[: len(output)]).abs() / scale[: len(output)]).amax(dim=2)
        return float(by_anchor.quantile(share, dim=1).max()) if output.isfinite().all() else math.inf

    worst = max(difference(_run(run, images[:count], expected[:count].shape)) for count in BATCH_SIZES)
    if unrounded is not None:
        limit += _INT8_NOISE * difference(unrounded)
    if worst > limit:
        remedy = "Look for a custom layer that is random, or that depends on the batch size."
        if info.precision == "float16":
            remedy = "Leave --fp16 off, or keep the delicate layers in float32 with the setting fp32_modules."
        raise UserError(f"The export differs from PyTorch by {worst:.2g}, and {limit:.2g} is allowed. {remedy}")
    return worst


def check_nms(run: Run, candidates: Tensor, images: Tensor, nms: Suppression) -> None:
    """Compares the file's NMS with ours. `candidates` are the file's own, since NMS magnifies small differences."""
    selected = select_detections(candidates, nms.confidence, nms.iou, nms.class_agnostic)
    expected = [rows[: nms.max_detections] for rows in selected]
    for count in BATCH_SIZES:
        output = _run(run, images[:count], (count, nms.max_detections, 6))
        for rows, wanted in zip(output, expected, strict=False):
            found = rows[rows[:, 5] >= 0]
            if len(wanted) == nms.max_detections:
                # Which of several equal scores makes the last place is open.
                found, wanted = (some[some[:, 4] > wanted[-1, 4]] for some in (found, wanted))
            same = torch.isclose(found[:, None], wanted, rtol=_SAME_ROW, atol=_SAME_ROW).all(dim=2)
            unmatched = int((~same.any(dim=0)).sum() + (~same.any(dim=1)).sum())
            if unmatched > _UNMATCHED_SHARE * (len(found) + len(wanted)):
                raise UserError(
                    f"The export's NMS and PyTorch's disagree on {unmatched} boxes. Upgrade onnxruntime, "
                    "or export without it."
                )


def _run(run: Run, images: Tensor, shape: tuple[int, ...]) -> Tensor:
    output = run(images)
    if output.shape != shape:
        raise UserError(
            f"The export's output is {list(output.shape)} for {len(images)} images, not {list(shape)}. "
            "Look for a custom layer that fixes the batch size."
        )
    return output
