"""The weights that a student starts from."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from loguru import logger
from torch import nn

from yolox_distill.assembly.options import TrainOptions
from yolox_distill.checkpoint.contents import CLASS_OUTPUTS, Checkpoint, load_checkpoint
from yolox_distill.checkpoint.weights import can_be_legacy, for_plain_input, read_architecture
from yolox_distill.data.classes import match_names
from yolox_distill.errors import UserError
from yolox_distill.text import listed


@dataclass(frozen=True)
class Start:
    """What a student begins its run as."""

    is_trained: bool = False
    weights: Checkpoint | None = None  # None from scratch, and in a resumed run


def choose_start(options: TrainOptions, resumed: Checkpoint | None) -> Start:
    if resumed:
        return Start(resumed.contents.get("run", {}).get("fine_tuning", False))
    if not options.checkpoint:
        return Start()
    weights = load_checkpoint(options.checkpoint)
    return Start(True, for_plain_input(weights) if options.legacy and can_be_legacy(weights) else weights)


def load_for_fine_tuning(network: nn.Module, checkpoint: Checkpoint, classes: Sequence[str]) -> None:
    """Loads the tensors that fit, class outputs by name where the file has names, and logs the rest."""
    expected, saved = network.state_dict(), dict(checkpoint.weights)
    saved_classes = checkpoint.info.classes
    if saved_classes and saved_classes != tuple(classes):
        shared = {label: row for label, row in enumerate(match_names(classes, saved_classes)) if row >= 0}
        for name in [name for name in saved if name.startswith(CLASS_OUTPUTS) and name in expected]:
            if saved[name].shape[1:] == expected[name].shape[1:]:
                rows = expected[name].clone()
                rows[list(shared)] = saved[name][list(shared.values())].to(rows)
                saved[name] = rows
        fresh = [name for label, name in enumerate(classes) if label not in shared]
        logger.info(f"Class outputs are matched by name. Not loaded, being new: {', '.join(fresh) or 'none'}")

    fitting = {name: saved[name] for name in expected if name in saved and saved[name].shape == expected[name].shape}
    parameters = dict(network.named_parameters())
    loaded = sum(parameter.numel() for name, parameter in parameters.items() if name in fitting)
    share = loaded / sum(parameter.numel() for parameter in parameters.values())
    if share < 0.5:
        size = ""
        with suppress(UserError):
            size = f" ({read_architecture(checkpoint, '-f')})"
        raise UserError(
            f"Only {share:.0%} of the student's weights are in {checkpoint.path}{size}. Give the Exp the same "
            "depth, width and depthwise, or pass the file as --teacher instead of -c."
        )
    network.load_state_dict(fitting, strict=False)
    logger.info(f"Starting from {checkpoint.path}: loaded {len(fitting)} of {len(expected)} tensors")
    for reason, names in (
        ("their shapes differ", [name for name in expected if name in saved and name not in fitting]),
        ("the file lacks them", [name for name in expected if name not in saved]),
        ("the student lacks them", [name for name in saved if name not in expected]),
    ):
        if names:
            logger.warning(f"Not loaded, because {reason}: {listed(names, 8)}")
