"""What goes wrong at `ONSET`. Each function takes a random source, the workload and the fault's age."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import islice
from statistics import fmean

from tests.accuracy.arrivals import LARGE_SHOPS, clump, log_uniform, poisson, sender
from tests.accuracy.model import DAY, FAILED, HOUR, LOST, MINUTE, ONSET, chance

BULK_TASK = "backfill_archive"
_MOST_ADDED = 2500
_ERRORS = (
    "Cannot read properties of null (reading 'currency')",
    "Request failed with status code 500",
    "HTTP 429 Too Many Requests for order {n}",
    'column "tax_code" does not exist',
    "connect ECONNREFUSED 10.0.8.21:6379",
    "Ledger rejected entry {n}: period is closed",
)


@dataclass
class Fault:
    about: dict = field(default_factory=dict)
    arrivals: list | None = None
    """In place of the workload's."""
    slots: int | None = None
    """How many are left."""
    is_wedged: bool = False
    """Whether workers that take nothing still look alive."""
    slowdown: float = 1
    poll: float = 0
    """The least time between two starts in one slot."""
    ending: Callable = lambda arrival, attempt, at: None
    """Returns a run's outcome and error, if the fault decides them."""


def _mean_run(workload):
    return fmean(arrival.seconds for arrival in workload.arrivals)


def _rate(workload):
    return len(workload.arrivals) / (ONSET + DAY)


def _failing(error, is_struck, **about):
    return Fault({"error": error, **about}, ending=lambda *run: (FAILED, error) if is_struck(*run) else None)


def none(random, workload, age):
    return Fault()


def producer_stops(random, workload, age):
    return Fault(arrivals=[arrival for arrival in workload.arrivals if arrival.sent_with < ONSET])


def workers_stop(random, workload, age):
    is_wedged = random.random() < 0.3
    return Fault({"wedged": is_wedged}, slots=0, is_wedged=is_wedged)


def runs_slow(random, workload, age):
    # Quick jobs that start waiting on a timeout slow down by far more than slow ones do.
    factor = log_uniform(random, 3, max(12, 20 * MINUTE / _mean_run(workload)))
    return Fault({"factor": factor}, slowdown=factor)


def slots_lost(random, workload, age):
    left = max(1, workload.slots // random.choice((2, 4, 8)))
    return Fault({"left": left}, slots=left)


def surge(random, workload, age):
    capacity = workload.slots / _mean_run(workload)
    rate = max(capacity * random.uniform(1.1, 3), 3 * _rate(workload))
    added = [
        random.choice(workload.arrivals)._replace(at=at, sent_with=at, luck=random.getrandbits(48))
        for at in islice(poisson(random, rate, ONSET), _MOST_ADDED)
    ]
    return Fault({"added_per_hour": rate * HOUR}, arrivals=sorted(workload.arrivals + added))


def hung_job(random, workload, age):
    first = next((arrival for arrival in workload.arrivals if arrival.at >= ONSET), None)
    return Fault(arrivals=[each._replace(seconds=math.inf) if each is first else each for each in workload.arrivals])


def all_fail(random, workload, age):
    return _failing(random.choice(_ERRORS), lambda *_: True)


def share_fails(random, workload, age):
    share = random.uniform(0.15, 0.6)
    return _failing(random.choice(_ERRORS), lambda arrival, *_: chance(arrival, 0, 4) < share, share=share)


def error_burst(random, workload, age):
    """An outage, which may be over by now. The jobs that it used up are still lost."""
    lasts = random.uniform(15, 120) * MINUTE
    return _failing(random.choice(_ERRORS), lambda _arrival, _attempt, at: at < ONSET + lasts, outage=lasts)


def tenant_fails(random, workload, age):
    shop = random.choice(LARGE_SHOPS)
    return _failing("Request failed with status code 401", lambda arrival, *_: arrival.shop == shop, shop=shop)


def retries_rise(random, workload, age):
    """Runs fail, though never a job's last."""
    share = random.uniform(0.5, 0.9)

    def is_struck(arrival, attempt, at):
        return attempt < workload.attempts and chance(arrival, attempt, 5) < share

    return _failing("Timeout of 5000ms exceeded", is_struck, share=share)


def restarts_rise(random, workload, age):
    """Workers die in the middle of jobs, and are started again."""
    share = random.uniform(0.25, 0.7)

    def ending(arrival, attempt, at):
        return (LOST, None) if attempt == 1 < workload.attempts and chance(arrival, 0, 6) < share else None

    return Fault({"share": share}, ending=ending)


def idle_polls(random, workload, age):
    usual_gap = _mean_run(workload) if workload.has_planned_waits else workload.slots / _rate(workload)
    poll = min(max(usual_gap * random.uniform(1.5, 5), 4 * _mean_run(workload)), 30 * MINUTE)
    return Fault({"poll": poll}, poll=poll)


def crowding(random, workload, age):
    count = random.randint(200, _MOST_ADDED)
    seconds = max(age * random.uniform(1.2, 6), HOUR) * workload.slots / count
    added = clump(random, sender(random, BULK_TASK, seconds, spread=0.3), ONSET, count, 60)
    return Fault({"bulk": count, "bulk_run": seconds}, arrivals=sorted(workload.arrivals + added))


_CAPACITY = (workers_stop, runs_slow, slots_lost, surge, hung_job, idle_polls, crowding)
_FAILURES = (all_fail, share_fails, error_burst, tenant_fails, retries_rise, restarts_rise)
FAULTS = {each.__name__.replace("_", "-"): each for each in (none, producer_stops, *_CAPACITY, *_FAILURES)}
