"""What a checkpoint holds, ours or YOLOX's. docs/train.md states the format."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from yolox_distill.atomic import explaining_failure, replacing
from yolox_distill.checkpoint import mmdetection
from yolox_distill.checkpoint.files import DESCRIPTION_KEY, read_file, write_file
from yolox_distill.checkpoint.releases import ARCHITECTURES, has_architecture_of, local_weights
from yolox_distill.data.classes import COCO_CLASSES
from yolox_distill.errors import UserError
from yolox_distill.models.network import Architecture
from yolox_distill.release_names import RELEASES, named_release

FORMAT_VERSION = 1
CLASS_OUTPUTS = "head.cls_preds."
_GRAPH_FILES = {
    ".onnx": "an ONNX file, which only eval and predict take",
    ".tflite": "a TFLite file, which only eval and predict take",
    ".pt2": "a torch.export program, which is never opened here, since that can run code",
}


@dataclass(frozen=True)
class ModelInfo:
    """What our checkpoints say about their network. YOLOX's say none of it."""

    architecture: Architecture | None = None  # None for a custom network, which only its Exp can build
    classes: tuple[str, ...] | None = None
    input_size: tuple[int, int] | None = None
    test_size: tuple[int, int] | None = None
    held_out: str | None = None  # in slim weights: digests of the images that their run held out of train


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint file as it was read, with its weights under YOLOX's names."""

    path: Path
    weights: dict[str, Tensor]  # floating-point tensors are float32, however they were stored
    info: ModelInfo = ModelInfo()
    contents: Mapping[str, Any] = field(default_factory=dict)  # the whole file

    @property
    def is_ours(self) -> bool:
        return "format_version" in self.contents

    def setting(self, key: str) -> Any:
        """Returns a setting of the run that saved it, or None where the file does not say."""
        return self.contents.get("run", {}).get("settings", {}).get(key) if self.is_ours else None

    @property
    def class_count(self) -> int | None:
        """The number of class outputs, or None for a head of another kind."""
        weight = self.weights.get(f"{CLASS_OUTPUTS}0.weight")
        return None if weight is None else len(weight)


def load_checkpoint(path: str | Path) -> Checkpoint:
    """Reads a file, or one of Megvii's releases by its name."""
    checkpoint = _read_checkpoint(local_weights(path))
    release = named_release(path)
    if release is None:
        return checkpoint
    if not has_architecture_of(release, checkpoint.weights):
        raise UserError(
            f"{checkpoint.path} is not Megvii's {release} ({ARCHITECTURES[release]}). "
            "Move it away, and the release will be downloaded."
        )
    size = (RELEASES[release], RELEASES[release])
    return replace(checkpoint, info=ModelInfo(classes=COCO_CLASSES, input_size=size, test_size=size))


def _read_checkpoint(path: Path) -> Checkpoint:
    if graph := _GRAPH_FILES.get(path.suffix.lower()):
        raise UserError(f"{path} is {graph}. Pass the checkpoint that it was exported from.")
    contents = read_file(path)
    weights = contents.get("model", contents.get("state_dict", contents)) if isinstance(contents, Mapping) else None
    entries = weights.items() if isinstance(weights, Mapping) else ()
    if not (entries and all(isinstance(name, str) and isinstance(tensor, Tensor) for name, tensor in entries)):
        raise UserError(
            f"{path} holds no network weights: expected a state dict, alone or under 'model'. "
            "Pass a checkpoint saved by YOLOX or by this trainer."
        )
    info = _read_info(contents, path)
    # Our own files keep their names, which are those of the network that their Exp builds.
    renamed = str if "format_version" in contents else uncompiled
    weights = {
        renamed(name).removeprefix("module."): tensor.float() if tensor.is_floating_point() else tensor
        for name, tensor in entries
    }
    if broken := first_non_finite(weights):
        raise UserError(f"{path}: {broken} holds NaN or infinity; its run diverged. Use an earlier checkpoint.")
    if mmdetection.is_mmdetection(weights):
        info = ModelInfo(classes=mmdetection.recorded_classes(contents, weights))
        return Checkpoint(path, mmdetection.with_yolox_names(weights), info, contents)
    return Checkpoint(path, weights, info, contents)


