"""Times a `Detector` on an ONNX file, from a decoded 1080p frame to its boxes, against the network alone."""

import argparse
import tempfile
import time
from pathlib import Path
from statistics import median

import cv2
import torch
from loguru import logger
from measuring import assets, hardware

import yolox_distill as yd

FRAME = (1920, 1080)
WARM_UP = 5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, nargs="?", help="an ONNX file (default: COCO's nano at 416 px)")
    parser.add_argument("--frames", type=int, default=128, help="COCO images, stretched to 1080p")
    parser.add_argument("--threads", type=int, default=1)
    args = parser.parse_args()
    logger.remove()
    torch.set_num_threads(args.threads)
    cv2.setNumThreads(args.threads)
    with tempfile.TemporaryDirectory() as folder:
        nano = assets() / "weights/yolox_nano_coco.pth"
        file = args.file or yd.export(nano, Path(folder, "nano.onnx"), test_size=416).path
        detector = yd.Detector.load(file, device="cpu")
    network = detector.network.blank_pass()[0]
    # One thread's CPU time hardly changes when the machine is busy.
    clock = time.thread_time if args.threads == 1 else time.perf_counter
    times = []
    for image in sorted((assets() / "data/coco128").rglob("*.jpg"))[: args.frames]:
        frame = cv2.resize(cv2.imread(str(image)), FRAME)
        start = clock()
        detector(frame)
        middle = clock()
        network()
        times.append((middle - start, clock() - middle))
    whole, alone = (1000 * median(column) for column in zip(*times[WARM_UP:], strict=True))
    print(f"{hardware()}\n{detector}, in {detector.network.runtime}")
    print(f"A frame takes {whole:.2f} ms, and the network alone {alone:.2f} ms: {whole / alone:.3f} times as long")


if __name__ == "__main__":
    main()
