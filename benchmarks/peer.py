"""Driving pixeltable-yolox, the maintained YOLOX, through its own classes. It is never a dependency."""

import contextlib
import io
import json
import sys
import tempfile
from collections.abc import Callable, Generator, Mapping
from pathlib import Path
from typing import Any

import torch
from gpu_kit import PEER, find_peer, install_peer
from loguru import logger
from measuring import DEVICE, Job
from torch import Tensor, nn

from yolox_distill.boxes import centres_and_sizes
from yolox_distill.data.table import Annotations
from yolox_distill.distill import DistillContext, DistillLoss
from yolox_distill.models.network import Architecture
from yolox_distill.precision import Precision, float32_region
from yolox_distill.structures import Predictions, Targets

_STRIDES = (8, 16, 32)


def install() -> None:
    sys.path.append(str(find_peer() or install_peer(PEER)))


def config(architecture: Architecture, **settings: Any) -> Any:
    from yolox.config import YoloxConfig

    logger.disable("yolox")
    network = {name: value for name, value in vars(architecture).items() if name != "backbone"}
    return YoloxConfig(name="benchmark", **(network | settings))


def coco_dict(table: Annotations) -> dict[str, Any]:
    images, annotations = [], []
    for image, (height, width) in enumerate(table.sizes.tolist()):
        images.append({"id": image + 1, "file_name": table.paths[image], "height": height, "width": width})
        for row in range(*table.offsets[image : image + 2]):
            x1, y1, x2, y2 = table.boxes[row].tolist()
            box = {
                "bbox": [x1, y1, x2 - x1, y2 - y1],
                "area": float(table.areas[row]),
                "iscrowd": int(table.crowd[row]),
            }
            annotations.append({"id": row + 1, "image_id": image + 1, "category_id": int(table.labels[row]) + 1, **box})
    categories = [{"id": label, "name": name} for label, name in enumerate(table.classes, 1)]
    return {"info": {}, "images": images, "annotations": annotations, "categories": categories}


def _loader(settings: Any, table: Annotations, batch_size: int, cache: bool = False) -> Any:
    """The peer's training loader over the same image files."""
    from yolox.utils import configure_module

    configure_module()
    quiet = io.StringIO()
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(quiet), contextlib.redirect_stderr(quiet):
        Path(scratch, "annotations").mkdir()
        Path(scratch, "annotations", settings.train_ann).write_text(json.dumps(coco_dict(table)))
        settings.data_dir = settings.train_img_dir = scratch
        settings.dataset = settings.get_dataset(cache=cache)
        return settings.get_data_loader(batch_size, is_distributed=False)


def augment_job(table: Annotations, batch_size: int, cache: bool) -> Job:
    batches = iter(_loader(config(Architecture(0.33, 0.5, False, 80), data_num_workers=0), table, batch_size, cache))
    return lambda: next(batches)


def steps_from_files(
    step: "Step", architecture: Architecture, settings: Mapping[str, Any], table: Annotations, batch_size: int
) -> Callable[[], Generator[Tensor]]:
    """Returns the steps of a `Stream`, fed as the peer's trainer feeds them: on CUDA, through its prefetcher."""
    from yolox.data import DataPrefetcher

    loader = _loader(config(architecture, **settings), table, batch_size)

    def steps() -> Generator[Tensor]:
        fetch = DataPrefetcher(loader).next if DEVICE.type == "cuda" else iter(loader).__next__
        while True:
            yield step(*fetch()[:2])

    return steps


def labels(targets: Targets) -> Tensor:
    """Class, centre and size, with zero rows for padding."""
    return torch.cat([targets.classes[..., None], *centres_and_sizes(targets.boxes)], dim=2) * targets.valid[..., None]


