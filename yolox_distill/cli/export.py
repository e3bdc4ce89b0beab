"""The `export` command."""

import argparse

from yolox_distill.cli import arguments
from yolox_distill.workflows.export_options import CONFIDENCE, MAX_DETECTIONS, NMS_IOU, ExportOptions, output_format


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "-c",
        "--ckpt",
        type=arguments.weights_file,
        required=True,
        metavar="FILE",
        help="a checkpoint, or a release such as yolox-s",
    )
    add(
        "--output",
        "--output-name",
        type=arguments.output_file,
        required=True,
        metavar="FILE",
        help="ending in .onnx, .pt2, .pth or .safetensors",
    )
    add("--tsize", dest="test_size", metavar="N", help="the input size, N or H,W (default: the checkpoint's)")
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
    add("--legacy", action="store_true", help="it expects normalised RGB, as before August 2021")
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument(
        "-f", "--exp_file", "--exp-file", type=arguments.existing_file, metavar="FILE", help="a custom network's Exp"
    )
    choice.add_argument("-n", "--name", help="a YOLOX recipe, for a checkpoint that does not record its size")
    add(
        "--data",
        dest="data_dir",
        type=arguments.existing_path,
        metavar="PATH",
        help="a dataset, to name nameless classes and to compare the export on",
    )
    add("overrides", nargs="*", metavar="KEY VALUE", help="Exp settings to change, as in: class_names cat,dog")


def run(args: argparse.Namespace) -> None:
    options = ExportOptions(
        args.decode, args.with_nms, args.conf, args.nms, args.max_detections, args.fp16, args.legacy
    )
    output_format(args.output, options)
    from yolox_distill.workflows.export import export

    export(args.ckpt, args.output, arguments.exp_from(args, required=False), options)
