"""The latency of exported files in their target's runtime, from the decoded image to the final boxes."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from numpy.typing import NDArray

from yolox_distill.data.loading.source import Size, fitted_size
from yolox_distill.errors import UserError
from yolox_distill.exporting import openvino, vela
from yolox_distill.exporting.clock import in_turns
from yolox_distill.exporting.targets import Target
from yolox_distill.inference import CONFIDENCE, NMS_IOU
from yolox_distill.inference.detections import select_detections
from yolox_distill.inference.detector import Detector
from yolox_distill.inference.exported import ExportedModel
from yolox_distill.inference.opening import open_exported
from yolox_distill.inference.tiles import Tiling
from yolox_distill.precision import Precision

BUSY = "The machine is busy, so latencies may be too long, and a size chosen by them too small. Repeat when it is idle."
_CPU = torch.device("cpu")
_UNTIMED = {
    "tensorrt": "its time is that of an engine built for one GPU. Export for it, and run trtexec --onnx=FILE there.",
    "rknn": "Rockchip's simulator gives outputs, and no time. Export for it, and time the .rknn file on the board.",
    "hailo": "only Hailo's own compiler knows its time. Export for it, and run that compiler's profiler.",
}
_CANDIDATES_AN_OBJECT = 8  # that a trained network passes to NMS


@dataclass(frozen=True)
class Latency:
    """The time that a file takes for one image."""

    ms: float
    runtime: str  # with its provider and threads
    busy: bool = False  # Other work disturbed the timing, so `ms` may be too long.
    # Where it is only Vela's estimate of the network: the NPU's cycles, and the operators left out for the CPU
    estimated_cycles: int | None = None
    cpu_operators: int | None = None


def can_be_timed(target: Target) -> bool:
    """Returns whether the target's time can be measured or estimated without its device."""
    return target.name not in _UNTIMED


def check_timing(target: Target, device: torch.device, threads: int) -> None:
    """Stops unless this machine can time the target, or estimate its time, on that device and so many threads."""
    if reason := _UNTIMED.get(target.name):
        raise UserError(
            f"The target {target.name} cannot be timed here: {reason} "
            "To choose a size for it, give --budget as the input's longer side, 320px, or as 0.5gflops."
        )
    if device.type != "cpu" and target.name != "cpu":
        raise UserError(f"--device {device} applies only to onnxruntime. Leave it off for the target {target.name}.")
    if target.name == "ethos-u":
        if threads != 1:
            raise UserError("An Ethos-U has no threads. Leave --threads off.")
        vela.require_vela()
    if target.name == "openvino":
        openvino.require_openvino()


def file_latencies(
    files: Sequence[Path], image: NDArray[Any], target: Target, threads: int = 1, device: torch.device = _CPU
) -> list[Latency]:
    """Returns each trained file's latency on this decoded BGR image. The files are timed in turns."""
    check_timing(target, device, threads)
    return latencies([open_in_runtime(file, target, threads, device) for file in files], image, target, threads)


def open_in_runtime(
    file: Path, target: Target, threads: int, device: torch.device = _CPU, size: Size | None = None
) -> ExportedModel:
    """Opens a file in OpenVINO for that target, and else in the runtime that its ending names."""
    if target.name == "openvino":
        return openvino.OpenVinoModel(file, Precision(device), size, threads=threads)
    return open_exported(file, Precision(device), size, threads=threads)


def latencies(
    models: Sequence[ExportedModel], image: NDArray[Any], target: Target, threads: int, objects: int | None = None
) -> list[Latency]:
    """Returns the latencies of opened files, which are timed in turns.

    With `objects`, NMS runs on the candidates of so many objects in place of each network's own. An untrained network
    has none at all, or thousands.
    """
    if target.name == "ethos-u":
        return [_estimated(model, (image.shape[0], image.shape[1])) for model in models]
    batches = [model.blank_pass()[1] for model in models]
    calls = [_detection(model, [image] * batch, objects) for model, batch in zip(models, batches, strict=True)]
    with _limited_to(threads):
        on_cpu = all(model.precision.device.type == "cpu" for model in models)
        times = in_turns(calls, single_threaded=threads == 1 and on_cpu)
    timed = zip(times.ms, batches, models, strict=True)
    return [Latency(ms / batch, model.runtime, times.busy) for ms, batch, model in timed]


def blank_frame(size: Size) -> NDArray[np.uint8]:
    """Returns a decoded image of this size, for timing with `objects`, where its content is of no matter."""
    return np.random.default_rng(0).integers(96, 160, (*size, 3), dtype=np.uint8)


def _estimated(model: ExportedModel, image: Size) -> Latency:
    one, whole = vela.estimate(model.path), model.info.whole_size
    passes = len(Tiling.covering(fitted_size(image, whole), model.info.size)) if whole else 1
    runtime = f"Vela's estimate for {one.system}"
    return Latency(passes * one.latency_ms, runtime, False, passes * one.cycles, one.cpu_operators)


def _detection(model: ExportedModel, images: list[NDArray[Any]], objects: int | None) -> Callable[[], object]:
    classes = tuple(map(str, range(model.info.class_count)))
    confidence = CONFIDENCE if objects is None else 1.0
    size, tile = model.info.whole_size or model.info.size, model.info.tile
    detector = Detector(model, classes, size, model.precision, confidence, batch_size=len(images), tile_size=tile)
    if not objects:
        return lambda: detector(images)
    crowd = _candidates(objects, len(classes)).expand(len(images), -1, -1)
    return lambda: (detector(images), select_detections(crowd, CONFIDENCE, NMS_IOU, False))


def _candidates(objects: int, classes: int) -> torch.Tensor:
    """Returns a cluster of like boxes for each object, as rows of corners, score and class."""
    random = np.random.default_rng(0)
    places = random.uniform(0, 50 * objects**0.5, (objects, 2)).repeat(_CANDIDATES_AN_OBJECT, axis=0)
    corners = np.hstack([places, places + 20]) + random.uniform(-1, 1, (len(places), 4))
    labels = random.integers(classes, size=objects).repeat(_CANDIDATES_AN_OBJECT)
    return torch.from_numpy(np.column_stack([corners, random.uniform(CONFIDENCE, 1, len(places)), labels])).float()


@contextmanager
def _limited_to(threads: int) -> Iterator[None]:
    """Gives resizing and NMS no more threads than the runtime has."""
    in_torch, in_opencv = torch.get_num_threads(), cv2.getNumThreads()
    torch.set_num_threads(min(threads, in_torch))
    cv2.setNumThreads(min(threads, in_opencv))
    try:
        yield
    finally:
        torch.set_num_threads(in_torch)
        cv2.setNumThreads(in_opencv)
