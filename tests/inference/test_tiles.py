"""Tiles, against a finder of rectangles that is exact on whatever part of one it sees."""

import json

import cv2
import numpy as np
import pytest
import torch

import yolox_distill as yd
from tests.inference import toy
from tests.support.commands import CPU, command, scored
from yolox_distill.errors import UserError
from yolox_distill.inference.detector import Detector

CLASSES = ("blue", "green")
SIZE, TILE = (256, 448), (96, 160)


def rectangle_finder(images):
    assert images.shape[2:] == TILE
    rows = torch.zeros(len(images), 64, 6)
    for found, image in zip(rows, images.numpy(), strict=True):
        boxes = [
            (x, y, x + width, y + height, 0.9, label)
            for label in range(len(CLASSES))
            for x, y, width, height, _ in cv2.connectedComponentsWithStats((image[label] > 200).view(np.uint8))[2][1:]
        ]
        found[: len(boxes)] = torch.tensor(boxes).reshape(-1, 6)
    return rows


def found_in(rectangles, shape=SIZE, zoom=1):
    image = np.zeros((zoom * shape[0], zoom * shape[1], 3), np.uint8)
    for x1, y1, x2, y2, label in rectangles:
        image[zoom * y1 : zoom * y2, zoom * x1 : zoom * x2, label] = 255
    found = Detector(rectangle_finder, CLASSES, SIZE, CPU, tile_size=TILE)(image)
    return sorted([*(side / zoom for side in one.box), one.label] for one in found)


@pytest.mark.parametrize(("shape", "zoom"), [(SIZE, 1), (SIZE, 2), ((256, 170), 1), ((70, 448), 1)])
def test_an_object_of_any_size_is_found_once_and_whole_wherever_it_lies(shape, zoom):
    rng = np.random.default_rng(0)
    for _ in range(25):
        rectangles = []
        for label in range(len(CLASSES)):
            height, width = (int(4 * (side / 4) ** rng.random()) for side in shape)
            y, x = rng.integers([shape[0] - height + 1, shape[1] - width + 1]).tolist()
            rectangles.append([x, y, x + width, y + height, label])
        assert found_in(rectangles, shape, zoom) == sorted(rectangles)


def test_neighbours_in_a_crowd_stay_apart():
    crowd = [[x, y, x + 41, y + 35, 0] for x in range(0, 400, 43) for y in range(0, 220, 37)]
    assert found_in(crowd) == crowd


def test_a_checkpoint_and_its_files_of_a_fixed_size_find_the_same_in_tiles(tiny_data, tmp_path):
    pytest.importorskip("onnxscript")
    checkpoint, file = toy.toy_checkpoint(tmp_path / "toy.pth", toy.toy_network(10.0)), tmp_path / "tiled.onnx"
    assert yd.export(checkpoint, file, exp=toy.Exp, test_size=128, tile_size=(64, 96), batch_size=2).size == (64, 96)
    image = np.random.default_rng(0).integers(256, size=(150, 200, 3), dtype=np.uint8)
    expected = Detector.load(checkpoint, network=toy.Toy(), size=128, tile_size=(64, 96), device="cpu")(image)
    assert expected.boxes[:, 0].max() > 160 and expected.boxes[:, 1].max() > 110

    cv2.imwrite(str(tmp_path / "image.png"), image)
    assert command("predict", tmp_path / "image.png", "-c", file, "--no-pictures", "--output", tmp_path / "out") == 0
    written = json.loads((tmp_path / "out/detections.json").read_text())["annotations"]
    assert np.array([one["bbox"][:2] for one in written]) == pytest.approx(expected.boxes[:, :2], abs=0.02)
    renamed = ("--data", tiny_data, "class_map", str({"circle": toy.CLASSES[0]}))
    figures = scored(tmp_path, "-c", file, "--tsize", 160, *renamed)
    assert (figures["size"], figures["tile_size"]) == ([160, 160], [64, 96])

    onnx = pytest.importorskip("onnx")
    plain = onnx.load(file)
    plain.metadata_props.remove(next(entry for entry in plain.metadata_props if entry.key == "whole_size"))
    onnx.save(plain, file)
    assert Detector.load(file, size=128, tile_size=(64, 96))(image).boxes == pytest.approx(expected.boxes, abs=0.01)
    for keywords, remedy in (
        ({"size": 128}, "add --tile 64,96"),
        ({"size": 128, "tile_size": 64}, "Give --tile 64,96"),
        ({"tile_size": (64, 96)}, "holds the whole image"),
    ):
        with pytest.raises(UserError, match=remedy):
            Detector.load(file, **keywords)
    for output, tile, remedy in (("slim.pth", 64, "Leave --tile off"), ("small.onnx", 32, "Raise --tile")):
        with pytest.raises(UserError, match=remedy):
            yd.export(checkpoint, tmp_path / output, exp=toy.Exp, tile_size=tile)
