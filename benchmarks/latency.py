"""Times a SiLU network and its ReLU student in onnxruntime, OpenVINO and LiteRT, for the table in docs/results.md.

It needs the extras `openvino` and `tflite`. Files that the output folder already holds are not exported again.
"""

import argparse
from importlib.metadata import version
from pathlib import Path

import torch
from measuring import assets, hardware, in_turns, repeated

import yolox_distill as yd
from yolox_distill.exporting.latency import open_in_runtime
from yolox_distill.exporting.targets import TARGETS
from yolox_distill.text import table

# By runtime: its target, the ending of its file, and its package
RUNTIMES = {
    "onnxruntime": ("cpu", ".onnx", "onnxruntime"),
    "OpenVINO": ("openvino", ".onnx", "openvino"),
    "LiteRT": ("tflite", ".tflite", "ai-edge-litert"),
}
# The flags of /proc/cpuinfo that decide the speed of convolutions, on x86 and on Arm
INSTRUCTIONS = ("avx2", "avx512f", "avx512_vnni", "avx_vnni", "amx_int8", "asimd", "asimddp", "i8mm", "sve")
PASSES, ROUNDS = 10, 20


def instruction_set() -> str:
    info = Path("/proc/cpuinfo")
    flags = info.read_text().split() if info.exists() else []
    return ", ".join(flag for flag in INSTRUCTIONS if flag in flags) or torch.backends.cpu.get_cpu_capability()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("relu", type=Path, metavar="CKPT", help="the ReLU student")
    parser.add_argument("--silu", type=Path, metavar="CKPT", help="a SiLU network of its shape (default: Aquarium's)")
    parser.add_argument("--data", type=Path, metavar="PATH", help="to calibrate on (default: Aquarium)")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--output", type=Path, default=Path("YOLOX_outputs/latency"), metavar="FOLDER")
    args = parser.parse_args()
    args.output.mkdir(parents=True, exist_ok=True)
    forms = {
        "float SiLU": (args.silu or assets() / "weights/aquarium_nano_256.pth", {}),
        "float ReLU": (args.relu, {}),
        "int8 ReLU": (args.relu, {"int8": True, "data": args.data or assets() / "data/aquarium"}),
    }
    jobs = {}
    for runtime, (target, ending, _) in RUNTIMES.items():
        for form, (checkpoint, keywords) in forms.items():
            file = args.output / f"{target}_{form.replace(' ', '_')}{ending}"
            if not file.exists():
                yd.export(checkpoint, file, target=target, batch_size=1, **keywords)
            model = open_in_runtime(file, TARGETS[target], args.threads)
            size, run = model.info.size, model.blank_pass()[0]
            jobs[f"{runtime} {form}"] = repeated(run, PASSES)
    seconds = in_turns(jobs, ROUNDS)
    rows = [
        [f"{runtime} {version(package)}", *(f"{1000 * seconds[f'{runtime} {form}'] / PASSES:.2f}" for form in forms)]
        for runtime, (_, _, package) in RUNTIMES.items()
    ]
    print(f"{hardware()}\nInstructions: {instruction_set()}")
    print(f"Milliseconds for one image of {size[0]}x{size[1]} px, with threads: {args.threads}")
    print(table(["runtime", *forms], rows))


if __name__ == "__main__":
    main()
