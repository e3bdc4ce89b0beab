"""What a command is told besides its Exp. Each field is at once a flag and a keyword of the Python API."""

# ruff: noqa: RUF009 (`flag` returns a dataclass field)

from collections.abc import Sequence
from dataclasses import Field, dataclass, field, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from yolox_distill.errors import UserError
from yolox_distill.exporting import NEWEST_OPSET, OLDEST_INT8_OPSET, OLDEST_OPSET
from yolox_distill.exporting.budget import Budget
from yolox_distill.exporting.targets import TARGETS, Target, TargetName
from yolox_distill.inference import CONFIDENCE, NMS_IOU, RECONNECT_SECONDS

if TYPE_CHECKING:
    from yolox_distill.precision import Precision

OneOrMore = str | Path | Sequence[str | Path]
Texts = tuple[str, ...]
MAX_DETECTIONS = 100
LABELS_FILE = Path("model_labels.json")
_LEGACY = "the given weights expect normalised RGB, as before August 2021"
_ACROSS_CLASSES = "let boxes of different classes suppress each other"


def flag(default: Any, help: str, *names: str, path: str | None = None) -> Any:
    """Declares a field as a flag, which is named after the field unless `names` are given.

    The field's type says how it is parsed: a whole number counts from 1, and `OneOrMore` and `Texts` may be repeated.
    `path` says what a path must lead to, as a key of `cli.arguments.PATH_CHECKS`.
    """
    return field(default=default, metadata={"help": help, "names": names, "path": path})


def declared_flags(options: Any) -> list[Field[Any]]:
    """Returns the fields of an options class that are flags and keywords."""
    return [one for one in fields(options) if one.metadata]


def is_hub_name(text: str) -> bool:
    return text.startswith(("timm:", "hf:"))


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    """How a network is run."""

    device: str | None = flag(None, "cpu, cuda or cuda:N (default: one GPU if there is one, else the CPU)")
    fp16: bool = flag(False, "mixed precision in float16")
    bf16: bool = flag(False, "mixed precision in bfloat16")
    legacy: bool = flag(False, _LEGACY)

    def precision(self) -> "Precision":
        from yolox_distill.precision import Precision

        return Precision.choose(self.device, fp16=self.fp16, bf16=self.bf16)


@dataclass(frozen=True, kw_only=True)
class OutputOptions:
    overwrite: bool = flag(False, "replace a file that lacks this command's mark, and number no default name")


@dataclass(frozen=True, kw_only=True)
class TrainOptions(ModelOptions):
    teacher: OneOrMore | None = flag(
        None, "a checkpoint, a release (yolox-l), timm:NAME or hf:NAME", "--teacher", "--T_model_file", path="model"
    )
    teacher_exp: OneOrMore | None = flag(
        None, "a custom teacher's Exp, in the checkpoints' order", "--teacher-exp", "--teacher_exp_file", path="file"
    )
    checkpoint: Path | None = flag(None, "weights to fine-tune, or a release", "-c", "--ckpt", path="weights")
    resume: bool = flag(False, "continue the run from its latest checkpoint, or from -c")
    allow_changes: bool = flag(False, "resume although the settings, teacher or data differ")
    cache: Literal["ram", "disk", "off"] | None = flag(
        None, "decode the images once (bare: ram; default: ram if they plainly fit)"
    )
    accumulate: int = flag(1, "run each batch in N parts, to save memory")
    compile: bool = flag(False, "torch.compile student and teacher")
    cuda_graph: bool = flag(False, "replay the step as a CUDA graph, on one GPU")
    int8: bool = flag(False, "adapt the float weights of -c to int8, taught by themselves unless --teacher is given")
    target: TargetName | None = flag(None, "where the student will run, which chooses its activation")
    tracker: Literal["tensorboard", "mlflow", "wandb"] = flag("tensorboard", "where the metrics go", "-l", "--logger")
    upload_pictures: bool = flag(False, "send the run's pictures, which show your images, to MLflow's server or wandb")
    # Not None in a comparison's baseline. It has no teacher, not even the Exp's, but validates as if it had these.
    withheld_teachers: tuple[str, ...] | None = None

    def __post_init__(self) -> None:
        if self.upload_pictures and self.tracker == "tensorboard":
            raise UserError("--upload-pictures is for --logger mlflow or wandb. TensorBoard has the pictures anyway.")

    @property
    def teachers(self) -> list[str]:
        return [str(name) for name in _listed(self.teacher)]

    @property
    def is_baseline(self) -> bool:
        return self.withheld_teachers is not None

    @property
    def teacher_exps(self) -> list[Path]:
        return [Path(file) for file in _listed(self.teacher_exp)]


