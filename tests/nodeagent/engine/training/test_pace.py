import pytest

from nodeagent.engine import job
from nodeagent.engine.training import learner, reporting
from nodeagent.engine.training.pace import Forecast, Pace
from tests.nodeagent.engine.jobs import SUMS, stop_at


class Clock:
    now = 1000.0

    def time(self):
        return self.now

    monotonic = time


@pytest.fixture
def clock(monkeypatch):
    """Stands still, but for ten seconds in each step."""
    clock, step = Clock(), learner.Learner.step

    def slow(*args):
        clock.now += 10
        return step(*args)

    monkeypatch.setattr(learner.Learner, "step", slow)
    monkeypatch.setattr(reporting, "time", clock)
    monkeypatch.setattr(job, "time", clock)
    return clock


def paced(*seconds):
    pace = Pace()
    for each in seconds:
        pace.add(each, 100)
    return pace


def test_the_first_steps_warming_up_is_forgotten():
    assert (paced(60).step_seconds, paced(60, 1, 3).step_seconds) == (60, 2)
    assert paced(60, 1, 3).tokens_per_second == 50


def test_the_forecast_goes_by_tokens_after_three_steps_and_comes_once():
    forecast, said = Forecast(step_tokens=300), []
    for seconds in (9, 1, 1, 1, 1):
        said.append(forecast.step_seconds(100, seconds))
        forecast.end_step(seconds)
    assert said == [None, None, None, pytest.approx(3), None]


def test_a_slow_machine_gets_its_forecast_within_the_first_step():
    assert Forecast(step_tokens=16_000).step_seconds(1000, 25) == pytest.approx(400)


def test_a_round_says_early_how_long_it_will_take(jobs, clock):
    run = jobs.train(SUMS[:4], max_steps=362, watch=stop_at(3))
    assert "At this pace, 360 steps take about 1 h 0 min on this CPU." in run.text


def test_a_schedule_is_shortened_only_once_speed_is_known_and_time_is_short():
    assert paced(1, 1).fit(2, 1000, 100, 0) == 1000
    assert paced(1, 1, 1).fit(3, 1000, 2000, 0) == 1000
    assert paced(1, 1, 1).fit(3, 1000, 100, 0) == 3 + 85
    assert paced(1, 1, 1).fit(3, 1000, 100, 1) == 3 + 42
    assert paced(1, 1, 1).fit(3, 1000, -5, 0) == 4
    assert paced(1, 1, 1).fit(3, 3, -5, 0) == 3


def test_a_fitted_round_is_done_in_time_at_the_end_of_its_schedule(jobs, clock):
    run = jobs.train(max_steps=1000, fit=True, deadline=1200)
    assert run.result.outcome == "done"
    assert 1150 < clock.now <= 1200
    assert run.text.count("Shortened the schedule") == 1
    last = run.events("step")[-1]
    assert (last.step, last.lr, last.seconds_left) == (last.steps, pytest.approx(0.001), 0)


def test_fitting_leaves_time_for_the_sittings(jobs, clock):
    jobs.train(max_steps=1000, fit=True, deadline=1200, exam_rows=20)
    assert 1050 < clock.now <= 1100


def test_without_fit_a_deadline_leaves_the_schedule_alone(jobs, clock):
    assert len(jobs.train(max_steps=6, deadline=1040).losses) == 6


def test_a_shortened_schedule_survives_a_resume(jobs, clock):
    options = {"rows": SUMS, "max_steps": 1000, "fit": True}
    first = jobs.train(**options, deadline=1100, watch=stop_at(4))
    assert jobs.train(**options, resume=first).events("step")[-1].step == first.events("step")[-1].steps == 8


def test_checkpoints_come_by_the_clock(jobs, clock):
    seen = set()
    jobs.train(max_steps=8, checkpoint_every=25, watch=lambda run, _: seen.update(run.folder.saved_steps()))
    assert seen == {3, 6}
