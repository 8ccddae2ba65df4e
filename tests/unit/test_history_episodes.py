"""What the remembered hours alone tell of a queue that deletes its completed jobs."""

from datetime import timedelta

from queue_doctor.model.thresholds import Thresholds
from queue_doctor.model.usual import Hour
from queue_doctor.signs.episodes import episodes_of
from queue_doctor.signs.hours import hour_of
from tests.unit.snapshots import NOW

HOUR = hour_of(NOW.timestamp())


def told(changes):
    """`changes` is by how many hours ago, in a quiet week."""
    remembered = {HOUR - ago: changes.get(ago, Hour(longest_wait=5)) for ago in range(7 * 24)}
    episodes = episodes_of("mail", None, remembered, NOW - timedelta(hours=24), NOW, Thresholds())
    return [(f"{episode.began:%H:%M}", episode.summary) for episode in episodes]


def test_failures_are_a_count_and_no_share():
    assert told({9: Hour(failed=40), 3: Hour(failed=6)}) == [
        ("03:00", "In mail, 40 jobs failed for good, until about 2026-03-08 04:00 UTC.")
    ]


def test_a_long_wait_is_told_unless_it_comes_every_night():
    night = {9: Hour(longest_wait=1800), 8: Hour(longest_wait=4200)}
    assert told(night) == [
        ("03:30", "In mail, jobs waited up to 1h 10m, usually up to 5s, until about 2026-03-08 04:40 UTC.")
    ]
    assert told({ago + 24 * day: hour for ago, hour in night.items() for day in range(7)}) == []
