"""Detecting in images, a video, a stream or a camera, into a folder of annotated copies and one COCO file."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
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
from yolox_distill.inference.coco_file import CocoFile, has_coco_mark, result_file
from yolox_distill.inference.detector import Detector
from yolox_distill.inference.drawing import Fonts, draw_detections, has_picture_mark, picture_mark, save_picture
from yolox_distill.inference.frames import Frame, Frames, ImageFiles
from yolox_distill.inference.passes import DetectionPass
from yolox_distill.inference.sources import VIDEO_SUFFIXES, Source
from yolox_distill.inputs.networks import open_detector

DETECTIONS_FILE = "detections.json"
# By each input file, or by None for a stream or a camera: the name of its annotated copy.
Names = dict[Path | None, str]


def predict(source: Source, model: Path, config: RunConfig, options: PredictOptions) -> tuple[str, int]:
    """Returns a summary for the user, and the number of the signal that stopped it early, or 0."""
    default = Path(config.output_dir, "predict", source.file_name).expanduser()
    with output_folder(options.output, default, options.overwrite) as folder:
        names, fonts, draws = _picture_names(source), Fonts(options.font), not options.no_pictures
        files = [file for file in names if file]
        targets = [folder / name for name in (*(names.values() if draws else ()), DETECTIONS_FILE)]
        _check_folder(folder, source.path, files, targets, options.overwrite)
        detector = open_detector(model, config, options)
        if isinstance(detector, Detector):
            detector.class_agnostic = options.class_agnostic
        run = DetectionPass(detector, str(model))
        paint = partial(draw_detections, classes=detector.classes, fonts=fonts, tags=not options.no_tags)
        if source.kind in ("folder", "image"):
            frames: Frames = ImageFiles(files)
        else:
            from yolox_distill.inference.streams import open_video

            frames = open_video(source, options.reconnect, options.insecure, lambda: run.stop.signal_number)
        with closing(frames):
            logger.info(f"Detecting in {source} with {detector}")
            _write_results(run, frames, folder, names, paint if draws else None)
    if not run.done:
        return f"No frame came from {source}, so nothing was written.", run.signal_number
    drawn = f" and {targets[0] if len(names) == 1 else 'the pictures beside it'}" if draws else ""
    summary = f"{run.summary()}\nWrote {folder / DETECTIONS_FILE}{drawn}"
    if run.lost:
        logger.info(summary)
        raise run.lost
    return summary, run.signal_number


def _write_results(
    run: DetectionPass, frames: Frames, folder: Path, names: Names, paint: Callable[..., Image.Image] | None
) -> None:
    """Writes each frame's results as it comes, and keeps none in memory."""
    with ExitStack() as until_saved:
        with _deferring_failure(run, frames), ExitStack() as stack:
            for frame, found in stack.enter_context(closing(run.over(frames))):
                if frame.index == 0:  # Only now, so that a source which cannot be read leaves no file.
                    _claim(folder)
                    if frames.is_live and paint:  # Earlier detections would not fit the video, which is replaced now.
                        (folder / DETECTIONS_FILE).unlink(missing_ok=True)
                    coco = until_saved.enter_context(closing(CocoFile(folder / DETECTIONS_FILE)))
                    save = stack.enter_context(_saving(frames, folder, names)) if paint else None
                if paint and save:
                    with run.timing("drawing"):
                        picture = paint(frame.image, found)
                with run.timing("writing"):
                    if save:
                        save(frame, picture)
                    name = names[frame.path] if frame.path else f"frame_{frame.index:06d}.jpg"
                    when = {} if frame.seconds is None else {"frame": frame.index, "seconds": round(frame.seconds, 3)}
                    coco.add(name, frame.image.shape, found, **when)
        if run.done:
            coco.save(run.detector.classes, run.info("predict") | ({"complete": False} if frames.is_cut_short else {}))


@contextmanager
def _deferring_failure(run: DetectionPass, frames: Frames) -> Iterator[None]:
    """Holds back any error until a live source's results are saved, since its frames cannot be read again."""
    try:
        yield
    except Exception as error:
        if not (frames.is_live and run.done):
            raise
        run.lost = error


@contextmanager
def _saving(frames: Frames, folder: Path, names: Names) -> Iterator[Callable[[Frame, Image.Image], None]]:
    """Gives the function that saves a frame's picture: as a file of its own, or into the video."""

    def save_image(frame: Frame, picture: Image.Image) -> None:
        target = folder / names[frame.path]
        target.parent.mkdir(parents=True, exist_ok=True)
        save_picture(picture, target, **_encoding(target))

    if isinstance(frames, ImageFiles):
        yield save_image
        return
    from yolox_distill.inference.video import VideoWriter

    (name,) = names.values()
    # A live video plays at any length, so it needs no draft, which a full disk or a killed process would take along.
    with (
        result_file(folder / name, in_place=frames.is_live) as file,
        closing(VideoWriter(file, frames.rate, live=frames.is_live)) as video,
    ):
        yield lambda frame, picture: video.write(picture, frame.seconds or 0)


def _picture_names(source: Source) -> Names:
    path = source.path
    if path is None:
        return {None: f"{source.kind}.mp4"}
    if source.kind == "folder":
        return {file: _writable(file.relative_to(path)) for file in image_files(path)}
    if source.kind == "video":
        return {path: path.with_suffix(".mp4").name}
    if path.suffix.lower() in IMAGE_SUFFIXES:
        return {path: _writable(Path(path.name))}
    suffixes = " ".join([*sorted(DECODED_SUFFIXES), *VIDEO_SUFFIXES])
    raise UserError(f"{source} is not named as an image or a video. Give a folder, or a file ending in: {suffixes}")


def _writable(name: Path) -> str:
    """The name with an ending that can be written. A converted photograph often keeps one such as .heic."""
    return name.as_posix() + ("" if name.suffix.lower() in DECODED_SUFFIXES else ".jpg")


def _encoding(file: Path) -> dict[str, Any]:
    """The options for saving a picture. Pillow's TIFF writer refuses a quality; other formats ignore it."""
    size = {"compression": "tiff_lzw"} if file.suffix.lower() in (".tif", ".tiff") else {"quality": 92}
    return {"exif": picture_mark("predict"), **size}


def _check_folder(
    folder: Path, source: Path | None, inputs: Sequence[Path], targets: Sequence[Path], overwrite: bool
) -> None:
    remedy = "Give --output a new folder."
    existing = [target for target in targets if target.exists()]
    real_inputs = {file.resolve() for file in inputs} if existing else set()
    if (source and folder.resolve() == source.resolve()) or any(target.resolve() in real_inputs for target in existing):
        raise UserError(f"The results in {folder} would replace the input. {remedy}")
    for inner in {target.parent for target in targets}:
        check_writable(inner)
    # The folder's mark stands for the formats that can carry none, such as BMP and video.
    is_ours = (folder / PREDICTIONS_MARK).exists()
    for target in existing:
        check_output(target, "marked as a result of predict", _is_result, overwrite or is_ours)
    if source and not is_ours and folder.resolve().is_relative_to(source.resolve()) and any(folder.glob("*")):
        raise UserError(f"{folder} is a part of {source}, and the results would mix with its files. {remedy}")


def _is_result(file: Path) -> bool:
    return (has_coco_mark if file.name == DETECTIONS_FILE else has_picture_mark)(file, "predict")


def _claim(folder: Path) -> None:
    """Marks a new or empty folder as ours, to be written over when it is named again, and left out of any source."""
    folder.mkdir(parents=True, exist_ok=True)
    if not any(folder.iterdir()):
        (folder / PREDICTIONS_MARK).touch()
