import torch
from attributes_only import Exp as Sibling


class Exp(Sibling):
    def get_model(self, sublinear=False):
        from yolox.utils import freeze_module

        if "model" not in self.__dict__:
            from yolox.models import YOLOPAFPN, YOLOX, YOLOXHead

            shared = {"in_channels": [256, 512, 1024], "act": self.act, "depthwise": True}
            self.model = YOLOX(
                YOLOPAFPN(self.depth, self.width, **shared), YOLOXHead(self.num_classes, self.width, **shared)
            )
        self.model.head.initialize_biases(0.01)
        freeze_module(self.model.backbone.backbone)
        return self.model.train()

    def get_optimizer(self, batch_size):
        if "optimizer" not in self.__dict__:
            self.optimizer = torch.optim.Adam(self.model.parameters(), lr=self.warmup_lr)
        return self.optimizer

    def get_lr_scheduler(self, lr, iters_per_epoch):
        from yolox.utils import LRScheduler

        return LRScheduler("multistep", lr, iters_per_epoch, self.max_epoch, milestones=[1], gamma=0.5)
