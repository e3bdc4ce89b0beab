"""Detecting in an image, a folder or a video, into a folder of annotated copies and one COCO file."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image

from yolox_distill.data.formats.finder import IMAGE_SUFFIXES
from yolox_distill.data.unlabeled import PREDICTIONS_MARK, image_files
from yolox_distill.errors import UserError
from yolox_distill.inference.detector import Detections
from yolox_distill.inference.drawing import Fonts, draw_detections
from yolox_distill.inference.passes import DetectionPass, Finding, Outcome, Pixels, result_file
from yolox_distill.inference.video import VIDEO_SUFFIXES, VideoReader, VideoWriter

DETECTIONS_FILE = "detections.json"


@dataclass(frozen=True)
class Plan:
    folder: Path
    names: dict[Path, str]  # of each input's annotated copy in the folder
    is_video: bool
    draws: bool


def plan_prediction(source: Path, folder: Path, *, draws: bool = True) -> Plan:
    """Refuses what would replace a file that `predict` did not write. It needs no network, so it can come first."""
    is_video = not source.is_dir() and source.suffix.lower() in VIDEO_SUFFIXES
    if source.is_dir():
        names = {file: file.relative_to(source).as_posix() for file in image_files(source)}
    elif is_video or source.suffix.lower() in IMAGE_SUFFIXES:
        names = {source: source.with_suffix(".mp4").name if is_video else source.name}
    else:
        suffixes = " ".join([*sorted(IMAGE_SUFFIXES), *VIDEO_SUFFIXES])
        raise UserError(f"{source} is not named as an image or a video. Give a folder, or a file ending in: {suffixes}")
    targets = [folder / name for name in (*(names.values() if draws else ()), DETECTIONS_FILE)]
    _check_folder(folder, source, list(names), targets)
    return Plan(folder, names, is_video, draws)


def predict(plan: Plan, sweep: DetectionPass, fonts: Fonts) -> Outcome:
    painter = _Painter(sweep.detector.classes, fonts)
    findings = _in_video(plan, sweep, painter) if plan.is_video else _in_images(plan, sweep, painter)
    _claim(plan.folder)
    return sweep.save(findings, plan.folder / DETECTIONS_FILE)


@dataclass(frozen=True)
class _Painter:
    classes: Sequence[str]
    fonts: Fonts

    def __call__(self, pixels: Pixels, found: Detections) -> Image.Image:
        return draw_detections(pixels, found.boxes, found.scores, found.labels, self.classes, fonts=self.fonts)


def _in_images(plan: Plan, sweep: DetectionPass, paint: _Painter) -> list[Finding]:
    findings: list[Finding] = []
    with closing(sweep.over_files(list(plan.names))) as results:
        for file, pixels, found in results:
            if not findings:
                _claim(plan.folder)
            findings.append(Finding(plan.names[file], pixels.shape[0], pixels.shape[1], found))
            if plan.draws:
                with result_file(plan.folder / plan.names[file]) as temporary:
                    paint(pixels, found).save(temporary, **_encoding(file))
    return findings


def _in_video(plan: Plan, sweep: DetectionPass, paint: _Painter) -> list[Finding]:
    ((file, name),) = plan.names.items()
    with closing(VideoReader(file)) as reader, closing(sweep.over(enumerate(reader), reader.announced)) as results:

        def finding(index: int, pixels: Pixels, found: Detections) -> Finding:
            place = {"frame": index, "seconds": round(index / reader.rate, 3)}
            return Finding(f"frame_{index:06d}.jpg", pixels.shape[0], pixels.shape[1], found, place)

        if not plan.draws:
            return [finding(*result) for result in results]
        findings = []
        _claim(plan.folder)
        with result_file(plan.folder / name) as temporary:
            with closing(VideoWriter(temporary, reader.rate)) as writer:
                for index, pixels, found in results:
                    findings.append(finding(index, pixels, found))
                    writer.write(paint(pixels, found))
            writer.check()
    return findings


def _encoding(file: Path) -> dict[str, Any]:
    """Pillow's TIFF writer refuses a quality. Formats that have none ignore it."""
    return {"compression": "tiff_lzw"} if file.suffix.lower() in (".tif", ".tiff") else {"quality": 92}


def _check_folder(folder: Path, source: Path, inputs: Sequence[Path], targets: Sequence[Path]) -> None:
    remedy = "Give --output a new folder."
    if folder.exists() and not folder.is_dir():
        raise UserError(f"--output {folder} is a file. {remedy}")
    existing = [target for target in targets if target.exists()]
    real_inputs = {file.resolve() for file in inputs} if existing else set()
    if folder.resolve() == source.resolve() or any(target.resolve() in real_inputs for target in existing):
        raise UserError(f"The results in {folder} would replace the input. {remedy}")
    if (folder / PREDICTIONS_MARK).exists():
        return
    if existing:
        raise UserError(f"{existing[0]} exists, and would be replaced. {remedy}")
    if folder.resolve().is_relative_to(source.resolve()) and any(folder.glob("*")):
        raise UserError(f"{folder} is a part of {source}, and the results would mix with its files. {remedy}")


def _claim(folder: Path) -> None:
    """Only a new or empty folder becomes ours, to be written over next time and left out of any source."""
    folder.mkdir(parents=True, exist_ok=True)
    if not any(folder.iterdir()):
        (folder / PREDICTIONS_MARK).touch()
