"""The base classes and decorators that users' own YOLOX datasets are written with."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch

from yolox_distill.data.source import Size


class Dataset(torch.utils.data.Dataset[Any]):
    def __init__(self, input_dimension: Size, mosaic: bool = True) -> None:
        self.input_dim = (input_dimension[0], input_dimension[1])
        self.enable_mosaic = mosaic

    @staticmethod
    def mosaic_getitem(getitem: Callable[[Any, int], Any]) -> Callable[[Any, Any], Any]:
        """Lets `__getitem__` take the (mosaic, index) pairs of YoloBatchSampler."""

        @wraps(getitem)
        def taking_pairs(self: "Dataset", key: Any) -> Any:
            if isinstance(key, tuple):
                self.enable_mosaic, key = key
            return getitem(self, key)

        return taking_pairs

    resize_getitem = mosaic_getitem  # its name in older files


class CacheDataset(Dataset):
    """The run does the caching, so the arguments that locate YOLOX's cache files have no use."""

    def __init__(
        self,
        input_dimension: Size,
        num_imgs: int | None = None,
        data_dir: str | None = None,
        cache_dir_name: str | None = None,
        path_filename: object = None,
        cache: bool = False,
        cache_type: str = "ram",
    ) -> None:
        super().__init__(input_dimension)
        self.cache, self.cache_type = cache, cache_type


def cache_read_img(use_cache: bool = True) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def decorate(read_img: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(read_img)
        def uncached(self: object, index: int, use_cache: bool = use_cache) -> Any:
            return read_img(self, index)

        return uncached

    return decorate
