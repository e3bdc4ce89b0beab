"""Checks YOLOX's stock blocks, YOLOX-Darknet53 and the box helpers against pixeltable-yolox, output by output.

It then records a summary of the peer's side, which tests/models/test_stock.py holds ours to.
"""

import json
import sys
from types import SimpleNamespace

import peer
import torch
from measuring import REPOSITORY

from yolox_distill import models
from yolox_distill.compat import utils as boxes
from yolox_distill.models.network import Architecture

sys.path.append(str(REPOSITORY))
from tests.models.stock import CASES, PEER_SUMMARIES, attributes, filled, flat, image, summary


def check_close(name: str, ours: torch.Tensor, theirs: torch.Tensor) -> None:
    difference = float((ours - theirs).abs().max() / theirs.abs().max())
    print(f"{name}: differs by {difference:.1e} of the largest output")
    if not difference < 1e-4:
        raise SystemExit(f"{name} does not agree with the peer.")


def networks() -> dict[str, dict[str, object]]:
    from yolox import models as peers
    from yolox.models import network_blocks

    renamed = {"CSPLayer": network_blocks.CspLayer, "CSPDarknet": peers.CspDarknet, "YOLOPAFPN": peers.YoloPafpn}
    peer_classes = SimpleNamespace(**vars(network_blocks), **renamed, Darknet=peers.Darknet)
    summaries = {}
    for name, (channels, build) in CASES.items():
        theirs = filled(build(peer_classes))
        output = theirs(image(channels))
        check_close(name, flat(filled(build(models))(image(channels))), flat(output))
        summaries[name] = summary(theirs, output) | {"attributes": attributes(theirs)}

    theirs = filled(peers.YoloxModule(peers.YoloFpn(), peers.YoloxHead(4, in_channels=[128, 256, 512], act="lrelu")))
    theirs.head.decode_in_inference = False
    ours, output = filled(Architecture.darknet53(4).build())(image()), theirs(image())
    check_close("Darknet53's boxes", ours.raw_boxes, output[..., :4])
    check_close("Darknet53's scores", ours.scores(), output[..., 4:5] * output[..., 5:])
    summaries["Darknet53"] = summary(theirs, output[..., :4]) | {"attributes": attributes(theirs.backbone)}
    return summaries


def box_helpers() -> None:
    from yolox import utils

    torch.manual_seed(0)
    rows = torch.rand(50, 2).repeat(1, 2) * 50 + torch.rand(50, 4) * torch.tensor([0, 0, 40, 40])
    anchors = torch.cat([rows, torch.rand(50, 4)], dim=1)[None]
    calls = {
        "xyxy2xywh": lambda f: f(rows.clone()),
        "xyxy2cxcywh": lambda f: f(rows.clone()),
        "cxcywh2xyxy": lambda f: f(rows.clone()),
        "adjust_box_anns": lambda f: f(rows.clone().numpy(), 1.5, -4, 9, 80, 60),
        "filter_box": lambda f: f(rows, (10, 25)),
        "bboxes_iou": lambda f: torch.cat([f(rows[:9], rows), f(rows[:9], rows, xyxy=False)]),
        "matrix_iou": lambda f: f(rows[:9].numpy(), rows.numpy()),
        "postprocess": lambda f: torch.cat([f(anchors.clone(), 3, 0.2, 0.4, across)[0] for across in (False, True)]),
    }
    for name, call in calls.items():
        check_close(name, *(torch.as_tensor(call(getattr(side, name))) for side in (boxes, utils)))


if __name__ == "__main__":
    peer.install()
    box_helpers()
    lines = (f"  {json.dumps(name)}: {json.dumps(entry)}" for name, entry in networks().items())
    PEER_SUMMARIES.write_text("{\n" + ",\n".join(lines) + "\n}\n")
