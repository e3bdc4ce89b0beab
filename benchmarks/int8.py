"""Scores a checkpoint in int8 after each way of preparing it, for the table in docs/results.md.

The rounding is simulated in PyTorch. A nano at 256 px takes about two minutes on one core.
"""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path

from measuring import hardware
from torch import Tensor, nn

from yolox_distill.commands.int8_export import int8_evaluator, open_export_data
from yolox_distill.exp import Exp
from yolox_distill.exp.run_config import Layer, RunConfig
from yolox_distill.inputs.networks import CPU, configured_model
from yolox_distill.quantisation.calibration import calibrate, min_max_scheme
from yolox_distill.quantisation.equalising import equalised
from yolox_distill.quantisation.preparing import prepared
from yolox_distill.quantisation.simulation import simulated


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("--data", required=True, help="a dataset with a train and a val split")
    args = parser.parse_args()
    config = RunConfig.of(Exp()).with_values(Layer.OVERRIDE, data_dir=args.data, data_num_workers=0)
    model = configured_model(args.checkpoint, config, legacy=False)
    network, data = model.network, open_export_data(model, config)
    evaluator = int8_evaluator(args.checkpoint, model, config, data, legacy=False)

    def by_extremes(prepare: Callable[[nn.Module, Tensor], nn.Module]) -> nn.Module:
        written = prepare(network, data.images)
        return simulated(written, min_max_scheme(written, data.images))

    print(hardware())
    for name, build in {
        "float": lambda: network,
        "min/max, as it is": partial(by_extremes, lambda network, _: network),
        "min/max, equalised": partial(by_extremes, equalised),
        "min/max, prepared": partial(by_extremes, prepared),
        "export --int8": lambda: simulated(network, calibrate(network, data.images)),
    }.items():
        print(f"{name}: AP {100 * evaluator.evaluate(build(), CPU).figures['AP']:.2f}", flush=True)


if __name__ == "__main__":
    main()
