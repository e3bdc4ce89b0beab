import torch
import torch.distributed as dist
import yolox.data
from yolox.exp import Exp as MyExp


class Exp(MyExp):
    def __init__(self):
        super().__init__()
        self.num_classes, self.depth, self.width = 3, 0.33, 0.0625
        self.input_size = self.test_size = (64, 64)
        self.max_epoch, self.multiscale_range, self.data_num_workers = 2, 0, 0

    def voc(self, listing, size, preproc, **more):
        folder = f"{yolox.data.get_yolox_datadir()}/VOCdevkit"
        return yolox.data.VOCDetection(folder, [("2007", listing)], img_size=size, preproc=preproc, **more)

    def get_data_loader(self, batch_size, is_distributed, no_aug=False, cache_img=False):
        from yolox.data import (
            DataLoader,
            InfiniteSampler,
            MosaicDetection,
            TrainTransform,
            YoloBatchSampler,
            worker_init_reset_seed,
        )
        from yolox.utils import get_local_rank, wait_for_the_master

        with wait_for_the_master(get_local_rank()):
            images = self.voc("learn", self.input_size, TrainTransform(max_labels=50), cache=cache_img)
        self.dataset = MosaicDetection(
            images,
            mosaic=not no_aug,
            img_size=self.input_size,
            preproc=TrainTransform(max_labels=120, flip_prob=0.25, hsv_prob=self.hsv_prob),
            degrees=3.0,
            translate=self.translate,
            mosaic_scale=self.mosaic_scale,
            shear=self.shear,
            perspective=self.perspective,
            enable_mixup=False,
        )
        if is_distributed:
            batch_size //= dist.get_world_size()
        order = InfiniteSampler(len(self.dataset), seed=self.seed or 0)
        return DataLoader(
            self.dataset,
            num_workers=self.data_num_workers,
            pin_memory=True,
            batch_sampler=YoloBatchSampler(sampler=order, batch_size=batch_size, drop_last=False, mosaic=not no_aug),
            worker_init_fn=worker_init_reset_seed,
        )

    def get_eval_loader(self, batch_size, is_distributed, testdev=False, legacy=False):
        images = self.voc("check", self.test_size, yolox.data.ValTransform(legacy=legacy))
        in_order = torch.utils.data.SequentialSampler(images)
        return torch.utils.data.DataLoader(images, batch_size=batch_size, sampler=in_order)

    def get_evaluator(self, batch_size, is_distributed, testdev=False, legacy=False):
        from yolox.evaluators import VOCEvaluator

        return VOCEvaluator(
            dataloader=self.get_eval_loader(batch_size, is_distributed, testdev, legacy),
            img_size=self.test_size,
            confthre=0.002,
            nmsthre=self.nmsthre,
            num_classes=self.num_classes,
        )
