"""The module that is exported, a simplified network with the outputs of a layout, and its capture by torch.export."""

import contextlib
import copy
import io
import json
import logging
import warnings
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from yolox_distill.checkpoint.contents import ModelInfo
from yolox_distill.data.loading.source import Size
from yolox_distill.errors import UserError, first_line
from yolox_distill.exporting import NEWEST_OPSET
from yolox_distill.exporting.int8 import mark_convolutions
from yolox_distill.exporting.rewriting import merge_stem, stack_pools
from yolox_distill.exporting.targets import TARGETS, Target
from yolox_distill.inference.layouts import MAP_LAYOUTS, VERSION_KEY, ExportInfo
from yolox_distill.inference.opening import fit_to_half
from yolox_distill.models.blocks import fold_batch_norm
from yolox_distill.models.head import YOLOXHead
from yolox_distill.models.network import YOLOX
from yolox_distill.precision import Precision
from yolox_distill.precision.pins import float32_function, is_float32_island
from yolox_distill.quantisation.scheme import Scheme

METADATA_FILE = "metadata.json"
Run = Callable[[Tensor], Tensor]  # from BGR images, channels first, to rows: see `as_rows`
_TRACED_BATCH = 2  # a size of 1 would be taken for a constant


@dataclass(frozen=True)
class Source:
    """A network and the description of the file to make of it, as a format's writer gets them."""

    network: nn.Module  # in eval mode and float32. Writers change only copies.
    info: ExportInfo  # what the file is to be
    images: Tensor  # typical input
    description: ModelInfo  # what slim weights record
    # For ONNX files
    opset: int = NEWEST_OPSET
    batch_size: int | None = None  # None for any
    scheme: Scheme | None = None  # where the precision is int8
    target: Target = TARGETS["cpu"]
    calibration: Tensor | None = None  # uint8 images, from whose extremes a TFLite file takes its ranges


class Deployable(nn.Module):
    """Maps float32 images to rows in float32: those of the decoded layout, or else of the raw one."""

    cells: Tensor
    strides: Tensor

    def __init__(self, network: nn.Module, info: ExportInfo) -> None:
        super().__init__()
        self.network = network
        self.decodes = info.layout in ("decoded", "nms")
        if self.decodes:
            for name, values in zip(("cells", "strides"), info.grid(), strict=True):
                self.register_buffer(name, values.clone())
        self.eval()

    def forward(self, images: Tensor) -> Tensor:
        predictions = self.network(images)
        boxes = predictions.raw_boxes.float()
        if self.decodes:
            boxes = torch.cat([boxes[..., :2] + self.cells, boxes[..., 2:].exp()], dim=2) * self.strides
        logits = torch.cat([predictions.objectness[..., None].float(), predictions.classes.float()], dim=2)
        return torch.cat([boxes, logits.sigmoid()], dim=2)


class DeployableMaps(nn.Module):
    """Maps float32 images to the outputs of the levels or the branches layout, channels first."""

    def __init__(self, network: nn.Module, info: ExportInfo) -> None:
        super().__init__()
        self.network, self.info = network, info
        self.eval()

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        levels = [(boxes, found.sigmoid(), classes.sigmoid()) for boxes, found, classes in self._logits(images)]
        if self.info.layout == "levels":
            return tuple(torch.cat(level, dim=1) for level in levels)
        return tuple(chain(*levels))

    def _logits(self, images: Tensor) -> list[tuple[Tensor, ...]]:
        """Returns each level's maps of boxes, objectness and classes."""
        network, maps = self.network, dict[nn.Module, Tensor]()
        if type(network) is YOLOX and type(head := network.head) is YOLOXHead:
            # Taken from the last convolutions, since an NPU would reshape the rows back on its CPU, or not at all.
            levels = list(zip(head.reg_preds, head.obj_preds, head.cls_preds, strict=False))[: len(head.strides)]
            with contextlib.ExitStack() as hooks:
                for layer in chain(*levels):
                    hooks.enter_context(layer.register_forward_hook(lambda at, _, out: maps.update({at: out})))
                network(images)
            return [tuple(maps[layer] for layer in level) for level in levels]
        predictions = network(images)
        shapes = predictions.level_shapes
        branches = (predictions.raw_boxes, predictions.objectness[..., None], predictions.classes)
        parts = (branch.transpose(1, 2).split([rows * columns for rows, columns in shapes], 2) for branch in branches)
        return [tuple(one.unflatten(2, shape) for one in level) for shape, *level in zip(shapes, *parts, strict=True)]


