"""The table of targets: what each runtime or NPU wants of a file. It imports no torch, since flags are made of it."""

from dataclasses import dataclass, replace
from typing import Literal

TargetName = Literal["cpu", "openvino", "tensorrt", "rknn", "hailo", "tflite", "ethos-u"]


@dataclass(frozen=True)
class Target:
    """Where a file will run. A field that is None leaves the choice to the flags."""

    name: TargetName
    suffix: str = ".onnx"
    layout: Literal["levels", "branches"] | None = None
    batch_size: int | None = None
    opset: int | None = None
    colour_order: Literal["BGR", "RGB"] = "BGR"
    merged_stem: bool = True  # one 6×6 convolution in place of the slicing and a 3×3 one
    pool_size: Literal[3, 5] = 5  # of the stacked pools that make up the 5×5, 9×9 and 13×13 ones
    # With "toolchain", the file is float and the target's own converter quantises it.
    int8: Literal["optional", "always", "toolchain"] = "optional"
    symmetric: bool = False  # int8 activations have the zero point 0
    # How the converter rounds a filter, which is then done beforehand. None where it corrects the errors by itself.
    weight_rounding: Literal["symmetric", "asymmetric"] | None = None
    has_build_folder: bool = False  # with calibration images, and a script for the toolchain
    runs_in_onnxruntime: bool = False  # so that its time there means something
    activation: Literal["relu"] | None = None  # the one to train with

    @property
    def dimensions(self) -> Literal["NCHW", "NHWC"]:
        return "NHWC" if self.suffix == ".tflite" else "NCHW"

    @property
    def quantises_by_converter(self) -> bool:
        """Whether int8 comes from the converter of the target's maker, which is given a float network."""
        return self.int8 == "toolchain" or self.suffix == ".tflite"


_TFLITE = Target("tflite", ".tflite", "branches", batch_size=1, weight_rounding="symmetric", activation="relu")
_NPU = Target("hailo", layout="branches", batch_size=1, opset=11, int8="toolchain", activation="relu")
TARGETS: dict[str, Target] = {
    target.name: target
    for target in (
        Target("cpu", merged_stem=False, runs_in_onnxruntime=True),
        Target("openvino", activation="relu"),
        Target("tensorrt", opset=13, symmetric=True),
        # Rockchip's demos pass RGB from 0 to 255, and its own export of YOLOX pools by 3×3.
        replace(
            _NPU,
            name="rknn",
            layout="levels",
            opset=12,
            colour_order="RGB",
            pool_size=3,
            weight_rounding="asymmetric",
            has_build_folder=True,
        ),
        _NPU,
        _TFLITE,
        replace(_TFLITE, name="ethos-u", int8="always"),
    )
}
