"""Opens exports of YOLOX-Nano in other runtimes, for docs/results.md.

It needs `pip install openvino ncnn pnnx`. Other releases of OpenCV need a Python of their own, such as Debian 12's
with python3-opencv, or a virtual environment's with opencv-python-headless==4.6.0.66 and "numpy<2".
"""

import argparse
import subprocess
import sys
from pathlib import Path

import numpy as np
from measuring import assets

import yolox_distill as yd
from yolox_distill.data.images import read_image
from yolox_distill.data.loading.source import letterbox
from yolox_distill.text import table

# isort: split
import onnxruntime  # After the package, which switches its telemetry off.

SIZE = 416
FILES = {
    "default": {},
    "opset11_batch1": {"opset": 11, "batch_size": 1},
    "decoded_batch2": {"decode": True, "batch_size": 2},
    "int8": {"int8": True, "opset": 13, "batch_size": 1},
}
# Each runs in a process of its own, since some runtimes crash on a file that they cannot take.
_FRAME = """
import sys, numpy as np
file, images = sys.argv[1], np.load(sys.argv[2])
{}
np.save(sys.argv[3], output)
"""
_OPENCV = """
import cv2
print("OpenCV", cv2.__version__, flush=True)
network = cv2.dnn.readNetFromONNX(file)
network.setInput(images)
output = network.forward()
"""
_OPENVINO = """
sys.modules["openvino_telemetry"] = None  # OpenVINO then sends no usage reports.
import openvino
print("OpenVINO", openvino.__version__.partition("-")[0], flush=True)
output = openvino.Core().compile_model(file, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(images)[0]
"""
_NCNN = """
import importlib.util, pathlib, subprocess, ncnn
print("ncnn", ncnn.__version__, flush=True)
pnnx = pathlib.Path(importlib.util.find_spec("pnnx").origin).with_name("pnnx")
subprocess.run([pnnx, file, f"inputshape={[1, *images.shape[1:]]}".replace(" ", ""), "fp16=0"], capture_output=True)
network, output = ncnn.Net(), []
assert network.load_param(file[:-4] + "ncnn.param") == network.load_model(file[:-4] + "ncnn.bin") == 0, "not loaded"
for image in images:
    extractor = network.create_extractor()
    extractor.input("in0", ncnn.Mat(image).clone())
    output.append(np.array(extractor.extract("out0")[1]))
"""


def tried(python: str, code: str, file: Path, images: np.ndarray) -> tuple[str, str]:
    """Returns the runtime's name, and how its scores and boxes differ from onnxruntime's, or why it failed."""
    given, result = file.with_name("images.npy"), file.with_name("output.npy")
    np.save(given, images)
    run = subprocess.run([python, "-c", _FRAME.format(code), file, given, result], capture_output=True, text=True)
    name = run.stdout.partition("\n")[0]
    if run.returncode:
        print(f"{name} on {file.name}: {run.stderr.strip()[-400:]}", file=sys.stderr)
        return name, "fails"
    found, expected = np.load(result), onnxruntime.InferenceSession(file).run(None, {"images": images})[0]
    if found.shape != expected.shape:
        return name, f"gives {found.shape}"
    scores, own = (rows[..., 4:5] * rows[..., 5:] for rows in (expected, found))
    boxes = np.abs(found - expected)[scores.max(axis=2) > 0.3][:, :4]
    return name, f"{np.abs(own - scores).max():.1g}, {boxes.max():.1g}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--opencv", nargs="+", default=[], metavar="PYTHON", help="Pythons with other releases")
    parser.add_argument("--output", type=Path, default=Path("YOLOX_outputs/runtimes"), metavar="FOLDER")
    args = parser.parse_args()
    args.output.mkdir(parents=True, exist_ok=True)
    photos = sorted((assets() / "data/coco128/images/val2017").iterdir())[:2]
    images = np.stack([letterbox(read_image(str(photo)), (SIZE, SIZE)) for photo in photos]).transpose(0, 3, 1, 2)
    images = np.ascontiguousarray(images, np.float32)
    runtimes = [(python, _OPENCV) for python in (*args.opencv, sys.executable)]
    runtimes += [(sys.executable, _OPENVINO), (sys.executable, _NCNN)]
    cells = {}
    for name, keywords in FILES.items():
        file = args.output.absolute() / f"{name}.onnx"
        if not file.exists():
            data = {"data": assets() / "data/coco50"} if "int8" in keywords else {}
            yd.export(assets() / "weights/yolox_nano_coco.pth", file, test_size=SIZE, **keywords, **data)
        for count in [keywords["batch_size"]] if "batch_size" in keywords else [1, 2]:
            cells[f"{name} on {count}"] = dict(tried(*runtime, file, images[:count]) for runtime in runtimes)
    print("The largest difference from onnxruntime: of a score, and of a confident box in the file's own units")
    print(table(["file, images", *cells["default on 1"]], [[name, *row.values()] for name, row in cells.items()]))


if __name__ == "__main__":
    main()
