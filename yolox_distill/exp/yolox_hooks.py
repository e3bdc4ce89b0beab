"""The loader hooks of YOLOX's Exp. A run calls them only where a subclass overrides one."""

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from yolox_distill.compat.datasets import RecognisedSplit
from yolox_distill.compat.evaluators import COCOEvaluator
from yolox_distill.compat.helpers import get_world_size
from yolox_distill.compat.loaders import DataLoader, InfiniteSampler, MosaicDetection, YoloBatchSampler
from yolox_distill.compat.transforms import TrainTransform, ValTransform
from yolox_distill.data.dataset import Dataset
from yolox_distill.exp.settings import Settings


class YoloxHooks(Settings):
    # Overrides read these without setting them.
    dataset: Any = None
    perspective = 0.0

    if TYPE_CHECKING:

        def get_data(self) -> Dataset: ...

    def get_dataset(self, cache: bool = False, cache_type: str = "ram") -> Any:
        preproc = TrainTransform(flip_prob=self.flip_prob, hsv_prob=self.hsv_prob)
        return RecognisedSplit(self.get_data(), "train", self.input_size, preproc)

    def get_data_loader(
        self, batch_size: int, is_distributed: bool, no_aug: bool = False, cache_img: Any = None
    ) -> Any:
        self.dataset = MosaicDetection(
            call_hook(self.get_dataset, cache=False, cache_type=cache_img or "ram"),
            self.input_size,
            mosaic=not no_aug,
            preproc=TrainTransform(120, self.flip_prob, self.hsv_prob),
            **{key: getattr(self, key) for key in ("degrees", "translate", "shear", "mosaic_scale", "mosaic_prob")},
            **{key: getattr(self, key) for key in ("enable_mixup", "mixup_scale", "mixup_prob")},
        )
        sampler = InfiniteSampler(len(self.dataset), seed=self.seed)
        share = batch_size // get_world_size() if is_distributed else batch_size
        batches = YoloBatchSampler(sampler, share, drop_last=False, mosaic=not no_aug)
        return DataLoader(self.dataset, batch_sampler=batches, num_workers=self.data_num_workers)

    def get_eval_dataset(self, **kwargs: Any) -> Any:
        return RecognisedSplit(self.get_data(), "val", self.test_size or self.input_size, ValTransform())

    def get_eval_loader(
        self, batch_size: int, is_distributed: bool, testdev: bool = False, legacy: bool = False
    ) -> Any:
        dataset = call_hook(self.get_eval_dataset, testdev=testdev, legacy=legacy)
        return torch.utils.data.DataLoader(dataset, batch_size)

    def get_evaluator(self, batch_size: int, is_distributed: bool, testdev: bool = False, legacy: bool = False) -> Any:
        loader = call_hook(self.get_eval_loader, batch_size, is_distributed, testdev=testdev, legacy=legacy)
        size = self.test_size or self.input_size
        return COCOEvaluator(loader, size, self.test_conf, self.nmsthre, self.num_classes, testdev)


def call_hook(hook: Callable[..., Any], *arguments: Any, **offered: Any) -> Any:
    """Passes the keywords that the hook takes: they have changed between YOLOX's releases."""
    parameters = inspect.signature(hook).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return hook(*arguments, **{key: value for key, value in offered.items() if takes_any or key in parameters})
