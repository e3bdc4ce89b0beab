"""Starting this machine's ranks, and seeing to it that they end together.

torchrun's `elastic_launch` would kill a rank that takes 30 s to finish its step and save, and does not pass on a
second Ctrl-C.
"""

import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from yolox_distill.errors import ReportedElsewhere, UserError

URL_VARIABLE = "YOLOX_DISTILL_DIST_URL"
_GRACE_SECONDS = 8.0
_LIKELY_CAUSES = {
    "SIGKILL": "Most often memory ran out. ",
    "SIGBUS": "Most often /dev/shm ran out; in Docker, pass --shm-size=8g. ",
    "SIGABRT": "NCCL aborts a rank when an exchange fails or times out; NCCL_DEBUG=INFO makes it say more. ",
}


def is_rank() -> bool:
    """Returns whether torchrun, or `launch`, started this process as one of several."""
    return "RANK" in os.environ and int(os.environ.get("WORLD_SIZE", 1)) > 1


def launch(argv: Sequence[str], devices: int, machines: int, machine_rank: int, url: str | None) -> None:
    """Runs the command `argv` once for each device, under the variables that torchrun would set."""
    if not 0 <= machine_rank < machines:
        raise UserError(f"--machine_rank must be from 0 to {machines - 1} for --num_machines {machines}.")
    if machines > 1 and url in (None, "auto"):
        raise UserError("Several machines need a place to meet. Pass --dist-url tcp://HOST:PORT, naming machine 0.")
    with tempfile.TemporaryDirectory() as scratch:
        shared = {
            URL_VARIABLE: (Path(scratch) / "store").as_uri() if url in (None, "auto") else str(url),
            "WORLD_SIZE": str(devices * machines),
            "LOCAL_WORLD_SIZE": str(devices),
        }
        defaults = {"OMP_NUM_THREADS": str(max((os.cpu_count() or 1) // devices, 1))}
        if machines == 1 and sys.platform == "linux":
            defaults["GLOO_SOCKET_IFNAME"] = "lo"
        ranks = [
            subprocess.Popen(
                [sys.executable, "-m", "yolox_distill", *argv],
                env={
                    **defaults,
                    **os.environ,
                    **shared,
                    "RANK": str(machine_rank * devices + local),
                    "LOCAL_RANK": str(local),
                },
                stdin=subprocess.PIPE,
                # So that a Ctrl-C reaches each rank once, through us, and is not taken for a second one.
                start_new_session=True,
            )
            for local in range(devices)
        ]
        _supervise(ranks, machine_rank * devices)


def end_with_launcher() -> None:
    """Makes this rank end when the launcher dies, even of SIGKILL, which closes its standard input."""

    def wait() -> None:
        os.read(0, 1)
        _kill_group(os.getpid())

    if URL_VARIABLE in os.environ:
        threading.Thread(target=wait, daemon=True).start()


def _supervise(ranks: list[subprocess.Popen[bytes]], first_rank: int) -> None:
    def forward(number: int, _: object) -> None:
        # Windows cannot send a SIGINT, and its console gives a Ctrl-C to every rank by itself.
        if sys.platform != "win32" or number != signal.SIGINT:
            for rank in ranks:
                rank.send_signal(number)

    previous = {number: signal.signal(number, forward) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        while not any(codes := [rank.poll() for rank in ranks]) and None in codes:
            time.sleep(0.1)
        deadline = time.monotonic() + _GRACE_SECONDS
        while None in (codes := [rank.poll() for rank in ranks]) and time.monotonic() < deadline:
            time.sleep(0.1)
    finally:
        for rank in ranks:
            _kill_group(rank.pid)
            rank.wait()
        for number, handler in previous.items():
            signal.signal(number, handler)
    for rank_number, code in enumerate(codes, first_rank):
        if code is not None and code < 0:
            name = signal.Signals(-code).name
            raise UserError(
                f"Rank {rank_number} was killed by {name}, and the others were ended. {_LIKELY_CAUSES.get(name, '')}"
                "--resume continues from the last checkpoint."
            )
    if any(codes):
        raise ReportedElsewhere(next(code for code in codes if code))


def _kill_group(leader: int) -> None:
    """Kills a rank together with its loader's workers."""
    with suppress(OSError):
        if sys.platform == "win32":
            os.kill(leader, signal.SIGTERM)
        else:
            os.killpg(leader, signal.SIGKILL)
