"""Choosing the device, and refusing a GPU that torch cannot compute on."""

import torch

from yolox_distill.errors import UserError, first_line

DEVICE_TYPES = ("cpu", "cuda")


def has_gpu() -> bool:
    """Returns whether there is a GPU, be it usable or not.

    `device_count` asks the driver and `is_available` CUDA's runtime, so they disagree where the driver is too old.
    """
    return torch.cuda.device_count() > 0 or torch.cuda.is_available()


def choose_device(name: str | None) -> torch.device:
    """Returns the device that --device names: cpu, cuda or cuda:N; by default a GPU, if there is one."""
    if name is None:
        name = "cuda" if has_gpu() else "cpu"
    kind, _, index = (f"cuda:{name}" if name.isdecimal() else name).partition(":")
    if kind not in DEVICE_TYPES or (index and not index.isdecimal()):
        raise UserError(f"--device {name} is not a device that we run on. Use cpu, cuda or cuda:N.")
    if kind == "cpu":
        return torch.device("cpu")
    if int(index or 0) >= torch.cuda.device_count():
        raise UserError(
            f"--device {name} is not there: torch {torch.__version__} sees {torch.cuda.device_count()} GPUs. "
            "Check the driver and CUDA_VISIBLE_DEVICES, or pass --device cpu."
        )
    device = torch.device("cuda", int(index or 0))
    _check_usable(device)
    return device


def _check_usable(device: torch.device) -> None:
    build = f"torch {torch.__version__} (CUDA {torch.version.cuda})"
    try:
        torch.cuda.init()
    except RuntimeError as error:
        raise UserError(
            f"The driver lists a GPU, but {build} cannot start on it: {_first_sentence(error)}. Update the driver, "
            "install a torch built for the CUDA version that nvidia-smi shows, or pass --device cpu."
        ) from error
    try:
        _run_a_kernel(device)
    except RuntimeError as error:
        gpu, (major, minor) = torch.cuda.get_device_name(device), torch.cuda.get_device_capability(device)
        remedy = (
            f"It is sm_{major}{minor}, and this torch is built for {', '.join(torch.cuda.get_arch_list())}. "
            "Install one that is built for it"
            if "no kernel image" in str(error)
            else "See in nvidia-smi what holds it, choose another with CUDA_VISIBLE_DEVICES"
        )
        raise UserError(
            f"{build} cannot compute on {device}, a {gpu}: {_first_sentence(error)}. {remedy}, or pass --device cpu."
        ) from error


def _run_a_kernel(device: torch.device) -> None:
    torch.ones(1, device=device).add(1).item()


def _first_sentence(error: Exception) -> str:
    return first_line(error).partition(". ")[0]
