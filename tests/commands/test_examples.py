from pathlib import Path

import pytest

from tests.support.commands import command, scored, write_devkit
from tests.support.scene import CLASSES, TRAIN, VAL, draw_all, write
from yolox_distill.checkpoint.contents import load_checkpoint

EXAMPLES = Path(__file__).parents[2] / "exps" / "example"
TINY = "width 0.0625 input_size 64 test_size 64 random_size 2,2 max_epoch 1 data_num_workers 0"


def write_csv(folder):
    for split, pictures in (("train", TRAIN), ("val", VAL)):
        draw_all(folder / "csv", pictures)
        rows = [",".join(map(str, [f"{p.stem}.jpg", *box, name])) for p in pictures for name, *box in p.objects]
        write(folder / "csv" / f"{split}.csv", "\n".join(["image,x1,y1,x2,y2,label", *rows]))
    return folder / "csv"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "write_data", "metric"),
    [("csv_dataset", write_csv, "coco"), ("voc", write_devkit, "voc07"), ("custom_layer", write_devkit, "coco")],
)
def test_an_example_trains_and_evaluates(name, write_data, metric, tmp_path):
    words = ["-f", EXAMPLES / f"{name}.py", "--data", write_data(tmp_path), "-b", 4, *TINY.split()]
    assert command("train", *words, "--device", "cpu", "output_dir", tmp_path) == 0
    best = load_checkpoint(tmp_path / name / "best_ckpt.pth")
    scores = scored(tmp_path, *words, "-c", best.path)
    assert (best.info.classes, scores["images"], scores["metric"]) == (CLASSES, 2, metric)
    custom = any(".gate." in tensor for tensor in best.weights)
    assert custom == (best.info.architecture is None) == (name == "custom_layer")