def loss_job(predictions: Predictions, targets: Targets) -> Any:
    """Its assignment and loss. Decoding the boxes, which ours includes, is left out of its time."""
    from yolox.models import YoloxHead

    head = YoloxHead(predictions.classes.shape[2], width=0.125)
    scores = [predictions.objectness[..., None], predictions.classes]
    outputs = torch.cat([*centres_and_sizes(predictions.boxes()), *scores], dim=2).detach().requires_grad_()
    grid = [[predictions.cells[None, :, 0]], [predictions.cells[None, :, 1]], [predictions.strides.T]]
    rows = labels(targets)
    return lambda: head.get_losses(None, *grid, rows, outputs, [], torch.float32)[0]


class _Tap:
    """Catches a peer network's raw outputs, so that the same distillation losses can read them."""

    def __init__(self, network: Any) -> None:
        self._caught: dict[Any, Any] = {}
        self._network = network
        head = network.head
        for module in (network.backbone, *head.reg_preds, *head.obj_preds, *head.cls_preds):
            module.register_forward_hook(lambda module, _, output: self._caught.update({module: output}))

    def predictions(self) -> Predictions:
        head = self._network.head
        boxes, objectness, classes = (
            torch.cat([self._caught[level].flatten(2).transpose(1, 2) for level in outputs], dim=1)
            for outputs in (head.reg_preds, head.obj_preds, head.cls_preds)
        )
        return Predictions(boxes, objectness.squeeze(2), classes, self._caught[self._network.backbone], _STRIDES)


class Step:
    """The peer's model, loss, SGD and EMA, with a teacher's forward pass and our distillation losses added.

    Like the peer's trainer, it lets cuDNN autotune, and in float16 has autocast and a loss scaler.
    """

    def __init__(
        self,
        student: tuple[Architecture, Mapping[str, Tensor]],
        teacher: tuple[Architecture, Mapping[str, Tensor]],
        losses: Mapping[str, DistillLoss],
        rate: float,
        precision: Precision,
        tuned: bool = False,
    ) -> None:
        """`tuned` gives it channels-last and a folded teacher, which it does not ship with."""
        from yolox.utils import ModelEMA, fuse_model

        settings = config(student[0])
        self.student, self.teacher = settings.get_model(), config(teacher[0]).get_model().eval()
        self.student.load_state_dict(student[1])
        self.teacher.load_state_dict(teacher[1])
        self.teacher.head.decode_in_inference = False
        self.losses = nn.ModuleDict(losses)
        self.layout = torch.channels_last if tuned else torch.contiguous_format
        if tuned:
            fuse_model(self.teacher)
        for network in (self.student, self.teacher, self.losses):
            network.to(DEVICE, memory_format=self.layout)
        self.optimizer = settings.get_optimizer(batch_size=8)
        self.optimizer.add_param_group({"params": list(self.losses.parameters())})
        for group in self.optimizer.param_groups:
            group["lr"] = rate
        self.precision, self.scaler = precision, precision.scaler()
        self.ema = ModelEMA(self.student, 0.9998)
        self._taps = _Tap(self.student), _Tap(self.teacher)

    def __call__(self, images: Tensor, rows: Tensor) -> Tensor:
        before, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, True
        dtype = self.precision.dtype
        with self.precision.autocast():
            total = self._loss(images.to(dtype, memory_format=self.layout), rows.to(dtype))
        self.optimizer.zero_grad()
        self.scaler.scale(total).backward()
        self.update()
        torch.backends.cudnn.benchmark = before
        return total.detach()

    def _loss(self, images: Tensor, rows: Tensor) -> Tensor:
        with torch.no_grad():
            self.teacher(images)
        total = self.student(images, rows)["total_loss"]
        student, teacher = (tap.predictions().float() for tap in self._taps)
        unused: Any = dict.fromkeys(("targets", "assignment", "finish_with_teacher_head"))
        context = DistillContext(
            student=student, teacher_features=teacher.features, teacher_predictions=teacher, **unused
        )
        with float32_region():
            return total + sum(loss.loss_weight * sum(loss(context).values()) for loss in self.losses.values())

    def update(self) -> None:
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.ema.update(self.student)