def uncompiled(name: str) -> str:
    """Returns a tensor's name without the wrappers that torch.compile puts around a network or its parts."""
    return ".".join(word for word in name.split(".") if word != "_orig_mod")


def _read_info(contents: Mapping[str, Any], path: Path) -> ModelInfo:
    version = contents.get("format_version")
    if version is None:
        return ModelInfo()
    if version != FORMAT_VERSION:
        raise UserError(
            f"{path} has format version {version!r}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade yolox_distill."
        )
    try:
        architecture = contents["architecture"]
        classes, input_size, test_size = (
            tuple(contents[key]) if contents[key] else None for key in ("class_names", "input_size", "test_size")
        )
        architecture = Architecture(**architecture) if architecture else None
        return ModelInfo(architecture, classes, input_size, test_size, contents.get("held_out"))
    except (KeyError, TypeError) as error:
        raise UserError(f"{path} has lost part of its description ({error}). Use an unedited copy.") from error


def first_non_finite(value: Any, name: str = "") -> str | None:
    """Returns the name of the first tensor with a NaN or an infinity, in nested dicts."""
    if isinstance(value, Tensor):
        return None if bool(torch.isfinite(value).all()) else name
    if isinstance(value, Mapping):
        found = (first_non_finite(item, f"{name}.{key}" if name else str(key)) for key, item in value.items())
        return next(filter(None, found), None)
    return None


def description(info: ModelInfo) -> dict[str, Any]:
    """Returns `info` in plain types, as files hold it."""
    architecture = asdict(info.architecture) if info.architecture else None
    if architecture and architecture["backbone"] == Architecture.backbone:
        del architecture["backbone"]  # Version 1 of the format names only the other backbones.
    return {
        "format_version": FORMAT_VERSION,
        "architecture": architecture,
        "class_names": list(info.classes) if info.classes else None,
        "input_size": list(info.input_size) if info.input_size else None,
        "test_size": list(info.test_size) if info.test_size else None,
        **({} if info.held_out is None else {"held_out": info.held_out}),
    }


def on_cpu(nested: Any) -> Any:
    """Returns nested dicts and lists with their tensors on the CPU, for one host synchronisation a GPU."""
    gpus = set()

    def moved(value: Any) -> Any:
        if isinstance(value, Tensor) and value.is_cuda:
            gpus.add(value.device)
            return value.to("cpu", non_blocking=True)
        if isinstance(value, dict):
            return {key: moved(item) for key, item in value.items()}
        return list(map(moved, value)) if isinstance(value, list) else value

    result = moved(nested)
    for gpu in gpus:
        torch.cuda.synchronize(gpu)
    return result


def save_checkpoint(path: Path, network: nn.Module, info: ModelInfo, **extra: Any) -> None:
    """Writes `network` under "model", where YOLOX's own tools look for it. `path` is replaced in one step."""
    contents = on_cpu({**description(info), "model": network.state_dict(), **extra})
    contents["model"] = {name: tensor.contiguous() for name, tensor in contents["model"].items()}
    if broken := first_non_finite(contents):
        raise UserError(
            f"Training diverged: {broken} holds NaN or infinity, so {path} was left as it was. "
            "Lower basic_lr_per_img, or set max_grad_norm."
        )
    remedy = "Any earlier checkpoint there is intact. Make room or fix the folder, then continue with --resume."
    with explaining_failure(path, remedy), replacing(path) as draft:
        write_file(contents, draft)


def write_slim(path: Path, network: nn.Module, info: ModelInfo, *, fp16: bool = False) -> None:
    """Writes the weights and their description alone, in the format that the ending of `path` names."""
    weights = {name: _stored(tensor, fp16) for name, tensor in network.state_dict().items()}
    if path.suffix.lower() == ".safetensors":
        metadata = {"format": "pt", DESCRIPTION_KEY: json.dumps(description(info))}
        path.write_bytes(safetensors.torch.save(weights, metadata))
    else:
        write_file({"model": weights, **description(info)}, path)


def _stored(tensor: Tensor, fp16: bool) -> Tensor:
    # Biases and BatchNorm's statistics weigh next to nothing, and a variance can pass float16's range.
    if fp16 and tensor.is_floating_point() and tensor.dim() > 1 and tensor.half().isfinite().all():
        tensor = tensor.half()
    return tensor.clone(memory_format=torch.contiguous_format)
