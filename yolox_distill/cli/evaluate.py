"""The `eval` command."""

import argparse
import json

from loguru import logger

from yolox_distill.cli import arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-c", "--ckpt", type=arguments.existing_file, required=True, metavar="FILE", help="the checkpoint"
    )
    add_scoring_arguments(parser)
    parser.add_argument("--legacy", action="store_true", help="it expects normalised RGB, as before August 2021")
    parser.add_argument(
        "--json", type=arguments.output_file, metavar="FILE", help="write the figures here, as fractions"
    )


def add_scoring_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_exp_arguments(parser)
    arguments.add_precision_arguments(parser)
    add = parser.add_argument
    add("--split", help="train, val or test (default: the one that training validates on)")
    add("--tsize", dest="test_size", metavar="N", help="the input size, N or H,W (default: the checkpoint's)")
    add("--conf", dest="test_conf", metavar="C", help="the score threshold (default: 0.01)")
    add("--nms", dest="nmsthre", metavar="T", help="the IoU threshold of NMS (default: 0.65)")
    add("--metric", choices=("coco", "voc07", "voc"), help="COCO's AP (default), VOC 2007's, or VOC's over all points")


def run(args: argparse.Namespace) -> None:
    from yolox_distill.evaluators.scores import NEAR_ZERO_AP
    from yolox_distill.workflows.evaluate import prepare_evaluation

    exp, precision = arguments.exp_from(args, required=False), arguments.precision_from(args)
    evaluation = prepare_evaluation(args.ckpt, exp, precision, args.split, legacy=args.legacy)
    scores = evaluation.scores()
    print(scores.report())
    if scores.ap < NEAR_ZERO_AP:
        logger.warning(
            "The AP is near zero. If the network is well trained, check --tsize, its activation (act, with -f or -n) "
            "and the order of its classes (class_names). Weights from before August 2021 need --legacy."
        )
    if args.json:
        evaluator = evaluation.evaluator
        conditions = {
            "images": len(evaluator.annotations),
            "size": evaluator.size,
            "metric": evaluator.metric,
            "precision": precision.name,
        }
        args.json.write_text(json.dumps(scores.as_json() | conditions, indent=2) + "\n")
