"""Two gloo ranks on loopback."""

import pytest
import torch

import yolox_distill as yd
from tests.support.builders import differences, run_outcome
from tests.support.processes import RESUME, Run, free_port, last_scores, run_two_ranks
from tests.support.runs import watched_scoring

pytestmark = pytest.mark.slow


@pytest.fixture
def arguments(arguments):
    return [*arguments, "distill_stop", "0.8"]


@pytest.mark.parametrize(("fault", "flags"), [("overflow", ["--fp16"]), ("statistics", [])])
def test_ranks_keep_the_same_weights_through_a_bad_step_on_one_of_them(tmp_path, arguments, fault, flags):
    trouble = ["fault", fault, "fault_step", "2", "fault_rank", "1", "record_to", tmp_path]
    ranks = run_two_ranks(tmp_path, [*flags, *arguments, *trouble])
    assert [rank.output.count("Training is done") for rank in ranks] == [1, 0]
    steps = [[torch.load(tmp_path / f"rank{rank}_step{step}.pt") for rank in range(2)] for step in range(1, 7)]
    for (first, first_good), (second, second_good) in steps:
        assert torch.equal(first, second)
        assert first_good == second_good
    assert not steps[1][0][1]
    assert torch.equal(steps[0][0][0], steps[1][0][0])
    assert not torch.equal(steps[1][0][0], steps[5][0][0])

    saved = torch.load(tmp_path / "runs/run/latest_ckpt.pth")
    name = "head.stems.0.bn.running_mean"
    first, second = (saved["training"]["trainer"]["rank_buffers"][rank]["ema"][name] for rank in range(2))
    assert not torch.equal(first, second)
    torch.testing.assert_close(saved["model"][name], (first + second) / 2)


def test_sharded_evaluation_of_87_images_equals_one_process(assets, tmp_path, tiny_overrides):
    data = tmp_path / "bccd"
    (data / "ImageSets/Main").mkdir(parents=True)
    for part in ("Annotations", "JPEGImages", "ImageSets/Main/val.txt"):
        (data / part).symlink_to(assets / "data/bccd" / part)
    (data / "ImageSets/Main/train.txt").write_text(
        "\n".join((assets / "data/bccd/ImageSets/Main/train.txt").read_text().split()[:4])
    )
    settings = "width 0.25 depthwise True input_size 256 test_size 256 max_epoch 1 basic_lr_per_img 1e-9 mosaic_prob 0"
    start = assets / "weights/bccd_nano_best_ckpt.pth"
    run_two_ranks(tmp_path, ["-c", start, *tiny_overrides, *settings.split(), "data_dir", data])

    with watched_scoring() as passes:
        alone, sharded = yd.evaluate(tmp_path / "runs/run/best_ckpt.pth", data=data), last_scores(tmp_path / "runs/run")
    assert (len(passes[-1].truth), alone.ap > 0.5) == (87, True)
    assert {name: sharded[f"val/{name}"] for name in alone.figures} == pytest.approx(alone.figures, abs=1e-6)


def test_two_torchrun_agents_stop_together_and_resume_to_the_unbroken_run(tmp_path, arguments):
    def agents(*more):
        meeting = ["--nnodes", "2", "--nproc-per-node", "1", "--master-addr", "127.0.0.1", "--master-port", free_port()]
        programs = (["-m", "torch.distributed.run", *meeting, "--node-rank", node] for node in range(2))
        return [Run(tmp_path, [*arguments, *more], program) for program in programs]

    unbroken = Run(tmp_path, ["-d", "2", *arguments, "exp_name", "unbroken"], fresh=True).succeed()
    assert unbroken.output.count("Training is done") == 1
    stopped = agents("fault", "SIGTERM", "fault_step", "4", "fault_rank", "1")
    assert all(agent.finish() for agent in stopped)
    assert "Stopped by SIGTERM after step 5" in stopped[0].output
    for agent in agents(*RESUME):
        agent.succeed()
    assert not differences(*(run_outcome(tmp_path / "runs" / name) for name in ("unbroken", "run")))


def test_yoloxs_machine_flags_and_every_machine_ends_with_the_failing_ranks_error(tmp_path, arguments):
    flags = ["--num_machines", "2", "--dist-url", f"tcp://127.0.0.1:{free_port()}", "--dist-backend", "gloo"]
    trouble = ["fault", "memory", "fault_step", "2", "fault_rank", "1"]
    first, second = [Run(tmp_path, [*flags, "--machine_rank", rank, *arguments, *trouble]) for rank in range(2)]
    assert "Rank 1 failed: Memory ran out" in first.failure()
    assert "Memory ran out" in second.failure()


def test_a_killed_rank_ends_the_others(tmp_path, arguments):
    run = Run(
        tmp_path,
        ["-d", "2", *arguments, "fault", "SIGKILL", "fault_step", "2", "fault_rank", "1", "data_num_workers", "1"],
    )
    assert run.finish() == 1
    assert "Rank 1 was killed by SIGKILL" in run.output
    assert "Traceback" not in run.output
