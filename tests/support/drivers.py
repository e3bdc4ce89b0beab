"""Stand-ins for what torch learns from a GPU's driver."""

import torch

from yolox_distill.precision import devices

OLD_DRIVER = "The NVIDIA driver on your system is too old (found version 12020). Please update your GPU driver by"
NO_KERNEL = "CUDA error: no kernel image is available for execution on the device\nSearch for it in the docs."


def pretend_gpus(monkeypatch, count=1, *, start_fails=None, kernel_fails=None):
    """V100s, on which CUDA fails to start, or a kernel fails, with the given message."""

    def failing(message):
        def call(*_):
            if message:
                raise RuntimeError(message)

        return call

    answers = {
        "device_count": lambda: count,
        "is_available": lambda: not start_fails,
        "init": failing(start_fails),
        "device": lambda _: torch.no_grad(),
        "set_device": lambda _: None,
        "get_device_name": lambda *_: "Tesla V100",
        "get_device_capability": lambda *_: (7, 0),
        "get_arch_list": lambda: ["sm_75", "sm_90"],
        "is_bf16_supported": lambda including_emulation=True: including_emulation,
    }
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, answer)
    monkeypatch.setattr(devices, "_run_a_kernel", failing(kernel_fails))
