"""Detecting in an image, a folder or a video, into a folder of annotated copies and one COCO file."""

from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

from loguru import logger
from PIL import Image

from yolox_distill.atomic import check_output, check_writable, output_folder
from yolox_distill.config.options import PredictOptions
from yolox_distill.data.images import DECODED_SUFFIXES, IMAGE_SUFFIXES
from yolox_distill.data.unlabeled import PREDICTIONS_MARK, image_files
from yolox_distill.errors import UserError
from yolox_distill.exp.run_config import RunConfig
from yolox_distill.inference.detector import Detections, Detector
from yolox_distill.inference.drawing import Fonts, draw_detections, has_picture_mark, picture_mark, save_picture
from yolox_distill.inference.passes import DetectionPass, Finding, Pixels, has_coco_mark, result_file
from yolox_distill.inference.video import VIDEO_SUFFIXES, VideoReader, VideoWriter
from yolox_distill.inputs.networks import open_detector

DETECTIONS_FILE = "detections.json"
Paint = Callable[[Pixels, Detections], Image.Image]


def predict(source: Path, model: Path, config: RunConfig, options: PredictOptions) -> tuple[str, int]:
    """Returns a summary for the user, and the number of the signal that stopped it early, or 0."""
    default = Path(config.output_dir, "predict", source.resolve().name).expanduser()
    with output_folder(options.output, default, options.overwrite) as folder:
        return _predict_into(folder, source, model, config, options)


def _predict_into(
    folder: Path, source: Path, model: Path, config: RunConfig, options: PredictOptions
) -> tuple[str, int]:
    names, fonts, draws = _picture_names(source), Fonts(options.font), not options.no_pictures
    targets = [folder / name for name in (*(names.values() if draws else ()), DETECTIONS_FILE)]
    _check_folder(folder, source, list(names), targets, options.overwrite)
    detector = open_detector(model, config, options)
    if isinstance(detector, Detector):
        detector.class_agnostic = options.class_agnostic
    logger.info(f"Detecting in {source} with {detector}")
    run = DetectionPass(detector, str(model), "frame" if _is_video(source) else "image")
    paint = partial(draw_detections, classes=detector.classes, fonts=fonts) if draws else None
    findings = (_in_video if _is_video(source) else _in_images)(names, folder, run, paint)
    _claim(folder)
    run.save(findings, folder / DETECTIONS_FILE, "predict")
    drawn = f" and {targets[0] if len(names) == 1 else 'the pictures beside it'}" if draws else ""
    return f"{run.summary(findings)}\nWrote {folder / DETECTIONS_FILE}{drawn}", run.signal_number


def _is_video(source: Path) -> bool:
    return not source.is_dir() and source.suffix.lower() in VIDEO_SUFFIXES


def _picture_names(source: Path) -> dict[Path, str]:
    """Each input file, and the name of its annotated copy."""
    if source.is_dir():
        return {file: _writable(file.relative_to(source)) for file in image_files(source)}
    if _is_video(source):
        return {source: source.with_suffix(".mp4").name}
    if source.suffix.lower() in IMAGE_SUFFIXES:
        return {source: _writable(Path(source.name))}
    suffixes = " ".join([*sorted(DECODED_SUFFIXES), *VIDEO_SUFFIXES])
    raise UserError(f"{source} is not named as an image or a video. Give a folder, or a file ending in: {suffixes}")


def _writable(name: Path) -> str:
    """The name with an ending that can be written. A converted photograph often keeps one such as .heic."""
    return name.as_posix() + ("" if name.suffix.lower() in DECODED_SUFFIXES else ".jpg")


def _in_images(names: dict[Path, str], folder: Path, run: DetectionPass, paint: Paint | None) -> list[Finding]:
    findings: list[Finding] = []
    with closing(run.over_files(list(names))) as results:
        for file, pixels, found in results:
            if not findings:
                _claim(folder)
            findings.append(Finding(names[file], pixels.shape[0], pixels.shape[1], found))
            if paint:
                (folder / names[file]).parent.mkdir(parents=True, exist_ok=True)
                save_picture(paint(pixels, found), folder / names[file], **_encoding(file))
    return findings


def _in_video(names: dict[Path, str], folder: Path, run: DetectionPass, paint: Paint | None) -> list[Finding]:
    ((file, name),) = names.items()
    with closing(VideoReader(file)) as reader, closing(run.over(enumerate(reader), reader.announced)) as results:

        def finding(index: int, pixels: Pixels, found: Detections) -> Finding:
            timing = {"frame": index, "seconds": round(index / reader.rate, 3)}
            return Finding(f"frame_{index:06d}.jpg", pixels.shape[0], pixels.shape[1], found, timing)

        if not paint:
            return [finding(*result) for result in results]
        findings = []
        _claim(folder)
        with result_file(folder / name) as temporary:
            with closing(VideoWriter(temporary, reader.rate)) as writer:
                for index, pixels, found in results:
                    findings.append(finding(index, pixels, found))
                    writer.write(paint(pixels, found))
            writer.check()
    return findings


def _encoding(file: Path) -> dict[str, Any]:
    """The options for saving a picture. Pillow's TIFF writer refuses a quality; other formats ignore it."""
    size = {"compression": "tiff_lzw"} if file.suffix.lower() in (".tif", ".tiff") else {"quality": 92}
    return {"exif": picture_mark("predict"), **size}


def _check_folder(folder: Path, source: Path, inputs: Sequence[Path], targets: Sequence[Path], overwrite: bool) -> None:
    remedy = "Give --output a new folder."
    existing = [target for target in targets if target.exists()]
    real_inputs = {file.resolve() for file in inputs} if existing else set()
    if folder.resolve() == source.resolve() or any(target.resolve() in real_inputs for target in existing):
        raise UserError(f"The results in {folder} would replace the input. {remedy}")
    for inner in {target.parent for target in targets}:
        check_writable(inner)
    # The folder's mark stands for the formats that can carry none, such as BMP and video.
    is_ours = (folder / PREDICTIONS_MARK).exists()
    for target in existing:
        check_output(target, "marked as a result of predict", _is_result, overwrite or is_ours)
    if not is_ours and folder.resolve().is_relative_to(source.resolve()) and any(folder.glob("*")):
        raise UserError(f"{folder} is a part of {source}, and the results would mix with its files. {remedy}")


def _is_result(file: Path) -> bool:
    return (has_coco_mark if file.name == DETECTIONS_FILE else has_picture_mark)(file, "predict")


def _claim(folder: Path) -> None:
    """Marks a new or empty folder as ours, to be written over when it is named again, and left out of any source."""
    folder.mkdir(parents=True, exist_ok=True)
    if not any(folder.iterdir()):
        (folder / PREDICTIONS_MARK).touch()
