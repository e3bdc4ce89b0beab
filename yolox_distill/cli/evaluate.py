"""The `eval` command."""

import argparse
import json

from yolox_distill.cli import arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-c", "--ckpt", type=arguments.existing_file, required=True, metavar="FILE", help="the checkpoint"
    )
    add_scoring_arguments(parser)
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


def run(args: argparse.Namespace) -> None:
    from yolox_distill.workflows.evaluate import prepare_evaluation

    exp, precision = arguments.exp_from(args, required=False), arguments.precision_from(args)
    evaluation = prepare_evaluation(args.ckpt, exp, precision, args.split)
    scores = evaluation.scores()
    print(scores.report())
    if args.json:
        evaluator = evaluation.evaluator
        conditions = {
            "images": len(evaluator.annotations),
            "size": evaluator.size,
            "precision": precision.name,
        }
        args.json.write_text(json.dumps(scores.as_json() | conditions, indent=2) + "\n")
