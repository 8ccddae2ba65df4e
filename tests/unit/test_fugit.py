"""Schedules in Fugit's dialect, and those that are known only by their past ticks."""

from datetime import datetime, timedelta

import pytest

from queue_doctor.schedules import UnjudgeableScheduleError, timetable
from queue_doctor.schedules.spacing import PastTicks, next_tick


def at(text):
    return datetime.fromisoformat(f"2026-{text}Z")


def every(step, last, count=5):
    return tuple(at(last) - n * timedelta(**step) for n in range(count))


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("*/20 * * * * * UTC", "06-10T12:00:20"),
        ("0 9 * * * America/New_York", "06-10T13:00"),
        ("0 9 * * * +09:00", "06-11T00:00"),
        ("@noon Asia/Kolkata", "06-11T06:30"),
        ("0 22-2 * * * UTC", "06-10T22:00"),
        ("0 24 * * * UTC", "06-11T00:00"),
        ("0 0 last * * UTC", "06-30T00:00"),
        ("0 0 -3 Jul * UTC", "07-29T00:00"),
        ("0 0 * * mon#2 UTC", "07-13T00:00"),
        ("0 0 * * fri#-1 UTC", "06-26T00:00"),
        ("0 0 13 * fri UTC", "06-12T00:00"),
        ("0 0 13 * fri& UTC", "11-13T00:00"),
        ("0 0 1-31 * sun UTC", "06-14T00:00"),
        ("every 15 minutes UTC", "06-10T12:15"),
        ("every 90 minutes UTC", "06-10T13:00"),
        ("every hour at minute 12 UTC", "06-10T12:12"),
        ("every day at 12am in Europe/Berlin", "06-10T22:00"),
        ("at 5:30 pm every weekday UTC", "06-10T17:30"),
        ("every Mon and Tue at 9am and 5pm UTC", "06-15T09:00"),
        ("every saturday to monday UTC", "06-13T00:00"),
        ("every month UTC", "07-01T00:00"),
    ],
)
def test_the_next_tick_is_the_one_that_fugit_gives(expression, expected):
    ticks = timetable("fugit", expression, "")
    assert ticks.after(at("06-10T12:00")) == ticks.at_or_before(at(expected)) == at(expected)


@pytest.mark.parametrize("expression", ["0~30 * * * *", "0 0 * * sun%2", "every day at five", "", "61 * * * *"])
def test_any_other_form_is_unjudged_and_never_invalid(expression):
    with pytest.raises(UnjudgeableScheduleError):
        timetable("fugit", expression, "")


def test_with_no_zone_a_tick_is_owed_once_it_is_in_every_zone_that_fits_the_past_ones():
    in_tokyo = timetable("fugit", "every day at 9am", "", (at("06-09T00:00"),))
    assert in_tokyo.at_or_before(at("06-10T00:01")) == at("06-10T00:00")
    anywhere = timetable("fugit", "every day at 9am", "")
    assert anywhere.at_or_before(at("06-10T00:01")) < at("06-09T02:00")


def test_with_no_zone_a_change_of_clocks_makes_no_tick_early():
    in_new_york = timetable("fugit", "0 9 * * *", "", (at("10-31T13:00"),))
    assert in_new_york.at_or_before(at("11-01T13:30")) == at("10-31T13:00")
    assert in_new_york.at_or_before(at("11-01T14:30")) > at("10-31T13:00")


@pytest.mark.parametrize(
    ("past", "expected"),
    [
        (PastTicks(every({"minutes": 5}, "06-10T12:00", 2)), None),
        (PastTicks(every({"minutes": 5}, "06-10T12:00")), "06-10T12:05"),
        (PastTicks(every({"minutes": 5}, "06-10T17:00"), timedelta(hours=16)), "06-11T09:00"),
        (PastTicks(every({"days": 1}, "06-12T09:00"), timedelta(days=1)), "06-15T09:00"),
        (PastTicks(every({"days": 1}, "06-12T09:00"), timedelta(days=1), timedelta(days=1)), "06-13T09:00"),
        (PastTicks((*every({"hours": 1}, "06-10T12:00"), at("06-09T12:00")), None, timedelta(hours=1)), "06-10T13:00"),
        (PastTicks(every({"days": 1}, "10-31T13:00"), timedelta(days=1), timedelta(days=1)), "11-01T14:00"),
    ],
    ids=["too few", "even", "a night", "a first weekend", "a later one", "an earlier outage", "a change of clocks"],
)
def test_the_spacing_of_past_ticks_gives_the_next(past, expected):
    assert next_tick(past) == (expected and at(expected))
