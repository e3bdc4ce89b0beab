"""The `yolox` package as Exp files see it."""

from collections.abc import Mapping
from difflib import get_close_matches
from types import ModuleType
from typing import Any, NoReturn

from yolox_distill import models
from yolox_distill.compat import datasets, loaders, utils
from yolox_distill.data.classes import COCO_CLASSES
from yolox_distill.errors import UserError
from yolox_distill.training.schedule import LRScheduler

_OWN_LOSS = "The detection loss is fixed; add terms with get_distill_losses()."
_REMEDIES = {
    "MOTDataset": "Tracking data is not read; for its boxes alone, use COCODataset.",
    "VOC_CLASSES": "The classes come from the data; to fix their order, set class_names.",
    "voc_classes": "The classes come from the data; to fix their order, set class_names.",
    "IOUloss": _OWN_LOSS,
    "losses": _OWN_LOSS,
    "core": "The training loop cannot be replaced.",
}


class Unsupported:
    """Stands in for a name of YOLOX's that we lack. Many files import more than they use, so only a use fails."""

    _name: str
    _remedy: str

    def __init__(self, name: str, remedy: str) -> None:
        vars(self).update(_name=name, _remedy=_REMEDIES.get(name.rpartition(".")[2], remedy))

    def __repr__(self) -> str:
        return f"{self._name} is not supported. {self._remedy}"

    def __getattr__(self, name: str) -> "Unsupported":
        if name.startswith("_"):
            raise AttributeError(name)
        return Unsupported(f"{self._name}.{name}", self._remedy)

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise UserError(repr(self))

    # Calling, subclassing, isinstance, patching, and reading it as a list or a flag.
    __call__ = __mro_entries__ = __instancecheck__ = __subclasscheck__ = __setattr__ = _refuse
    __iter__ = __len__ = __getitem__ = __bool__ = _refuse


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
        return Unsupported(f"{self.__name__}.{name}", remedy)


def yolox_package(exp_names: Mapping[str, Any], presets: Mapping[str, type]) -> ModuleType:
    """Returns the module that `import yolox` gives in an Exp file. `exp_names` are the contents of `yolox.exp`."""

    def taken(module: ModuleType, names: str) -> dict[str, Any]:
        return {name: getattr(module, name) for name in names.split()}

    files = {name.replace("-", "_"): preset for name, preset in presets.items()}
    default = {name: _Package(f"yolox.exp.default.{name}", {"Exp": preset}) for name, preset in files.items()}
    data = {
        **taken(datasets, "Dataset CacheDataset cache_read_img COCODataset VOCDetection get_yolox_datadir"),
        **taken(loaders, "TrainTransform ValTransform"),
        **taken(loaders, "MosaicDetection InfiniteSampler YoloBatchSampler DataLoader worker_init_reset_seed"),
        "COCO_CLASSES": COCO_CLASSES,
    }
    helpers = taken(utils, "freeze_module get_local_rank get_rank get_world_size is_main_process wait_for_the_master")
    helpers |= taken(utils, "adjust_box_anns bboxes_iou cxcywh2xyxy filter_box matrix_iou postprocess")
    helpers |= taken(utils, "xyxy2cxcywh xyxy2xywh")
    packages = {
        "exp": ({**exp_names, "default": _Package("yolox.exp.default", default)}, "base_exp yolox_base build"),
        "models": (
            taken(models, " ".join(models.__all__)),
            "darknet network_blocks yolo_fpn yolo_head yolo_pafpn yolox",
        ),
        "data": (
            data,
            "datasets datasets_wrapper coco coco_classes voc mosaicdetection data_augment dataloading samplers",
        ),
        "evaluators": (taken(loaders, "COCOEvaluator VOCEvaluator"), "coco_evaluator voc_evaluator"),
        "utils": ({**helpers, "LRScheduler": LRScheduler}, "boxes dist lr_scheduler model_utils"),
    }
    return _Package("yolox", {name: _Package(f"yolox.{name}", *package) for name, package in packages.items()})
