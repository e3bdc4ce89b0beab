"""The figures of docs/int8.md.

`accuracy` takes one to ten minutes a case on one core. Results are kept as they come, so it can be stopped.
`latency` takes under a minute, and needs a quiet machine.
"""

import argparse
import json
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import accuracy
import numpy as np
import onnx
import onnxruntime
import torch
from loguru import logger
from measuring import assets, hardware, in_turns

import yolox_distill as yd
from yolox_distill.checkpoint.contents import ModelInfo, save_checkpoint
from yolox_distill.models.network import Architecture
from yolox_distill.text import table
from yolox_distill.training.folder import RunFolder


@dataclass(frozen=True)
class Student:
    weights: str  # a file among the assets, or a case of accuracy.py
    data: str
    size: int
    images: str | None = None  # to calibrate and train on, where `data` is only to be scored on


STUDENTS = {
    "bccd": Student("bccd_half_distilled", "bccd", 256),
    "aquarium": Student("aquarium_nano", "aquarium", 192),
    "coco": Student("yolox_nano_coco.pth", "coco128", 416, "coco50/train2017"),
}
FORMS: dict[str, dict[str, Any]] = {
    "default": {},
    "no_float": {"int8_float_layers": ()},
    "plain": {"int8_float_layers": (), "int8_equalise": False},
    "symmetric": {"int8_symmetric": True},
}


