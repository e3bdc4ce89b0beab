"""Labelling a folder of images with a teacher's detections."""

import os
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from loguru import logger

from yolox_distill.data.formats.recognition import recognise
from yolox_distill.errors import UserError
from yolox_distill.inference.passes import DetectionPass, Finding, Outcome


def label(files: Sequence[Path], sweep: DetectionPass, output: Path) -> Outcome:
    """A stopped pass is saved beside `output`, under a name that no dataset reader takes."""
    with closing(sweep.over_files(files)) as results:
        absolute = [
            Finding(_absolute(file).as_posix(), pixels.shape[0], pixels.shape[1], found)
            for file, pixels, found in results
        ]
    home = _absolute(output).parent
    findings = absolute
    # A path that climbs out of the file's folder would go astray behind a link.
    if all(Path(finding.file_name).is_relative_to(home) for finding in absolute):
        findings = [replace(one, file_name=Path(one.file_name).relative_to(home).as_posix()) for one in absolute]
    if sweep.signal_number:
        return sweep.save(findings, output.with_name(f"{output.name}.partial"))
    outcome = sweep.save(findings, output)
    if not _reads_back(output, absolute):
        outcome = sweep.save(absolute, output)
    return outcome


def _absolute(path: Path) -> Path:
    """With its links unresolved, as the dataset readers keep them."""
    return Path(os.path.normpath(path.absolute()))


def _reads_back(output: Path, absolute: Sequence[Finding]) -> bool:
    """For a file named after a split, the readers look in that split's folder first, and may find a namesake."""
    try:
        readers = recognise(output, None, {}).readers
        split = "train" if "train" in readers else next(iter(readers))
        paths = readers[split]().paths
    except UserError as error:
        logger.warning(f"{output} does not open as a dataset where it is. {error}")
        return False
    if split != "train":
        logger.warning(f"By its name or folder, {output} is a {split} split. To train on it, name it otherwise.")
    return list(map(Path, paths)) == [Path(finding.file_name) for finding in absolute]
