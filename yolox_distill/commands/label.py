"""Labelling a folder of images with a teacher's detections."""

import os
import shlex
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from loguru import logger

from yolox_distill.atomic import check_output, unused_file
from yolox_distill.config.options import LABELS_FILE, LabelOptions
from yolox_distill.config.settings import LABEL_CONFIDENCE
from yolox_distill.data.formats.recognition import recognise
from yolox_distill.data.unlabeled import image_files
from yolox_distill.errors import UserError
from yolox_distill.exp.run_config import RunConfig
from yolox_distill.inference.coco_file import CocoFile
from yolox_distill.inference.exported import runs_in
from yolox_distill.inference.frames import ImageFiles
from yolox_distill.inference.passes import DetectionPass
from yolox_distill.inputs.networks import open_detector


def label(folder: Path, model: str | Path, config: RunConfig, options: LabelOptions) -> tuple[str, int]:
    """Returns a summary for the user, and the number of the signal that stopped it early, or 0."""
    output = options.output or (LABELS_FILE if options.overwrite else unused_file(LABELS_FILE))
    _check_output(output, options.overwrite)
    files, detector = image_files(folder), open_detector(model, config, options, LABEL_CONFIDENCE)
    where = runs_in(detector.network, detector.precision)
    logger.info(f"Labelling {folder} with {model}, {len(detector.classes)} classes, in {where}")
    run = DetectionPass(detector, str(model))
    with closing(run.over(ImageFiles(files))) as results:
        labelled = [(frame.path, frame.image.shape, found) for frame, found in results if frame.path]

    def save(paths: Sequence[Path]) -> None:
        with closing(CocoFile(output)) as coco:
            for path, (_, size, found) in zip(paths, labelled, strict=True):
                coco.add(path.as_posix(), size, found)
            coco.save(detector.classes, run.info("label"))

    home = _images_home(_absolute(output))
    paths = absolute = [_absolute(file) for file, *_ in labelled]
    # A path that climbs out of the file's folder would go astray behind a link.
    if all(path.is_relative_to(home) for path in absolute):
        paths = [path.relative_to(home) for path in absolute]
    elif output.absolute().parent.name == "annotations":
        logger.warning(f"Datumaro and CVAT look for this file's images in {home}. Move them there, and label again.")
    advice = f"Look at the labels with: yolox-distill check-data {shlex.quote(str(output))}"
    if run.signal_number:
        # Under a name that no dataset reader takes.
        output = unused_file(output.with_name(f"{output.name}.partial"))
        advice = "To use it as it is, rename it to end in .json."
    save(paths)
    if not (run.signal_number or _reads_back(output, absolute)):
        save(absolute)
    return f"{run.summary()}\nWrote {output}. {advice}", run.signal_number


def _check_output(output: Path, overwrite: bool) -> None:
    if output.suffix.lower() != ".json":
        raise UserError(f"--output {output} must end in .json.")
    # Not even earlier labels are replaced, since nothing shows whether someone has corrected them.
    check_output(output, "safe to replace (it may hold corrected labels)", lambda _: False, overwrite)


def _images_home(output: Path) -> Path:
    """The folder that file names start from: in COCO's layout, where Datumaro looks, and else the file's own."""
    if output.parent.name != "annotations":
        return output.parent
    images = output.parent.parent / "images"
    subset = images / output.stem.removeprefix("instances_")
    return subset if subset.is_dir() else images


def _absolute(path: Path) -> Path:
    """The absolute path with its links unresolved, as the dataset readers keep them."""
    return Path(os.path.normpath(path.absolute()))


def _reads_back(output: Path, absolute: Sequence[Path]) -> bool:
    """Whether the readers find the right images. They look in the split's folder first, and may find a namesake."""
    try:
        readers = recognise(output, None, {}).readers
        split = "train" if "train" in readers else next(iter(readers))
        paths = readers[split]().paths
    except UserError as error:
        logger.warning(f"{output} does not open as a dataset where it is. {error}")
        return False
    if split != "train":
        logger.warning(f"By its name or folder, {output} is a {split} split. To train on it, name it otherwise.")
    return list(map(Path, paths)) == list(absolute)
