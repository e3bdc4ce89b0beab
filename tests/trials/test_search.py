"""The search's decisions, on a simulated clock and with simulated trainings."""

import math
from pathlib import Path
from types import SimpleNamespace

import pytest

from yolox_distill.config.options import TrainOptions
from yolox_distill.errors import Paused
from yolox_distill.exp.run_config import RunConfig
from yolox_distill.trials import journal as journals
from yolox_distill.trials.candidates import Prospects, candidates
from yolox_distill.trials.exp_file import starter_exp
from yolox_distill.trials.pacing import Pace
from yolox_distill.trials.search import GivenTeacher, Search, baseline, has_time_for_relu, winner

PACE = Pace(steps_per_epoch=50, step=0.4, validation=3.0, setup=4.0, warmup_epochs=1, closing_epochs=3)
SIZE = (256, 320)
RELU = {"activation": "relu", "needs_activation": True}
NANO = {"input_size": SIZE}


class Killed(BaseException):
    pass


class Machine:
    """Trains `slowdown` times as slowly as `PACE` says. `aps` gives each run's AP by its name."""

    def __init__(self, folder, monkeypatch, aps=None, slowdown=1.0, killed_at=math.inf):
        self.folder, self.aps, self.slowdown, self.killed_at = folder, aps or {}, slowdown, killed_at
        self.now, self.done, self.epochs_trained, self.asked = 0.0, {}, 0, {}
        monkeypatch.setattr(journals, "time", SimpleNamespace(monotonic=lambda: self.now))
        monkeypatch.setattr(journals, "write_whole", Path.write_bytes)

    def train(self, config, options, goes_on):
        name, folder = config.exp_name, config.run_folder
        self.asked[name] = SimpleNamespace(config=config, teacher=options.teacher)
        assert options.resume == (name in self.done)
        folder.path.mkdir(exist_ok=True)
        folder.latest.touch()
        self.now += 4 * self.slowdown
        for done in range(self.done.setdefault(name, 0), config.max_epoch):
            if not goes_on(done):
                raise Paused
            if self.now > self.killed_at:
                self.killed_at = math.inf
                raise Killed
            validates = (done + 1) % config.eval_interval == 0 or done + 3 >= config.max_epoch
            self.now += (20 * (1.45 if options.teacher else 1) + 3 * validates) * self.slowdown
            self.done[name], self.epochs_trained = done + 1, self.epochs_trained + 1
        folder.best.touch()
        methods = ("objectness", "lad") if options.teacher else ()
        ap = self.aps.get(name, 0.2)
        return SimpleNamespace(best_ap=ap, epochs=config.max_epoch, methods=methods, stopped_distilling=None)

    def search(self, minutes, given=None, **prospects):
        journal = journals.Journal(self.folder, "request", self.now)
        config = RunConfig.of(starter_exp()).with_overrides(NANO)
        search = Search(config, TrainOptions(), PACE, journal, 60 * minutes, self.train, given)
        known = {"has_teacher": True, "teacher_fits": given.fits} if given else {}
        return search.run(search.first_round(candidates(Prospects(SIZE, **known, **prospects)), 60 * minutes))


def names(outcomes):
    return [one.candidate.name for one in outcomes]


def test_without_a_challenger_plain_fine_tuning_has_all_of_the_time(tmp_path, monkeypatch):
    (only,) = Machine(tmp_path, monkeypatch).search(10)
    # 4 s of setup, 28 epochs of 20 s, and 3 s after the epochs 5, 10, 15, 20, 25, 26, 27 and 28; 29 would take 608.
    assert (only.epochs, only.seconds, only.has_one_schedule) in [(28, 588, True), (29, 608, True)]


@pytest.mark.parametrize("slowdown", [0.5, 0.8, 1.3, 2.5])
@pytest.mark.parametrize("prospects", [{}, RELU])
def test_the_time_is_kept_on_a_machine_of_another_speed(tmp_path, monkeypatch, slowdown, prospects):
    machine = Machine(tmp_path, monkeypatch, slowdown=slowdown)
    machine.search(30, **prospects)
    assert machine.now == pytest.approx(1800, rel=0.08)


def test_a_relu_student_learns_from_the_plain_run_which_is_never_shipped(tmp_path, monkeypatch):
    machine = Machine(tmp_path, monkeypatch, {"plain": 0.5})
    outcomes = machine.search(10, **RELU)
    student, plain = machine.asked["relu_distilled"], tmp_path / "plain/best_ckpt.pth"
    assert names(outcomes) == ["plain", "relu_distilled"]
    assert (student.config.act, student.config.pretrained, student.teacher) == ("relu", str(plain), plain)
    assert (winner(outcomes), baseline(outcomes)) == (outcomes[1], outcomes[0])


