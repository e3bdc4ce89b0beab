"""Sets training on crops against training on whole images, and tiles against a whole-image pass.

Run benchmarks/wide_set.py first. Times are this process's CPU time, with the loader and validation in it.
A run that the output folder already holds is not trained again.
"""

import argparse
import json
import time
from pathlib import Path
from statistics import mean

import torch
from loguru import logger
from measuring import REPOSITORY, assets, hardware

import yolox_distill as yd
from yolox_distill.data.dataset import open_dataset
from yolox_distill.data.loading.crops import suitable_crop
from yolox_distill.data.loading.source import Size
from yolox_distill.text import table


def trained(args: argparse.Namespace, crop: Size | None, epochs: int, seed: int) -> tuple[Path, float]:
    """Returns the best checkpoint of a run of the starter student, and the seconds that it took."""
    name = "{}x{}_{}_{}_{}".format(*args.size, "{}x{}".format(*crop) if crop else "whole", epochs, seed)
    record = args.output / name / "seconds.json"
    if not record.exists():
        start = time.process_time()
        yd.train(
            REPOSITORY / "exps/student.py",
            data=args.data,
            pretrained=str(assets() / "weights/yolox_nano_coco.pth"),
            input_size=tuple(args.size),
            crop_size=crop,
            max_epoch=epochs,
            seed=seed,
            device="cpu",
            data_num_workers=0,
            output_dir=args.output,
            exp_name=name,
        )
        record.write_text(json.dumps(time.process_time() - start))
    return args.output / name / "best_ckpt.pth", json.loads(record.read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="PATH")
    parser.add_argument("--size", type=int, nargs=2, default=(384, 640), help="of a whole image")
    parser.add_argument("--crop", type=int, nargs=2, help="default: what suits the data")
    parser.add_argument("--tile", type=int, nargs=2, help="default: the crop")
    parser.add_argument("--epochs", type=int, default=10, help="on whole images")
    parser.add_argument("--crop-epochs", type=int, default=20)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--split", default="test")
    parser.add_argument("--output", type=Path, default=Path("YOLOX_outputs/crops"), metavar="FOLDER")
    args = parser.parse_args()
    logger.remove()
    torch.set_num_threads(1)
    crop = args.crop or suitable_crop(open_dataset(args.data).split("train"), args.size)
    if crop is None:
        raise SystemExit("Crops do not suit this data at this size. Name one with --crop, or raise --size.")
    crop, tile, rows = tuple(crop), tuple(args.tile or crop), []
    kinds = (("whole images", None, args.epochs), ("crops of {}x{}".format(*crop), crop, args.crop_epochs))
    for name, own_crop, epochs in kinds:
        runs = [trained(args, own_crop, epochs, seed) for seed in range(args.seeds)]
        row = [name, str(epochs), f"{mean(seconds for _, seconds in runs):.0f}"]
        for keywords in ({}, {"tile_size": tile}):
            aps = [100 * yd.evaluate(file, data=args.data, split=args.split, **keywords).ap for file, _ in runs]
            row.append(f"{mean(aps):.1f} ({min(aps):.1f} to {max(aps):.1f})")
        rows.append(row)
    print("{}\nAP on {} at {}x{} px, over {} seeds".format(hardware(), args.split, *args.size, args.seeds))
    print(table(["trained on", "epochs", "CPU seconds", "whole image", "tiles of {}x{}".format(*tile)], rows))


if __name__ == "__main__":
    main()
