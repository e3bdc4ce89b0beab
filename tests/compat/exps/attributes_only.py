import os
from pathlib import Path

from yolox.exp import Exp as MyExp


class Exp(MyExp):
    def __init__(self):
        super().__init__()
        self.depth, self.width, self.act = 0.33, 0.0625, "lrelu"
        self.exp_name = Path(__file__).stem
        self.num_classes = 4
        self.data_dir = os.environ["SHAPES"]
        self.train_ann = "instances_train2017.json"
        self.val_ann = "instances_val2017.json"
        self.test_ann = "instances_test2017.json"
        self.data_num_workers = 0
        self.input_size = self.test_size = (64, 64)
        self.random_size = (2, 3)
        self.perspective = 0.0
        self.mosaic_scale = (0.5, 1.5)
        self.max_epoch, self.warmup_epochs, self.no_aug_epochs = 2, 0, 1
        self.scheduler = "warmcos"
        self.save_history_ckpt = False
        self.project_owner = "me"