def simplified(source: Source) -> nn.Module:
    """Returns a copy of the network for export: BatchNorm folded, in the file's precision and the target's form."""
    network = copy.deepcopy(source.network).requires_grad_(False)
    fold_batch_norm(network)
    if source.info.precision == "float16":
        fit_to_half(network, source.images, Precision(source.images.device, torch.float16))
        _halve(network)
    if source.scheme:
        mark_convolutions(network, source.scheme)
    if source.target.merged_stem:
        merge_stem(network)
    if source.target.pool_size == 3:
        stack_pools(network)
    return (DeployableMaps if source.info.layout in MAP_LAYOUTS else Deployable)(network, source.info)


def _halve(module: nn.Module) -> None:
    """Makes permanent what autocast would do: convolutions and linear layers in float16, other weights in float32."""
    if is_float32_island(module):
        return
    if type(module) in (nn.Conv2d, nn.ConvTranspose2d, nn.Linear):
        module.half().register_forward_pre_hook(lambda _, inputs: (inputs[0].half(), *inputs[1:]))
    elif any(tensor.is_floating_point() for tensor in _own_weights(module)):
        float32_function(module)
    else:
        for child in module.children():
            _halve(child)


def _own_weights(module: nn.Module) -> list[Tensor]:
    # The statistics of --legacy hang on the whole backbone, and are used before it starts.
    buffers = (buffer for name, buffer in module.named_buffers(recurse=False) if name != "legacy_statistics")
    return list(chain(module.parameters(recurse=False), buffers))


def trace(module: nn.Module, size: Size, batch_size: int | None = None) -> ExportedProgram:
    """Returns the module's graph, for `batch_size` images or else for any number."""
    with exporting("torch.export"), torch.no_grad():
        example = torch.zeros(batch_size or _TRACED_BATCH, 3, *size)
        shapes = None if batch_size else ({0: Dim.DYNAMIC},)
        return torch.export.export(module, (example,), dynamic_shapes=shapes, strict=False)


def write_program(source: Source, path: Path) -> None:
    program = trace(simplified(source), source.info.size)
    # Neither the example, which outweighs a small network, nor this machine's paths belong in the file.
    program.example_inputs = None
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)
        # Each cast asserts the device that it was traced on, and would refuse a program that has moved to a GPU.
        if node.target is torch.ops.aten._assert_tensor_metadata.default:
            node.kwargs = {name: value for name, value in node.kwargs.items() if name != "device"}
    buffer = io.BytesIO()
    with exporting("torch.export"):
        torch.export.save(program, buffer, extra_files={METADATA_FILE: json.dumps(source.info.as_metadata())})
    path.write_bytes(buffer.getvalue())


def read_program(_: Source, path: Path) -> Run:
    with exporting("torch.export"):
        return torch.export.load(path).module()


def is_program(path: Path) -> bool:
    """Returns whether `write_program` made this file. It is not loaded, since that can run code."""
    with zipfile.ZipFile(path) as archive:
        names = [name for name in archive.namelist() if name.endswith(f"/{METADATA_FILE}")]
        return any(VERSION_KEY in json.loads(archive.read(name)) for name in names)


@contextlib.contextmanager
def exporting(exporter: str) -> Iterator[None]:
    """Silences torch's exporters, and cuts their pages of error down to the first cause."""
    disabled, sink = logging.root.manager.disable, io.StringIO()
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(), contextlib.redirect_stdout(sink), contextlib.redirect_stderr(sink):
            warnings.simplefilter("ignore")
            yield
    except (UserError, MemoryError, OSError):
        raise
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        reason = first_line(cause)[:300]
        raise UserError(
            f"{exporter} cannot take this network: {reason}. A custom layer must use operators that it knows, and "
            "must not branch on a tensor's values or on the batch size. Slim weights (.pth) have no such limits."
        ) from error
    finally:
        logging.disable(disabled)
