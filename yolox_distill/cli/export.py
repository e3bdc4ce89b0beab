"""The `export` command."""

import argparse

from yolox_distill.cli import arguments
from yolox_distill.export.formats import MAX_DETECTIONS, ExportOptions, output_format
from yolox_distill.inference.defaults import CONFIDENCE, NMS_IOU


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    arguments.add_checkpoint(parser, "a checkpoint, or a release such as yolox-s")
    add(
        "--output",
        "--output-name",
        type=arguments.output_file,
        required=True,
        metavar="FILE",
        help="ending in .onnx, .pt2, .pth or .safetensors",
    )
    arguments.add_test_size(parser, "checkpoint")
    add("--decode", "--decode_in_inference", action="store_true", help="give boxes as centre and size in pixels")
    add("--with-nms", action="store_true", help="give finished detections: corners, score and class")
    add("--conf", type=float, metavar="C", help=f"with --with-nms, the score threshold (default: {CONFIDENCE})")
    add("--nms", type=float, metavar="T", help=f"with --with-nms, the IoU threshold (default: {NMS_IOU})")
    add(
        "--max-detections",
        type=arguments.positive_int,
        metavar="N",
        help=f"with --with-nms, the rows an image (default: {MAX_DETECTIONS})",
    )
    add("--fp16", action="store_true", help="weights in float16; input and output stay float32")
    arguments.add_legacy(parser)
    arguments.add_exp_choice(
        parser, "a custom network's Exp", "a YOLOX recipe, for a checkpoint that does not record its size"
    )
    arguments.add_data(parser, "a dataset, to name nameless classes and to compare the export on")
    arguments.add_overrides(parser, "class_names cat,dog")


def run(args: argparse.Namespace) -> None:
    options = ExportOptions(
        args.decode, args.with_nms, args.conf, args.nms, args.max_detections, args.fp16, args.legacy
    )
    output_format(args.output, options)
    from yolox_distill.workflows.export import export

    export(args.ckpt, args.output, arguments.exp_from(args, required=False), options)
