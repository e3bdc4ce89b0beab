"""The `eval` command."""

import argparse
import json
from pathlib import Path

from loguru import logger

from yolox_distill.cli import arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_checkpoint(parser, "a checkpoint, an ONNX file or a release such as yolox-s")
    add_scoring_arguments(parser)
    arguments.add_legacy(parser)
    parser.add_argument(
        "--json", type=arguments.output_file, metavar="FILE", help="write the figures here, as fractions"
    )
    parser.add_argument("--best-f1", action="store_true", help="add the score threshold with the best F1")
    parser.add_argument(
        "--plots",
        type=_output_folder,
        metavar="DIR",
        help="draw precision-recall curves, F1 and a confusion matrix here",
    )
    parser.add_argument("--latency", action="store_true", help="add the network's time for one image")


def _output_folder(text: str) -> Path:
    path = Path(text).expanduser()
    nearest = next(place for place in (path, *path.absolute().parents) if place.exists())
    if not nearest.is_dir():
        raise argparse.ArgumentTypeError(f"{nearest} is a file. Name a folder.")
    return path


def add_scoring_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_exp_arguments(parser)
    arguments.add_precision_arguments(parser)
    add = parser.add_argument
    add("--split", help="train, val or test (default: the one that training validates on)")
    arguments.add_test_size(parser, "checkpoint")
    add("--conf", dest="test_conf", metavar="C", help="the score threshold (default: 0.01)")
    add("--nms", dest="nmsthre", metavar="T", help="the IoU threshold of NMS (default: 0.65)")
    add("--metric", choices=("coco", "voc07", "voc"), help="COCO's AP (default), VOC 2007's, or VOC's over all points")


def run(args: argparse.Namespace) -> None:
    arguments.check_json_output(args)
    from yolox_distill.evaluators.scores import NEAR_ZERO_AP
    from yolox_distill.evaluators.thresholds import study_thresholds
    from yolox_distill.inference.latency import latency_ms
    from yolox_distill.workflows.evaluate import prepare_evaluation

    exp, precision = arguments.exp_from(args, required=False), arguments.precision_from(args)
    evaluation = prepare_evaluation(args.ckpt, exp, precision, args.split, legacy=args.legacy)
    evaluator = evaluation.evaluator
    if args.plots:
        args.plots.mkdir(parents=True, exist_ok=True)
    detections = evaluator.detect(evaluation.network, evaluation.precision)
    scores = evaluator.score(detections)
    print(scores.report())
    if scores.ap < NEAR_ZERO_AP:
        logger.warning(
            "The AP is near zero. If the network is well trained, check --tsize, its activation (act, with -f or -n) "
            "and the order of its classes (class_names). Weights from before August 2021 need --legacy."
        )
    figures = scores.as_json() | {
        "images": len(evaluator.annotations),
        "size": evaluator.size,
        "metric": evaluator.metric,
        "precision": evaluation.precision_name,
    }
    study = study_thresholds(evaluator.annotations, detections) if args.best_f1 or args.plots else None
    if study:
        print(f"\n{study.report()}")
        figures |= study.as_json()
    if args.latency:
        figures["latency_ms"] = latency_ms(evaluation.network, evaluator.size, evaluation.precision)
        print(f"\nOne image takes the network {figures['latency_ms']:.1f} ms, in {evaluation.runs_in}")
    if args.json:
        args.json.write_text(json.dumps(figures, indent=2) + "\n")
    if study and args.plots:
        from yolox_distill.evaluators.plots import draw_plots

        logger.info(f"Drew {', '.join(path.name for path in draw_plots(study, args.plots))} in {args.plots}")
