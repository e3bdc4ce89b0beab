"""The `yolox` package as Exp files see it."""

from collections.abc import Mapping
from difflib import get_close_matches
from types import ModuleType
from typing import Any

from yolox_distill import models
from yolox_distill.compat import datasets, helpers, loaders, transforms
from yolox_distill.data.classes import COCO_CLASSES
from yolox_distill.training.schedule import rate_schedule

_OWN_LOSS = "The detection loss is fixed; add terms with get_distill_losses()."
_REMEDIES = {
    "MOTDataset": "Tracking data is not read; for its boxes alone, use COCODataset.",
    "VOC_CLASSES": "The classes come from the data; to fix their order, set class_names.",
    "voc_classes": "The classes come from the data; to fix their order, set class_names.",
    "IOUloss": _OWN_LOSS,
    "losses": _OWN_LOSS,
    "core": "The training loop cannot be replaced.",
}


class _Package(ModuleType):
    """One of YOLOX's packages. Each of its `modules` is the package itself under another name."""

    def __init__(self, name: str, contents: Mapping[str, Any], modules: str = "") -> None:
        super().__init__(name)
        vars(self).update(contents, __all__=list(contents), **dict.fromkeys(modules.split(), self))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        close = get_close_matches(name, self.__all__, n=1, cutoff=0.85)
        remedy = f"Did you mean {close[0]}?" if close else f"It has: {', '.join(self.__all__)}."
        # An ImportError, so that a file's own fallback for a missing name still works.
        raise ImportError(f"{self.__name__}.{name} is not supported. {_REMEDIES.get(name, remedy)}")


def yolox_package(exp_names: Mapping[str, Any], presets: Mapping[str, type]) -> ModuleType:
    def taken(module: ModuleType, names: str) -> dict[str, Any]:
        return {name: getattr(module, name) for name in names.split()}

    files = {name.replace("-", "_"): preset for name, preset in presets.items()}
    default = {name: _Package(f"yolox.exp.default.{name}", {"Exp": preset}) for name, preset in files.items()}
    data = {
        **taken(datasets, "Dataset CacheDataset cache_read_img COCODataset VOCDetection get_yolox_datadir"),
        **taken(transforms, "TrainTransform ValTransform"),
        **taken(loaders, "MosaicDetection InfiniteSampler YoloBatchSampler DataLoader worker_init_reset_seed"),
        "COCO_CLASSES": COCO_CLASSES,
    }
    utils = taken(helpers, "freeze_module get_local_rank get_rank get_world_size is_main_process wait_for_the_master")
    packages = {
        "exp": (
            {**exp_names, "default": _Package("yolox.exp.default", default)},
            "base_exp yolox_base build",
        ),
        "models": (
            taken(models, " ".join(models.__all__)),
            "darknet network_blocks yolo_head yolo_pafpn yolox",
        ),
        "data": (
            data,
            "datasets datasets_wrapper coco coco_classes voc mosaicdetection data_augment dataloading samplers",
        ),
        "evaluators": (taken(loaders, "COCOEvaluator VOCEvaluator"), "coco_evaluator voc_evaluator"),
        "utils": ({**utils, "LRScheduler": rate_schedule}, "dist lr_scheduler model_utils"),
    }
    return _Package("yolox", {name: _Package(f"yolox.{name}", *package) for name, package in packages.items()})
