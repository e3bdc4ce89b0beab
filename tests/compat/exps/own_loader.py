import torch
from own_dataset import Exp as Sibling
from yolox.data import DataLoader, MosaicDetection, TrainTransform, YoloBatchSampler


class Exp(Sibling):
    with_mosaic = False

    def get_data_loader(self, batch_size, is_distributed, no_aug=False):
        dataset = self.get_dataset()
        if self.with_mosaic:
            dataset = MosaicDetection(dataset, self.input_size, preproc=TrainTransform(hsv_prob=0))
        weighted = torch.utils.data.WeightedRandomSampler([1, 1, 2, 4], num_samples=4)
        return DataLoader(dataset, batch_sampler=YoloBatchSampler(weighted, batch_size, False, mosaic=not no_aug))
