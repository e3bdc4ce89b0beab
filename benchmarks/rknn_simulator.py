"""Scores a file of `export --target rknn` in Rockchip's simulator, after building it by the export's own script.

The simulator rounds as the NPU does, but is no board, and gives no latency.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch

from yolox_distill.errors import UserError
from yolox_distill.evaluators.scores import Scores
from yolox_distill.exp import Exp
from yolox_distill.exp.run_config import Layer, RunConfig
from yolox_distill.exporting.rknn import script_path
from yolox_distill.inference.layouts import as_rows, read_output
from yolox_distill.inputs.evaluation import prepare_evaluation
from yolox_distill.inputs.networks import CPU


def simulated_scores(args: argparse.Namespace) -> Scores:
    script = script_path(args.file)
    if not script.is_file():
        raise UserError(f"There is no {script}. Write both with: yolox-distill export --target rknn --data PATH")
    config = RunConfig.of(Exp()).with_values(Layer.OVERRIDE, data_dir=args.data, data_num_workers=0)
    evaluation = prepare_evaluation(args.file, config, CPU, args.split)
    evaluator, info = evaluation.evaluator, evaluation.network.info
    batches = [evaluator[first].images for first in range(0, len(evaluator.annotations), evaluator.batch_size)]
    options = json.dumps(dict(option.split("=") for option in args.option))
    with tempfile.TemporaryDirectory() as folder:
        images, results = Path(folder, "images.npy"), Path(folder, "outputs.npz")
        np.save(images, torch.cat(batches).flip(3).numpy())  # RGB, as Rockchip's demos pass it
        words = [args.python, Path(__file__).with_name("rknn_inference.py"), script, args.chip, options]
        done = subprocess.run([*words, images, results], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        if done.returncode:
            raise UserError(f"The toolkit failed:\n{done.stdout[-3000:]}")
        with np.load(results) as outputs:
            rows = as_rows([torch.from_numpy(output) for output in outputs.values()], info.layout)
    candidates = iter(read_output(rows, info.layout, info.grid()).split(evaluator.batch_size))
    return evaluator.evaluate(lambda _: next(candidates), CPU)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="the ONNX file")
    parser.add_argument("--data", required=True)
    parser.add_argument("--split", help="as in eval")
    parser.add_argument("--python", required=True, help="the interpreter that has rknn-toolkit2")
    parser.add_argument("--chip", default="rk3588")
    parser.add_argument("--option", action="append", default=[], help="for the toolkit, as quantized_algorithm=mmse")
    args = parser.parse_args()
    try:
        figures = simulated_scores(args).figures
    except UserError as error:
        sys.exit(f"error: {error}")
    print(f"AP {100 * figures['AP']:.2f}, AP50 {100 * figures['AP50']:.2f} in the simulator of the {args.chip}")


if __name__ == "__main__":
    main()