def int8_convolutions(file: Path) -> str:
    """Returns how many of the convolutions are int8 kernels once onnxruntime has optimised the graph."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    # The last level turns some products into convolutions, on some CPUs.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    with tempfile.TemporaryDirectory() as folder:
        options.optimized_model_filepath = f"{folder}/optimised.onnx"
        onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])
        kinds = Counter(node.op_type for node in onnx.load(options.optimized_model_filepath).graph.node)
    return f"{kinds['QLinearConv']} of {sum(count for kind, count in kinds.items() if kind.endswith('Conv'))}"


def scores(student: Student, file: Path) -> dict[str, Any]:
    score = partial(yd.evaluate, file, data=assets() / "data" / student.data, test_size=student.size, device="cpu")
    figures: dict[str, Any] = {"val": score().ap, "test": None if student.images else score(split="test").ap}
    if file.suffix == ".onnx":
        summary = json.loads({entry.key: entry.value for entry in onnx.load(file).metadata_props}["int8"])
        figures |= {"megabytes": file.stat().st_size / 1e6, "kernels": int8_convolutions(file), **summary}
    return figures


def measure(name: str, form: str, stage: str, weights: Path, folder: Path, settings: dict[str, Any]) -> dict[str, Any]:
    student, file = STUDENTS[name], folder / f"{name}_{form}_{stage}.onnx"
    if stage == "float":
        return scores(student, weights)
    data, images = (assets() / "data" / part for part in (student.data, student.images or student.data))
    if stage == "calibrated":
        yd.export(weights, file, int8=True, data=images, test_size=student.size, int8_max_loss=1, **FORMS[form])
        return scores(student, file)
    # An image that scores the file must not also choose its epoch, so without a test split the last one counts.
    apart = {"unlabeled": images, "eval_interval": 10**6} if student.images else {}
    run = {"output_dir": folder, "exp_name": file.stem, "seed": 0, "data_num_workers": 0, "teacher_check_images": 0}
    keywords = {"test_size": student.size, "cache": "ram", **run, **apart, **FORMS[form], **settings}
    result = yd.train(yd.Exp, int8=True, checkpoint=weights, data=data, **keywords)
    yd.export(RunFolder(result.folder).latest if apart else result.best_checkpoint, file, int8=True)
    reported = result.final_ap if apart else result.best_ap
    return scores(student, file) | {"reported": reported, "best_epoch": result.best_epoch, "last": result.final_ap}


def run_accuracy(args: argparse.Namespace) -> None:
    args.output.mkdir(parents=True, exist_ok=True)
    record, given = args.output / "results.jsonl", dict(pair.split("=", 1) for pair in args.weights)
    settings = dict(pair.split("=", 1) for pair in args.settings)
    record.touch()
    results = [json.loads(line) for line in record.read_text().splitlines()]
    for name in args.students:
        cases = [("default", "float"), *((form, stage) for form in args.forms for stage in args.stages)]
        for form, stage in cases:
            case = [name, form, stage, " ".join(args.settings) if stage == "trained" else ""]
            if not any(result["case"] == case for result in results):
                weights = Path(given.get(name) or accuracy.weights(STUDENTS[name].weights, args.output))
                results.append({"case": case, **measure(name, form, stage, weights, args.output, settings)})
                with record.open("a") as file:
                    print(json.dumps(results[-1]), file=file)
    rows = [
        [
            " ".join(result["case"]),
            *(f"{100 * result[key]:.2f}" if result.get(key) is not None else "" for key in ("val", "test", "reported")),
            *(f"{result[key]:{form}}" if key in result else "" for key, form in _COLUMNS.items()),
        ]
        for result in sorted(results, key=lambda result: result["case"][0])
    ]
    print(table(["case", "val AP", "test AP", "val AP in training", "in int8", "int8 kernels", "MB"], rows))


_COLUMNS = {"int8_share": ".1%", "kernels": "", "megabytes": ".2f"}


def run_latency(args: argparse.Namespace) -> None:
    """YOLOX-s has random weights and is quantised whole, which changes no kernel's time."""
    sys.modules["openvino_telemetry"] = None  # OpenVINO then sends no usage reports.
    import openvino

    options, rows = onnxruntime.SessionOptions(), []
    options.intra_op_num_threads = args.threads
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # Idle sessions would slow the others.
    settings = {"INFERENCE_NUM_THREADS": args.threads, "INFERENCE_PRECISION_HINT": "f32"}
    args.output.mkdir(parents=True, exist_ok=True)
    photos = args.output / "photos"
    photos.mkdir(exist_ok=True)
    for photo in sorted((assets() / "data/coco50/train2017").iterdir())[:2]:
        (photos / photo.name).write_bytes(photo.read_bytes())
    small = Architecture(0.33, 0.5, False, 80)
    save_checkpoint(args.output / "s.pth", small.build(), ModelInfo(small))
    for name, weights, size, calibration in (
        ("nano", assets() / "weights/yolox_nano_coco.pth", 416, {"data": assets() / "data/coco50"}),
        ("s", args.output / "s.pth", 640, {"data": photos, **FORMS["plain"]}),
    ):
        image, jobs = np.full((1, 3, size, size), 114, np.float32), {}
        for precision, keywords in (("float", {}), ("int8", {"int8": True, "int8_max_loss": 1, **calibration})):
            file = args.output / f"latency_{name}_{precision}.onnx"
            if not file.exists():
                yd.export(weights, file, test_size=size, batch_size=1, **keywords)
            session = onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])
            jobs[f"onnxruntime {precision}"] = partial(session.run, None, {"images": image})
            jobs[f"OpenVINO {precision}"] = partial(openvino.Core().compile_model(file, "CPU", settings), image)
        times = in_turns(jobs, args.rounds) if args.rounds else dict.fromkeys(jobs, float("nan"))
        for runtime in ("onnxruntime", "OpenVINO"):
            before, after = (1000 * times[f"{runtime} {precision}"] for precision in ("float", "int8"))
            rows.append([f"{name}, {size} px", runtime, f"{before:.1f}", f"{after:.1f}", f"{before / after:.2f}"])
        print(f"{name}: onnxruntime runs {int8_convolutions(file)} convolutions in int8")
    print(f"{hardware()}; onnxruntime {onnxruntime.__version__}, OpenVINO {openvino.__version__}")
    print(table(["network", "runtime", "float, ms", "int8, ms", "speed-up"], rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("YOLOX_outputs/int8"), metavar="FOLDER")
    commands = parser.add_subparsers(required=True)
    command = commands.add_parser("accuracy")
    command.set_defaults(run=run_accuracy)
    for flag, choices in (("--students", STUDENTS), ("--forms", FORMS), ("--stages", ("calibrated", "trained"))):
        command.add_argument(flag, nargs="+", choices=choices, default=list(choices))
    command.add_argument("--weights", nargs="+", default=[], metavar="STUDENT=FILE", help="or else they are trained")
    command.add_argument("--settings", nargs="+", default=[], metavar="KEY=VALUE", help="for the training")
    command = commands.add_parser("latency")
    command.set_defaults(run=run_latency)
    command.add_argument("--threads", type=int, default=1)
    command.add_argument("--rounds", type=int, default=9, help="0 only writes the files, which later calls reuse")
    args = parser.parse_args()
    torch.set_num_threads(1)
    logger.info(hardware())
    args.run(args)


if __name__ == "__main__":
    main()