@dataclass(frozen=True, kw_only=True)
class CompareOptions(TrainOptions):
    recipes: Texts = flag((), "distillation methods, as objectness,cwd=4 (default: the Exp's own)", "--distill")
    seeds: int = flag(3, "runs of each kind (default: 3)")
    split: str | None = flag(None, "where to score the checkpoints that val chose (default: test if there is one)")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.int8:
            raise UserError("compare trains float students. Leave --int8 off, and give it to train afterwards.")


@dataclass(frozen=True, kw_only=True)
class AutoOptions:
    budget: float | str | None = flag(None, "a latency (15 or 15ms), the input's longer side (320px), or 0.5gflops")
    target: TargetName = flag("cpu", "where the model will run (default: cpu, which is onnxruntime)")
    teacher: Path | None = flag(None, "a detector that you have trained on these classes", path="weights")
    time: float = flag(30.0, "the minutes that the whole command may take (default: 30)")
    threads: int = flag(1, "the runtime's threads on the device (default: 1)")
    device: str | None = flag(None, "where to train: cpu, cuda or cuda:N (default: one GPU if there is one)")
    fp16: bool = flag(False, "train in float16")
    bf16: bool = flag(False, "train in bfloat16")

    def __post_init__(self) -> None:
        if not 0 < self.time < float("inf"):
            raise UserError(f"--time is a number of minutes above 0, not {self.time:g}.")
        if self.budget is not None:
            Budget.parse(self.budget)

    @property
    def limit(self) -> Budget | None:
        return None if self.budget is None else Budget.parse(self.budget)

    @property
    def delivery(self) -> Target:
        """The target, with int8 wherever its maker's converter gives that."""
        target = TARGETS[self.target]
        is_open = target.quantises_by_converter and target.int8 == "optional"
        return replace(target, int8="always") if is_open else target

    def for_training(self) -> TrainOptions:
        """Returns the options of a run without a teacher, which validates as if it had the user's."""
        withheld = (str(self.teacher),) if self.teacher else ()
        return TrainOptions(device=self.device, fp16=self.fp16, bf16=self.bf16, withheld_teachers=withheld)


@dataclass(frozen=True, kw_only=True)
class ScoringOptions(OutputOptions, ModelOptions):
    split: str | None = flag(None, "train, val or test (default: val, else test, else what training holds out)")


@dataclass(frozen=True, kw_only=True)
class EvalOptions(ScoringOptions):
    best_f1: bool = flag(False, "add the score threshold with the best F1")
    plots: Path | None = flag(None, "draw precision-recall curves, F1 and a confusion matrix here", path="folder")
    latency: bool = flag(False, "add the network's time for one image", "--latency", "--speed")


@dataclass(frozen=True, kw_only=True)
class PredictOptions(OutputOptions, ModelOptions):
    output: Path | None = flag(
        None, "for the results (default: YOLOX_outputs/predict/<source>, numbered if that exists)", path="folder"
    )
    no_pictures: bool = flag(False, "write only the detections")
    no_tags: bool = flag(False, "draw the boxes without their names and scores")
    font: Path | None = flag(None, "a font for the class names", path="file")
    class_agnostic: bool = flag(False, _ACROSS_CLASSES)
    reconnect: float = flag(
        RECONNECT_SECONDS, f"seconds to wait for a lost camera or stream, or inf (default: {RECONNECT_SECONDS:g})"
    )
    insecure: bool = flag(False, "accept any certificate from an https:// or rtsps:// server")


@dataclass(frozen=True, kw_only=True)
class LabelOptions(ModelOptions):
    output: Path | None = flag(
        None,
        f"the COCO file (default: {LABELS_FILE}, numbered); CVAT wants annotations/instances_default.json",
        path="nested output",
    )
    overwrite: bool = flag(False, "replace that file if it exists")


