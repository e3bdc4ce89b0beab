"""Plotting an evaluation: precision against recall, F1 by score threshold, and the confusion matrix."""

import io
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from yolox_distill.atomic import write_whole
from yolox_distill.evaluators.metrics import SAME_OBJECT
from yolox_distill.evaluators.thresholds import RECALLS, ThresholdStudy, condensed, shown_threshold
from yolox_distill.inference.drawing import Fonts, check_picture_output, picture_mark

_NAMED_CURVES = 10  # matplotlib's colours
_MATRIX_CLASSES = 20
_LONGEST_NAME = 28
_FILE_NAMES = ("precision_recall.png", "f1.png", "confusion_matrix.png")
_DPI = 120


def check_plots(folder: Path, overwrite: bool) -> None:
    """Stops if the plots cannot be written, or would replace other pictures, such as another trainer's."""
    for name in _FILE_NAMES:
        check_picture_output(folder / name, "eval", overwrite)


def draw_plots(study: ThresholdStudy, folder: Path) -> list[Path]:
    fonts, files = Fonts(), [folder / name for name in _FILE_NAMES]
    folder.mkdir(parents=True, exist_ok=True)
    for figure, file in zip(
        (_precision_recall(study, fonts), _f1(study), _confusion(study, fonts)), files, strict=True
    ):
        save_figure(figure, file, exif=picture_mark("eval"))
    return files


def save_figure(figure: Figure, path: Path, dpi: int = _DPI, **options: Any) -> None:
    """Writes a PNG file, whole or not at all. `options` are those of Pillow's `save`."""
    encoded = io.BytesIO()
    figure.savefig(encoded, format="png", dpi=dpi, pil_kwargs=options)
    write_whole(path, encoded.getvalue())


def _precision_recall(study: ThresholdStudy, fonts: Fonts) -> Figure:
    figure = Figure(figsize=(9, 5.5), layout="constrained")
    axes = figure.subplots()
    envelopes = {label: 100 * curve.envelope() for label, curve in study.per_class.items()}
    by_boxes = sorted(envelopes, key=lambda label: -study.per_class[label].boxes)
    named, others = by_boxes[:_NAMED_CURVES], by_boxes[_NAMED_CURVES:]
    for label in named:
        axes.plot(100 * RECALLS, envelopes[label], label=f"{envelopes[label].mean():.1f}")
    for index, label in enumerate(others):
        legend = None if index else f"{len(others)} rarer classes"
        axes.plot(100 * RECALLS, envelopes[label], color="0.87", linewidth=0.6, zorder=1, label=legend)
    if envelopes:
        mean = np.mean(list(envelopes.values()), axis=0)
        axes.plot(100 * RECALLS, mean, color="black", linewidth=3, label=f"mean: {mean.mean():.1f}")
        # The names are written afterwards, since a legend drops one that starts with an underscore.
        for text, label in zip(figure.legend(loc="outside right upper", title="AP50").get_texts(), named, strict=False):
            name, font = _name(study, label, fonts)
            text.set(text=f"{name}: {text.get_text()}", fontproperties=font, parse_math=False)
    axes.set(xlabel="recall (%)", ylabel="precision (%)", xlim=(0, 100), ylim=(0, 102))
    axes.set_title(f"Precision and recall at IoU {SAME_OBJECT}")
    return figure


def _f1(study: ThresholdStudy) -> Figure:
    figure = Figure(figsize=(8, 5), layout="constrained")
    axes, curve = figure.subplots(), study.overall
    axes.plot(curve.thresholds, 100 * curve.precision, label="precision")
    axes.plot(curve.thresholds, 100 * curve.recall, label="recall")
    axes.plot(curve.thresholds, 100 * curve.f1, color="black", linewidth=3, label="F1")
    if best := curve.best():
        legend = f"best: {100 * best.f1:.1f} at {shown_threshold(best.threshold)}"
        axes.axvline(best.threshold, color="black", linestyle="--", linewidth=1, label=legend)
    axes.set(xlabel="score threshold", ylabel="%", xlim=(0, 1), ylim=(0, 102))
    axes.set_title(f"All classes together, at IoU {SAME_OBJECT}")
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right upper")
    return figure


def _confusion(study: ThresholdStudy, fonts: Fonts) -> Figure:
    named, others, counts = condensed(study.confusion, len(study.classes), _MATRIX_CLASSES)
    shares = counts / counts.sum(axis=1, keepdims=True).clip(min=1)

    side = 4 + 0.3 * len(counts)
    figure = Figure(figsize=(side + 1.2, side), layout="constrained")
    axes = figure.subplots()
    figure.colorbar(axes.imshow(100 * shares, cmap="Blues", vmin=0, vmax=100), label="% of the row", shrink=0.7)
    for row, column in np.argwhere(counts):
        colour = "white" if shares[row, column] > 0.55 else "black"
        axes.text(column, row, str(counts[row, column]), color=colour, ha="center", va="center", fontsize=9)
    names = [_name(study, label, fonts) for label in named]
    titles = [text for text, _ in names] + [f"{others} others"] * bool(others)
    for axis, last in ((axes.xaxis, "(missed)"), (axes.yaxis, "(no object)")):
        axis.set_ticks(range(len(counts)), [*titles, last], parse_math=False)
        for tick, (_, font) in zip(axis.get_ticklabels(), names, strict=False):
            tick.set_fontproperties(font)
    axes.tick_params(axis="x", labelrotation=90)
    axes.set(xlabel="detected as", ylabel="labelled as")
    axes.set_title(f"Scores from {shown_threshold(study.confusion_threshold)}, at IoU {SAME_OBJECT}")
    return figure


def _name(study: ThresholdStudy, label: int, fonts: Fonts) -> tuple[str, Path]:
    """Returns a class's name as it can be drawn, and its font."""
    name = study.classes[label]
    return fonts.drawable(name if len(name) <= _LONGEST_NAME else f"{name[: _LONGEST_NAME - 1]}…", label)
