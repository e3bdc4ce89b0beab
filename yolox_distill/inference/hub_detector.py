"""Object detectors from Hugging Face's transformers, such as DETR."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image

from yolox_distill.data.classes import COCO_CLASSES, class_name, distinct_names
from yolox_distill.data.loading.source import Size
from yolox_distill.errors import UserError, require
from yolox_distill.inference.detector import Detections, ImageLike, inside_image, to_bgr
from yolox_distill.inference.opening import fit_to_half
from yolox_distill.models.hub import fetching
from yolox_distill.precision import Precision
from yolox_distill.precision.pins import float32_function

PREFIX = "hf:"
_COCO_ID_COUNT = 91
# Boxes are shares of the image, and a step of bfloat16 is up to 1/256 of it: several pixels.
_BOX_HEADS = ("bbox_predictor", "bbox_embed")


class HubDetector:
    """A Hugging Face detector, called on a list of images. `name` is hf:OWNER/MODEL or hf:FOLDER.

    Images are scaled as the model's processor says, or else to `size`.
    """

    # Padding to a batch's largest image would make a result depend on its neighbours.
    batch_size = 1

    def __init__(self, name: str, precision: Precision, confidence: float, size: Size | None = None) -> None:
        self.name, self.precision, self.confidence = name, precision, confidence
        self.network, self._processor = _load(name)
        self.network.to(precision.device)
        self._scaling = {"size": _scaling(self._processor, size)} if size else {}
        kept = real_classes(self.network.config.id2label)
        self.classes = distinct_names(kept.values())
        self._indices = {label: index for index, label in enumerate(kept)}
        for path, module in self.network.named_modules():
            if isinstance(module, torch.nn.Linear) and any(head in path for head in _BOX_HEADS):
                float32_function(module)

    def __call__(self, images: Iterable[ImageLike]) -> list[Detections]:
        return [self._detect(Image.fromarray(to_bgr(image)[..., ::-1])) for image in images]

    @torch.no_grad()
    def _detect(self, image: Image.Image) -> Detections:
        inputs = self._processor(images=image, return_tensors="pt", **self._scaling).to(self.precision.device)
        output = self._run(inputs)
        if self.precision.is_half and not _is_finite(output):
            fit_to_half(self.network, inputs["pixel_values"], self.precision)
            output = self._run(inputs)
        if not _is_finite(output):
            raise UserError(f"The output of {self.name} is not finite in {self.precision.name}. Try another model.")
        (found,) = self._processor.post_process_object_detection(
            output, threshold=self.confidence, target_sizes=[(image.height, image.width)]
        )
        order = found["scores"].argsort(descending=True, stable=True)
        boxes, scores, ids = (found[key][order].cpu().numpy() for key in ("boxes", "scores", "labels"))
        labels = np.array([self._indices.get(label, -1) for label in ids.tolist()])
        return inside_image(boxes, scores, labels, (image.height, image.width), self.classes)

    def _run(self, inputs: Mapping[str, Any]) -> Any:
        with self.precision.autocast():
            output = self.network(**inputs)
        output.logits, output.pred_boxes = output.logits.float(), output.pred_boxes.float()
        return output


def real_classes(names: Mapping[int, str]) -> dict[int, str]:
    """Returns the class names by id, without the gaps in COCO's numbering: "N/A", or names that label no image."""
    named = {int(label): class_name(names[label]) for label in sorted(names, key=int)}
    if len(named) == _COCO_ID_COUNT and set(COCO_CLASSES) <= set(named.values()):
        return {label: name for label, name in named.items() if name in COCO_CLASSES}
    return {label: name for label, name in named.items() if name.upper() not in ("N/A", "")}


def _load(name: str) -> tuple[Any, Any]:
    transformers = require("transformers", "hf", f"The detector {name}")
    model = name.removeprefix(PREFIX)
    with fetching(name):
        config = transformers.AutoConfig.from_pretrained(model, trust_remote_code=False)
        if type(config) not in transformers.MODEL_FOR_OBJECT_DETECTION_MAPPING:
            raise UserError(
                f"{name} is not a detector with fixed classes. Name one, such as hf:facebook/detr-resnet-50."
            )
        network, report = transformers.AutoModelForObjectDetection.from_pretrained(
            model, use_safetensors=True, trust_remote_code=False, dtype=torch.float32, output_loading_info=True
        )
        processor = transformers.AutoImageProcessor.from_pretrained(model, trust_remote_code=False)
    # transformers would leave them random.
    if missing := sorted(report["missing_keys"]):
        raise UserError(f"{name} has no weights for {missing[0]}. Name a model that was trained to detect.")
    return network.eval(), processor


def _scaling(processor: Any, size: Size) -> dict[str, int]:
    """Returns the processor's `size` argument, which stretches images only for a model that was trained so."""
    keys = ("height", "width") if processor.size.get("height") else ("max_height", "max_width")
    return dict(zip(keys, size, strict=True))


def _is_finite(output: Any) -> bool:
    return bool(output.logits.isfinite().all() and output.pred_boxes.isfinite().all())
