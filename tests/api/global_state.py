"""What belongs to the program that uses the package."""

import gc
import hashlib
import logging
import multiprocessing
import os
import pickle
import random
import signal
import sys
import warnings

import cv2
import matplotlib
import numpy as np
import PIL.Image
import PIL.ImageFile
import torch
from loguru import logger


def snapshot():
    def digest(state):
        return hashlib.sha256(pickle.dumps(state)).hexdigest()

    cudnn = torch.backends.cudnn
    return {
        "loguru": (repr(logger), list(logger._core.activation_list)),
        "logging": (logging.root.level, list(logging.root.handlers)),
        "warnings": (list(warnings.filters), warnings.showwarning),
        "environment": dict(os.environ),
        "folder": os.getcwd(),  # noqa: PTH109
        "imports": (list(sys.path), sys.modules.get("yolox")),
        "streams": (sys.stdout, sys.stderr, sys.excepthook),
        "signals": (signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)),
        "collector": (gc.isenabled(), gc.get_freeze_count()),
        "children": multiprocessing.active_children(),
        "random": digest(random.getstate()),
        "numpy": (digest(np.random.get_state()), np.geterr(), np.get_printoptions()),
        "torch random": digest(torch.get_rng_state().tolist()),
        "torch threads": (torch.get_num_threads(), torch.get_num_interop_threads()),
        "torch modes": (torch.is_grad_enabled(), torch.get_default_dtype(), torch.is_autocast_enabled("cpu")),
        "torch flags": (cudnn.benchmark, cudnn.deterministic, torch.get_float32_matmul_precision()),
        "torch determinism": torch.are_deterministic_algorithms_enabled(),
        "torch safe globals": set(torch.serialization.get_safe_globals()),
        "cv2": (cv2.getNumThreads(), cv2.ocl.useOpenCL()),
        "pillow": (PIL.Image.MAX_IMAGE_PIXELS, PIL.ImageFile.LOAD_TRUNCATED_IMAGES),
        # dict's own view, since asking rcParams for the backend would choose one.
        "matplotlib": (repr(sorted(dict.items(matplotlib.rcParams))), "matplotlib.pyplot" in sys.modules),
    }


def changes_since(before):
    return {name: (before[name], now) for name, now in snapshot().items() if now != before[name]}
