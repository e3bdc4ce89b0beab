"""What a run does by default to keep its device fed."""

import pytest

import yolox_distill as yd
from tests.support.commands import exp_file
from tests.support.plans import built
from yolox_distill.data.loading import source
from yolox_distill.exp import get_exp
from yolox_distill.precision import Precision


@pytest.mark.slow
@pytest.mark.parametrize(("cache", "free", "is_cached"), [(None, 1e9, True), (None, 1e5, False), ("off", 1e9, False)])
def test_images_that_plainly_fit_are_cached_unless_that_is_turned_off(cache, free, is_cached, light_exp, monkeypatch):
    decoded, read = [], source.read_image
    monkeypatch.setattr(source, "read_image", lambda *args, **named: decoded.append(args) or read(*args, **named))
    monkeypatch.setattr("yolox_distill.data.loading.cache.free_memory", lambda: free)
    monkeypatch.setattr(
        "yolox_distill.training.loop.TrainingLoop.run",
        lambda loop, *_: (decoded.clear(), list(loop.loader.load(range(3))), loop.progress)[-1],
    )
    yd.train(light_exp, cache=cache)
    assert bool(decoded) != is_cached


def test_a_hook_for_the_dataset_leaves_the_number_of_workers_to_the_run(tiny_data, tmp_path, monkeypatch):
    hook = "def get_dataset(self, cache=False, cache_type='ram'):\n    return super().get_dataset(cache, cache_type)"
    monkeypatch.setattr("yolox_distill.data.loading.loader.usable_cores", lambda: 7)
    small = ["depth", 0.33, "width", 0.0625, "input_size", 64, "batch_size", 4, "data_dir", tiny_data]
    assert built(get_exp(exp_file(tmp_path / "hooked.py", hook)), *small).loader.workers == 7


def test_autotuning_starts_with_the_checks_first_whole_batch(tiny_exp, monkeypatch):
    plan, seen = built(tiny_exp, "batch_size", 12, "max_epoch", 30, "random_size", "2,4"), []
    monkeypatch.setattr(Precision, "autotune", lambda _, steps: seen.append(f"tuned for {steps:g} steps"))
    plan.student.register_forward_pre_hook(lambda _, inputs: seen.append(len(inputs[0])))
    plan.preflight()
    assert seen == [4, 4, "tuned for 10 steps", 12]
