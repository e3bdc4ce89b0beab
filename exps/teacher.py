"""A YOLOX-s teacher for a few hundred to a few thousand images. Copy this file and edit it.

python tools/train.py -f exps/teacher.py --fp16 --data PATH
"""

from yolox_distill.exp import Exp as BaseExp


class Exp(BaseExp):
    def __init__(self) -> None:
        super().__init__()
        self.depth, self.width = 0.33, 0.50
        self.pretrained = "yolox-s"  # a release or a file to start from; None trains from scratch

        self.data_dir = None  # or pass --data; the classes come from the data
        self.use_sample_data = True  # with neither, run on the generated sample

        self.input_size = (416, 416)  # height and width, multiples of 32
        self.test_size = None  # the same as input_size
        self.multiscale_range = 0  # ± steps of 32 px; pays in long runs only

        # Small batches at a high learning rate: a small dataset gives few steps, and clipping keeps them safe.
        self.batch_size = 8
        self.optimizer_name, self.weight_decay = "adamw", 0.05
        self.basic_lr_per_img = 0.01 / 8  # from scratch
        self.fine_tune_lr_per_img = 0.005 / 8  # from trained weights
        self.max_epoch = 60
        self.warmup_epochs = 1
        self.no_aug_epochs = 3
        self.ema_decay, self.ema_ramp_steps = 0.97, 50  # YOLOX's average would hardly start in so few steps

        # Milder than YOLOX's augmentation, which is too hard for a short run.
        self.mosaic_prob = 0.5
        self.mosaic_scale = (0.5, 1.5)
        self.enable_mixup = False
