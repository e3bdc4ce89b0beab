"""Time to read generated VOC datasets whose frame names repeat across folders, each ten times the one before.

    python benchmarks/large_voc.py [--files 50000] [--repeats 3]

The files are Annotations/clipN/000001.xml with Data/clipN/000001.jpg, so each image has a namesake in every clip.
"""

import argparse
import io
import statistics
import tempfile
import time
from pathlib import Path

from PIL import Image

from yolox_distill.data.dataset import open_dataset

FRAMES_PER_CLIP = 10
XML = (
    "<annotation><filename>{}.jpg</filename><size><width>64</width><height>48</height></size><object><name>car</name>"
    "<bndbox><xmin>8</xmin><ymin>8</ymin><xmax>40</xmax><ymax>30</ymax></bndbox></object></annotation>"
)


def generate(root: Path, files: int) -> None:
    jpeg = io.BytesIO()
    Image.new("RGB", (64, 48)).save(jpeg, "JPEG")
    for index in range(files):
        clip, frame = f"clip{index // FRAMES_PER_CLIP}", f"{index % FRAMES_PER_CLIP:06}"
        for folder in ("Annotations", "Data"):
            (root / folder / clip).mkdir(parents=True, exist_ok=True)
        (root / "Annotations" / clip / f"{frame}.xml").write_text(XML.format(frame))
        (root / "Data" / clip / f"{frame}.jpg").write_bytes(jpeg.getvalue())


def seconds_to_read(root: Path, files: int) -> float:
    start = time.perf_counter()
    table = open_dataset(root).split("train")
    seconds = time.perf_counter() - start
    if len(set(table.paths)) != files:
        raise SystemExit(f"{files} files gave {len(set(table.paths))} different images")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--files", type=int, default=50_000, help="in the largest of three datasets")
    parser.add_argument("--repeats", type=int, default=3, help="the median is reported")
    arguments = parser.parse_args()

    print(f"{'files':>8} {'seconds':>8} {'times the last':>15}")
    last = None
    for files in (arguments.files // 100, arguments.files // 10, arguments.files):
        with tempfile.TemporaryDirectory() as folder:
            generate(Path(folder), files)
            seconds = statistics.median(seconds_to_read(Path(folder), files) for _ in range(arguments.repeats))
        print(f"{files:>8} {seconds:>8.2f} {f'{seconds / last:.1f}' if last else '':>15}")
        last = seconds


if __name__ == "__main__":
    main()
