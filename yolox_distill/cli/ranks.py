"""Joining the other processes of a run, and failing together with them."""

import json
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta

import torch
import torch.distributed as dist
from loguru import logger

from yolox_distill.distributed import World
from yolox_distill.errors import Interrupted, ReportedElsewhere, UserError
from yolox_distill.precision.devices import choose_device, has_gpu

# Others wait this long while rank 0 scores a large split or reads a large dataset.
_PATIENCE = timedelta(hours=1)
_FAREWELL_SECONDS = 5.0


def rank_device(requested: str | None) -> str:
    """Returns the device of this rank: the GPU of its number on this machine, or the CPU."""
    if requested not in (None, "cpu", "cuda"):
        raise UserError(
            f"--device {requested} names one device for several ranks. Choose GPUs with CUDA_VISIBLE_DEVICES."
        )
    if requested == "cpu" or (requested is None and not has_gpu()):
        return "cpu"
    local_size = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if local_size > torch.cuda.device_count():
        raise UserError(f"{local_size} ranks need a GPU each, and torch sees {torch.cuda.device_count()}. Lower -d.")
    return f"cuda:{os.environ.get('LOCAL_RANK', 0)}"


@contextmanager
def joined(
    url: str, backend: str | None, device: str | None, describe: Callable[[Exception], str | None]
) -> Iterator[World]:
    """Joins the ranks that torchrun's variables describe. The first rank to fail gives every machine its error."""
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    try:
        store, _, _ = next(dist.rendezvous(url, rank, size))
    except (dist.DistError, ValueError) as error:
        raise UserError(f"The ranks could not meet at {url}: {error}. Check the address and the port.") from error
    store.set_timeout(_PATIENCE)  # torch gives a process group's timeout only to a store that it makes itself.
    # torchrun's store outlives a restart of its workers.
    store = dist.PrefixStore(f"yolox_distill/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
    local_size = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    try:
        _start_groups(store, rank, size, backend, choose_device(rank_device(device)))
        hosts = dist.new_group(backend="gloo", timeout=_PATIENCE)
        world = World(rank, size, local_size, hosts, local_rank=int(os.environ.get("LOCAL_RANK", 0)) % local_size)
        yield world
        world.gather(None)  # No rank leaves while another still needs it.
    except Interrupted:
        raise
    except Exception as error:
        message = describe(error) or f"{type(error).__name__}: {error}"
        first_rank, message = _agree_on_failure(store, rank, size, message)
        if first_rank == rank:
            raise
        if rank % local_size == 0 and first_rank // local_size != rank // local_size:
            raise UserError(f"Rank {first_rank} failed: {message}") from None
        raise ReportedElsewhere from error
    else:
        dist.destroy_process_group()


def _start_groups(store: dist.Store, rank: int, size: int, backend: str | None, device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.set_device(device)
    elif backend == "nccl":
        raise UserError("--dist-backend nccl needs GPUs. On CPUs, use gloo or leave the flag out.")
    if backend == "nccl" and not dist.is_nccl_available():
        raise UserError("This torch has no NCCL (none has on Windows). Use --dist-backend gloo, or leave the flag out.")
    if backend is None and device.type == "cuda" and not dist.is_nccl_available():
        logger.warning("This torch has no NCCL (none has on Windows), so gradients travel through the slower gloo")
    backend = backend or ("nccl" if device.type == "cuda" and dist.is_nccl_available() else "gloo")
    # Given its device, NCCL connects now, and not in the first exchange on a device that it has guessed.
    bound = device if backend == "nccl" else None
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=_PATIENCE, device_id=bound)


def _agree_on_failure(store: dist.Store, rank: int, size: int, message: str) -> tuple[int, str]:
    """Returns the run's first failure. Leaving breaks the others' next exchange, and they then come here too."""
    first = (rank, message)
    # Where the store went down with rank 0, each rank has only its own error to tell.
    with suppress(dist.DistError):
        first = tuple(json.loads(store.compare_set("failure", "", json.dumps(first))))
        store.add("informed", 1)
        deadline = time.monotonic() + _FAREWELL_SECONDS
        while rank == 0 and store.add("informed", 0) < size and time.monotonic() < deadline:
            time.sleep(0.05)
    return first
