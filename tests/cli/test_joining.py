"""Starting and joining ranks on machines that only stand-ins can show."""

import signal
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from tests.support.drivers import OLD_DRIVER, pretend_gpus
from tests.support.plans import explain, joined, launcher
from yolox_distill.errors import UserError


@pytest.fixture
def join(tmp_path, monkeypatch):
    """Joins as the only rank, on GPU 1. Returns what torch was asked for; the group that it makes is gloo's."""
    for name, value in {"RANK": "0", "WORLD_SIZE": "1", "LOCAL_RANK": "1"}.items():
        monkeypatch.setenv(name, value)
    asked, start = {}, dist.init_process_group

    def start_gloo(backend, device_id, **options):
        asked.update(backend=backend, device=device_id, store_timeout=options["store"].timeout)
        start("gloo", **options)

    def join(backend=None):
        with joined((tmp_path / "store").as_uri(), backend, None, explain):
            return asked

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setattr(dist, "init_process_group", start_gloo)
    return join


def test_nccl_is_told_its_device_and_the_store_waits_as_long_as_the_group(join, monkeypatch):
    pretend_gpus(monkeypatch, 2)
    monkeypatch.setattr(dist, "is_nccl_available", lambda: True)
    assert join() == {"backend": "nccl", "device": torch.device("cuda", 1), "store_timeout": timedelta(hours=1)}


def test_without_nccl_gpus_use_gloo_and_say_so(join, monkeypatch, logged):
    pretend_gpus(monkeypatch, 2)
    monkeypatch.setattr(dist, "is_nccl_available", lambda: False)
    assert (join()["backend"], len([line for line in logged if "no NCCL" in line])) == ("gloo", 1)
    with pytest.raises(UserError, match=r"no NCCL.*--dist-backend gloo"):
        join("nccl")


def test_ranks_do_not_take_the_cpu_for_want_of_a_driver(join, monkeypatch):
    pretend_gpus(monkeypatch, 2, start_fails=OLD_DRIVER)
    with pytest.raises(UserError, match="Update the driver"):
        join()


class Ended:
    """A rank that has ended with `code`. The first look at it raises the signal `number`."""

    pid = None

    def __init__(self, code, number=None):
        self.code, self.number, self.received = code, number, []

    def poll(self):
        if self.number:
            number, self.number = self.number, None
            signal.raise_signal(number)
        return self.code

    wait = poll

    def send_signal(self, number):
        self.received.append(number)


@pytest.mark.parametrize(("name", "blamed"), [("SIGKILL", ["memory"]), ("SIGABRT", ["NCCL"]), ("SIGSEGV", [])])
def test_a_ranks_death_is_blamed_on_what_its_signal_points_to(name, blamed, monkeypatch):
    monkeypatch.setattr(launcher, "_kill_group", lambda _: None)
    with pytest.raises(UserError, match=f"Rank 3 was killed by {name}") as raised:
        launcher._supervise([Ended(0), Ended(-getattr(signal, name))], first_rank=2)
    assert [cause for cause in ("memory", "NCCL") if cause in str(raised.value)] == blamed


@pytest.mark.parametrize(("platform", "passed_on"), [("linux", [signal.SIGINT]), ("win32", [])])
def test_ctrl_c_is_passed_on_except_on_windows_which_cannot_send_it(platform, passed_on, monkeypatch):
    monkeypatch.setattr(launcher, "_kill_group", lambda _: None)
    rank = Ended(0, signal.SIGINT)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", platform)
        launcher._supervise([rank], first_rank=0)
    assert rank.received == passed_on
