import numpy as np
from yolox.data import CacheDataset
from yolox.data.datasets.datasets_wrapper import cache_read_img
from yolox.exp import Exp as MyExp


class Squares(CacheDataset):
    """One white square an image, in files of 64×128 that are read at half size."""

    def __init__(self, count, cache=False, ground=0):
        super().__init__((64, 64), num_imgs=count, cache=cache)
        self.count, self.ground = count, ground

    def __len__(self):
        return self.count

    def load_anno(self, index):
        return np.array([[4 + 8 * index, 8, 20 + 8 * index, 24, index % 2]], dtype=float)

    @cache_read_img(use_cache=True)
    def read_img(self, index):
        from yolox.utils import get_rank

        image = np.full((32, 64, 3), self.ground + get_rank(), np.uint8)
        image[8:24, 4 + 8 * index : 20 + 8 * index] = 255
        return image

    def pull_item(self, index):
        return self.read_img(index), self.load_anno(index), (64, 128), np.array([index])

    @CacheDataset.mosaic_getitem
    def __getitem__(self, index):
        from yolox.data import TrainTransform

        image, boxes, size, number = self.pull_item(index)
        return *TrainTransform(hsv_prob=0)(image, boxes, self.input_dim), size, number


class Exp(MyExp):
    def __init__(self):
        super().__init__()
        self.num_classes, self.depth, self.width = 2, 0.33, 0.0625
        self.input_size = self.test_size = (64, 64)
        self.max_epoch, self.multiscale_range, self.data_num_workers = 2, 0, 0

    def get_dataset(self, cache=False, cache_type="ram"):
        return Squares(4, cache)

    def get_eval_dataset(self, **kwargs):
        return Squares(3, ground=60)
