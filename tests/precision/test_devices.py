import os

import pytest
import torch

from tests.support.drivers import NO_KERNEL, OLD_DRIVER, pretend_gpus
from yolox_distill.errors import UserError
from yolox_distill.precision import Precision


@pytest.mark.parametrize(
    ("device", "message"), [("tpu", "Use cpu, cuda"), ("cuda:99", "--device cpu"), ("cuda:x", "Use")]
)
def test_a_device_that_is_not_there_is_refused(device, message):
    with pytest.raises(UserError, match=message):
        Precision.choose(device)


def test_the_default_is_a_gpu_that_works_and_without_any_the_cpu(monkeypatch):
    assert Precision.choose().device == torch.device("cpu")
    pretend_gpus(monkeypatch, 2)
    assert [str(Precision.choose(name).device) for name in (None, "1", "cpu")] == ["cuda:0", "cuda:1", "cpu"]


@pytest.mark.parametrize("device", [None, "cuda"])
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"start_fails": OLD_DRIVER}, r"too old \(found version 12020\)\. Update the driver"),
        ({"kernel_fails": NO_KERNEL}, r"V100.*device\. It is sm_70, and this torch is built for sm_75, sm_90"),
        ({"kernel_fails": "CUDA error: CUDA-capable device(s) is/are busy or unavailable"}, "busy.*nvidia-smi"),
    ],
    ids=["old driver", "old GPU", "busy GPU"],
)
def test_a_gpu_that_cannot_compute_is_refused_and_not_passed_over(device, fault, message, monkeypatch):
    pretend_gpus(monkeypatch, **fault)
    with pytest.raises(UserError, match=f"{message}.*--device cpu"):
        Precision.choose(device)
    assert Precision.choose("cpu").device.type == "cpu"


def test_a_gpu_that_only_emulates_bfloat16_is_refused(monkeypatch):
    pretend_gpus(monkeypatch)
    with pytest.raises(UserError, match=r"V100 has no bfloat16.*--fp16"):
        Precision.choose("cuda", bf16=True)


@pytest.mark.parametrize(
    ("device", "steps", "tunes"), [("cuda", 1560, False), ("cuda", 50_000, True), ("cpu", 50_000, False)]
)
def test_cudnn_autotunes_only_when_told_of_a_run_long_enough(device, steps, tunes, monkeypatch):
    pretend_gpus(monkeypatch)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
    precision = Precision.choose(device)
    precision.activate()
    assert not torch.backends.cudnn.benchmark
    precision.autotune(steps)
    assert torch.backends.cudnn.benchmark == tunes


@pytest.fixture(scope="module")
def seen_by_an_early_fixture():
    return torch.cuda.is_available.__module__, torch.cuda.device_count.__module__, os.getenv("CUDA_VISIBLE_DEVICES")


def test_the_gpu_is_hidden_from_a_modules_fixtures_and_from_child_processes(seen_by_an_early_fixture):
    *owners, visible = seen_by_an_early_fixture
    assert "torch.cuda" not in owners
    assert visible == "-1"
