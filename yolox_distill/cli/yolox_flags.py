"""The flags of YOLOX's own tools that mean nothing here, or cannot work. Each is answered with its reason."""

import argparse
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class YoloxFlag:
    names: str
    reason: str
    takes_value: bool = False
    refused: bool = False
    harmless_value: str | None = None  # with which a refused flag asks for what happens anyway


_ONE_DEVICE = "eval runs on one device, which --device chooses"
_LOCAL_RANK = YoloxFlag("--local_rank", "ranks read LOCAL_RANK from the environment", takes_value=True)
_FUSE = YoloxFlag("--fuse", "BatchNorm is always folded into the convolutions")
_TRT = YoloxFlag("--trt", "TensorRT engines are not run here. Export to ONNX, and pass that file as -c", refused=True)
_TRAINING = (
    YoloxFlag("-o --occupy", "GPU memory is not reserved in advance"),
    YoloxFlag(
        "-e --start_epoch",
        "--resume continues from the step that the checkpoint records. To start anew from its weights, pass -c alone",
        takes_value=True,
        refused=True,
    ),
    _LOCAL_RANK,
)
YOLOX_FLAGS = {
    **dict.fromkeys(("train", "doctor", "compare"), _TRAINING),
    "eval": (
        *(
            YoloxFlag(names, _ONE_DEVICE, takes_value=True)
            for names in ("-d --devices", "--num_machines", "--machine_rank", "--dist-backend", "--dist-url")
        ),
        YoloxFlag("--seed", "scoring draws no random numbers", takes_value=True),
        _LOCAL_RANK,
        _FUSE,
        _TRT,
    ),
    "predict": (
        YoloxFlag("--save_result", "the results are always saved"),
        _FUSE,
        _TRT,
    ),
    "export": (
        YoloxFlag("--input", "the input is always named images", True, refused=True, harmless_value="images"),
        YoloxFlag("--no-onnxsim", "onnxsim is never run; torch's exporter simplifies the graph"),
    ),
}


def add_yolox_flags(parser: argparse.ArgumentParser, command: str) -> None:
    """Adds them, hidden from --help. Those that are accepted leave a sentence in the list `notes`."""
    parser.set_defaults(notes=())
    for flag in YOLOX_FLAGS.get(command, ()):
        count = None if flag.takes_value else 0
        parser.add_argument(
            *flag.names.split(), action=_Answer, const=flag, nargs=count, dest="notes", help=argparse.SUPPRESS
        )


class _Answer(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, args: Any, value: Any, name: str | None = None) -> None:
        flag: YoloxFlag = self.const
        if flag.refused and value != flag.harmless_value:
            parser.error(f"YOLOX's {name} is not supported: {flag.reason}.")
        args.notes = (*args.notes, f"{name} has no effect here: {flag.reason}.")
