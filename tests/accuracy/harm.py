"""Whether a fault has yet done something that a person on call would care about.

Each test compares the faulty history with the sound one, which is the same seed without the fault. It returns the harm
in words, or None.
"""

from tests.accuracy.faults import BULK_TASK
from tests.accuracy.model import HOUR, LOST, MINUTE, ONSET, SUCCEEDED

_LATE = 15 * MINUTE


def _missing(workload, sound, faulty):
    """A burst counts once, since a quiet stretch between two is no news."""
    missed = {job.arrival.sent_with for job in sound.jobs if job.arrival.sent_with >= ONSET}
    missed -= {job.arrival.sent_with for job in faulty.jobs}
    if len(missed) >= 12 or (workload.is_punctual and missed and sound.now - min(missed) >= HOUR):
        return f"{len(sound.jobs) - len(faulty.jobs)} jobs were not sent"
    return None


def _late(workload, sound, faulty, usual=0):
    waits, sound_waits = faulty.waits(), sound.waits()
    oldest, usual = max(waits, default=0), max([usual, *sound_waits])
    is_longer = oldest >= max(usual + _LATE, 1.5 * usual)
    # All the jobs of a batch are of one age, so there lateness shows only in how many are left.
    is_deeper = workload.has_planned_waits and oldest >= 2 * _LATE and len(waits) >= 2 * len(sound_waits) + 20
    if is_deeper or (is_longer and len(waits) - len(sound_waits) >= (1 if workload.is_punctual else 3)):
        return f"{len(waits)} due for up to {oldest / MINUTE:.0f} min, against {len(sound_waits)} without the fault"
    return None


def _behind(workload, sound, faulty):
    """A queue that still moves must also be well past the worst wait of its ordinary week."""
    worst = 0 if workload.has_planned_waits else max(run.started - run.due for run in sound.runs_since(0))
    return _late(workload, sound, faulty, worst)


def _crowded(workload, sound, faulty):
    def held_up(history):
        others = (job for job in history.jobs if job.arrival.task != BULK_TASK)
        return sum(job.state == "waiting" and history.now - job.due >= _LATE for job in others)

    is_held_up = held_up(faulty) - held_up(sound) >= (1 if workload.is_punctual else 3)
    return _behind(workload, sound, faulty) if is_held_up else None


def _slow(workload, sound, faulty):
    slow = sum(
        min(run.ended, faulty.now) - run.started >= max(5 * job.arrival.seconds, job.arrival.seconds + 5 * MINUTE)
        for job in faulty.jobs
        for run in job.runs
    )
    if slow >= (2 if workload.is_punctual else 5):
        return f"{slow} runs took five times as long, and five minutes more"
    return _behind(workload, sound, faulty)


def _hung(workload, sound, faulty):
    longest = max(arrival.seconds for arrival in workload.arrivals)
    hung = (job for job in faulty.jobs if job.arrival.seconds > longest and job.state == "running")
    age = max((faulty.now - job.runs[-1].started for job in hung), default=0)
    if age >= max(HOUR, 5 * longest):
        return f"a job has run for {age / MINUTE:.0f} min"
    return _behind(workload, sound, faulty)


def _given_up(history):
    return sum(job.state == "failed" and job.runs[-1].ended >= ONSET for job in history.jobs)


def _failed(workload, sound, faulty):
    failed, usual = _given_up(faulty), _given_up(sound)
    return f"{failed} failed for good, against {usual}" if failed >= max(usual + 10, 3 * usual) else None


def _nothing_succeeds(workload, sound, faulty):
    failed, usual = _given_up(faulty), _given_up(sound)
    # One failure matters only where no other run is coming soon.
    least = 1 if workload.about.get("period", 0) >= 6 * HOUR else 3 if workload.is_punctual else 5
    return f"{failed} failed for good, against {usual}" if failed >= usual + least else None


def _wasted(is_wasted, least):
    def test(workload, sound, faulty):
        wasted, usual = (
            sum(is_wasted(run.outcome) and run.ended <= each.now for run in each.runs_since(ONSET))
            for each in (faulty, sound)
        )
        return f"{wasted} runs were wasted, against {usual}" if wasted >= max(usual + least, 3 * usual) else None

    return test


HARMS = {
    "producer-stops": _missing,
    "workers-stop": _late,
    "runs-slow": _slow,
    "slots-lost": _behind,
    "surge": _behind,
    "hung-job": _hung,
    "idle-polls": _behind,
    "crowding": _crowded,
    "all-fail": _nothing_succeeds,
    "share-fails": _failed,
    "error-burst": _failed,
    "tenant-fails": _failed,
    "retries-rise": _wasted(lambda outcome: outcome != SUCCEEDED, 25),
    "restarts-rise": _wasted(lambda outcome: outcome == LOST, 10),
}