@dataclass(frozen=True, kw_only=True)
class ExportOptions(OutputOptions):
    target: TargetName | None = flag(None, "where the file will run, which decides its form (default: cpu, or tflite)")
    decode: bool = flag(False, "give boxes as centre and size in pixels", "--decode", "--decode_in_inference")
    with_nms: bool = flag(False, "give finished detections: corners, score and class")
    confidence: float | None = flag(None, f"with --with-nms, the score threshold (default: {CONFIDENCE})", "--conf")
    nms_iou: float | None = flag(None, f"with --with-nms, the IoU threshold (default: {NMS_IOU})", "--nms")
    max_detections: int | None = flag(None, f"with --with-nms, the rows an image (default: {MAX_DETECTIONS})")
    class_agnostic: bool = flag(False, f"with --with-nms, {_ACROSS_CLASSES}")
    int8: bool = flag(False, "quantise to int8, calibrated on the training images of --data")
    opset: int | None = flag(None, f"ONNX's opset, from {OLDEST_OPSET} (default: {NEWEST_OPSET})", "-o", "--opset")
    batch_size: int | None = flag(None, "fix the number of images (default: any)", "-b", "--batch-size")
    fp16: bool = flag(False, "weights in float16; input and output stay float32")
    legacy: bool = flag(False, _LEGACY)

    def __post_init__(self) -> None:
        if not self.with_nms and (self.confidence, self.nms_iou, self.max_detections) != (None, None, None):
            raise UserError("--conf, --nms and --max-detections set the NMS inside the file. Add --with-nms.")
        if self.class_agnostic and not self.with_nms:
            raise UserError("--class-agnostic sets the NMS inside the file. Add --with-nms.")
        if self.int8 and self.fp16:
            raise UserError("A file has one precision. Choose --int8 or --fp16.")
        oldest = OLDEST_INT8_OPSET if self.int8 else OLDEST_OPSET
        if not oldest <= (self.opset or NEWEST_OPSET) <= NEWEST_OPSET:
            raise UserError(
                f"--opset must be from {oldest} to {NEWEST_OPSET}{' for int8' * self.int8}, not {self.opset}."
            )
        for name, share in (("--conf", self.confidence), ("--nms", self.nms_iou)):
            if not 0 <= (share or 0) <= 1:
                raise UserError(f"{name} must be from 0 to 1, not {share!r}.")
        if self.target:
            self._refuse_contradictions(TARGETS[self.target])

    def _refuse_contradictions(self, target: Target) -> None:
        gives = "gives the head's maps, which its NPUs need"
        for name, contradicts, decided in (
            ("--decode", self.decode and target.layout, gives),
            ("--with-nms", self.with_nms and target.layout, gives),
            ("--batch-size", _differ(self.batch_size, target.batch_size), f"takes batches of {target.batch_size}"),
            ("--opset", _differ(self.opset, target.opset), f"takes opset {target.opset}"),
            ("--int8", self.int8 and target.int8 == "toolchain", "takes a float file, which its toolchain quantises"),
            ("--fp16", self.fp16 and target.layout, "has no file in float16"),
        ):
            if contradicts:
                raise UserError(f"The target {target.name} {decided}. Leave {name} off.")

    def for_output(self, output: Path) -> "ExportOptions":
        """Returns the options with all that the target decides, which by default is the first of the file's ending."""
        ending = output.suffix.lower()
        target = TARGETS.get(self.target or "") or next((one for one in TARGETS.values() if one.suffix == ending), None)
        if target is None:
            return self
        if target.suffix != ending:
            raise UserError(f"The target {target.name} takes a {target.suffix} file. Give --output that ending.")
        return replace(
            self,
            target=target.name,
            int8=self.int8 or target.int8 == "always",
            opset=self.opset or target.opset,
            batch_size=self.batch_size or target.batch_size,
        )

    @property
    def runs_in_int8(self) -> bool:
        """Whether the file is quantised, by the export or afterwards by the target's toolchain."""
        return self.int8 or TARGETS[self.target or "cpu"].int8 != "optional"

    @property
    def onnx_flags(self) -> list[str]:
        """The given flags that only an ONNX file can follow, unless the target decides them."""
        given = {
            "--int8": self.int8 and not self.target,
            "--opset": self.opset not in (None, NEWEST_OPSET),
            "--batch-size": self.batch_size and not self.target,
        }
        return [name for name, value in given.items() if value]


@dataclass(frozen=True, kw_only=True)
class TimingOptions(OutputOptions):
    budget: float | None = flag(None, "the milliseconds that an image may take")
    threads: int = flag(1, "the runtime's threads (default: 1)")

    def __post_init__(self) -> None:
        if self.budget is not None and not 0 < self.budget < float("inf"):
            raise UserError(f"--budget is a time in milliseconds above 0, not {self.budget:g}.")


@dataclass(frozen=True, kw_only=True)
class ProfileOptions(OutputOptions):
    budget: str | None = flag(
        None, "find the largest inputs within a latency (15ms), a longer side (320px) or 0.5gflops"
    )
    threads: int = flag(1, "the runtime's threads (default: 1)")
    target: TargetName | None = flag(None, "time in this target's runtime (default: cpu, which is onnxruntime)")
    device: str = flag("cpu", "cpu (default), or cuda with onnxruntime-gpu")

    def __post_init__(self) -> None:
        if self.budget is not None:
            Budget.parse(self.budget)


def _differ(given: int | None, decided: int | None) -> bool:
    return bool(given and decided and given != decided)


def _listed(given: OneOrMore | None) -> Sequence[str | Path]:
    return [given] if isinstance(given, str | Path) else given or []
