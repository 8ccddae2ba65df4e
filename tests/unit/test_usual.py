"""What a queue's record makes usual, and what it must not."""

from random import Random

import pytest

from queue_doctor.model.runs import Run
from queue_doctor.model.usual import HOUR
from queue_doctor.signs.usual import usual_of
from tests.unit.snapshots import NOW

DAY, END = 24 * HOUR, NOW.timestamp()


def stream(days, until=0, *, ran=1.0, failing=0.0):
    """A job every five minutes, from so many days ago until so many."""
    random, times = Random(days), range(round(END - days * DAY), round(END - until * DAY), 300)
    return [Run(at + ran, at, 0, ran, 1, random.random() < failing) for at in times]


def test_jobs_that_take_no_time_have_a_usual():
    usual = usual_of(stream(2, ran=0), {}, END)
    assert (usual.days, usual.longest_run, usual.run) == (2, None, pytest.approx(0.001))


def test_one_job_that_waited_for_days_makes_no_wait_usual():
    passed_over = Run(END - DAY, END - 6 * DAY, 5 * DAY - 1, 1, 1, has_failed=False)
    assert usual_of(sorted([*stream(6.5), passed_over]), {}, END).longest_wait == 0


def test_an_outage_over_a_weekend_is_not_usual_though_it_fills_most_of_the_record():
    assert usual_of([*stream(4, 2.5), *stream(2.5, failing=0.6)], {}, END).failed_share == 0
    assert usual_of([*stream(4, 2.5), *stream(2.5, ran=50)], {}, END).run == pytest.approx(1)


def test_a_change_that_has_lasted_for_most_of_a_week_is_the_new_usual():
    assert usual_of([*stream(14, 6), *stream(6, ran=50)], {}, END).run == pytest.approx(50)


def test_part_of_an_hour_gives_no_rate_of_arrivals():
    assert usual_of(stream(0.02), {}, END).arrivals_per_hour is None