@pytest.mark.parametrize(("relu_ap", "won"), [(0.47, "plain"), (0.49, "relu_distilled")])
def test_where_silu_may_be_shipped_relu_must_beat_what_int8_leaves_of_it(tmp_path, monkeypatch, relu_ap, won):
    assert names(Machine(tmp_path / "short", monkeypatch).search(10, activation="relu")) == ["plain"]
    machine = Machine(tmp_path, monkeypatch, {"plain": 0.5, "relu_distilled": relu_ap})
    assert winner(machine.search(600, activation="relu", has_spare_time=True)).candidate.name == won


# 1,000 steps are 20 epochs: 4 s of setup, 580 s of steps, and 7 validations of 3 s. That is 65 % of 931 s.
@pytest.mark.parametrize(
    ("seconds", "most", "enough"), [(925, None, False), (935, None, True), (935, 20, True), (9000, 19, False)]
)
def test_relu_needs_a_thousand_steps_after_plain_fine_tuning(seconds, most, enough):
    assert has_time_for_relu(PACE, seconds, most) == enough


def test_losers_are_dropped_and_the_winner_goes_on_with_its_teacher_and_methods(tmp_path, monkeypatch):
    machine = Machine(tmp_path, monkeypatch, {"relu_distilled": 0.3, "relu_distilled_continued": 0.31})
    outcomes = machine.search(40, **RELU)
    assert names(outcomes) == ["plain", "relu_distilled", "relu", "relu_distilled_continued"]
    assert outcomes[2].seconds < 0.11 * 2400 and outcomes[3].seconds > 0.4 * 2400 and winner(outcomes) is outcomes[3]
    last = machine.asked["relu_distilled_continued"]
    assert (last.config.pretrained, last.teacher) == (str(outcomes[1].checkpoint), outcomes[0].checkpoint)
    assert last.config.distill == ("objectness", "lad")


@pytest.mark.parametrize(("teacher_ap", "distilled"), [(0.1, []), (0.4, ["distilled"])])
def test_only_a_teacher_that_beats_plain_fine_tuning_is_distilled(tmp_path, monkeypatch, teacher_ap, distilled):
    machine, teacher = Machine(tmp_path, monkeypatch), tmp_path / "teacher.pth"
    outcomes = machine.search(40, GivenTeacher(teacher, teacher_ap, fits=True))
    assert names(outcomes) == ["plain", "from_teacher", *distilled, "plain_continued"]
    assert machine.asked["from_teacher"].config.pretrained == str(teacher)
    assert [machine.asked[name].teacher for name in distilled] == [teacher] * len(distilled)


def test_spare_time_goes_to_a_larger_teacher_and_a_pruned_student(tmp_path, monkeypatch):
    other = {"pruned": {"width": 0.125, "input_size": (352, 448)}, "larger_teacher": NANO | {"width": 0.5}}
    assert names(Machine(tmp_path / "short", monkeypatch).search(10, **other)) == ["plain"]
    machine = Machine(tmp_path, monkeypatch, {"teacher": 0.4})
    outcomes = machine.search(600, has_spare_time=True, **other)
    # Plain fine-tuning has had the 8,000 steps that are enough, so it does not go on.
    assert names(outcomes) == ["plain", "teacher", "distilled", "pruned"] and outcomes[0].epochs == 160
    assert machine.asked["pruned"].teacher == outcomes[1].checkpoint and winner(outcomes) is outcomes[0]


@pytest.mark.parametrize("killed_at", [100, 900, 1150, 2000])
def test_a_killed_search_trains_no_epoch_twice_and_keeps_its_time(tmp_path, monkeypatch, killed_at):
    machine = Machine(tmp_path, monkeypatch, killed_at=killed_at)
    with pytest.raises(Killed):
        machine.search(40, **RELU)
    machine.now += 10_000
    outcomes = machine.search(40, **RELU)
    assert machine.epochs_trained == sum(one.epochs for one in outcomes)
    assert machine.now - 10_000 == pytest.approx(2400, rel=0.05)
    ended = machine.now
    assert names(machine.search(40, **RELU)) == names(outcomes) and machine.now == ended


def test_another_request_gets_another_folder(tmp_path):
    default = tmp_path / "data_auto"
    for request in ("first", "second"):
        journals.Journal(journals.folder_for(request, default), request, 0).save()
    found = [journals.folder_for(request, default).name for request in ("second", "first", "third")]
    assert found == ["data_auto-2", "data_auto", "data_auto-3"]
