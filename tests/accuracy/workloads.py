"""Healthy queues of several kinds. Each function takes a random source and the time at which the queue is looked at."""

import math

from tests.accuracy.arrivals import clump, log_uniform, poisson, sender
from tests.accuracy.model import DAY, END, HOUR, MINUTE, Workload, chance

_WEEK = 7 * DAY
_EVERYDAY_ERRORS = (
    "Order {n} was not found",
    "Validation failed for order {n}: address is required",
    "Cannot read properties of undefined (reading 'postcode')",
)
_PASSING_ERRORS = ("socket hang up", "deadlock detected", "connect ETIMEDOUT 10.0.3.7:443")


def _workload(random, arrivals, slots, about, *, upstream=None, attempts=None, **traits):
    """Most queues lose a job to bad data now and then, and retry a few."""
    doomed, passing = random.choice((0, 0.002, 0.005, 0.015)), random.choice((0, 0.005, 0.02, 0.04))
    attempts = attempts or random.choice((1, 3, 3, 3, 5))

    def error(arrival, attempt, at):
        if chance(arrival, 0, 1) < doomed:
            return _EVERYDAY_ERRORS[arrival.luck % 3]
        if attempts > 1 and chance(arrival, attempt, 2) < passing:
            return _PASSING_ERRORS[arrival.luck % 3]
        return upstream and upstream(arrival, attempt, at)

    backoff = random.choice((5, 15, 30, 60))
    about |= {"slots": slots, "attempts": attempts, "backoff": backoff, "doomed": doomed, "passing": passing}
    return Workload(
        sorted(each for each in arrivals if each.at < END), slots, attempts, backoff, error, about, **traits
    )


def _sized(random, peak_rate):
    """Slots and a mean run time. A third of queues have far more capacity than they need."""
    slots = random.choice((1, 2, 3, 4, 4, 6, 8))
    if random.random() < 1 / 3:
        return slots, log_uniform(random, 0.2, 15)
    return slots, min(random.uniform(0.25, 0.6) * slots / peak_rate, random.uniform(1, 8) * MINUTE)


def _rate(random):
    return log_uniform(random, 5, 32) / HOUR


def steady(random, now):
    rate = _rate(random)
    slots, seconds = _sized(random, rate)
    send = sender(random, "send_receipt", seconds)
    is_even = random.random() < 0.25
    times = (n / rate + random.random() for n in range(int(END * rate))) if is_even else poisson(random, rate)
    return _workload(random, map(send, times), slots, {"per_hour": rate * HOUR, "run": seconds, "even": is_even})


def bursty(random, now):
    a_day, size, slots = random.uniform(3, 10), random.randint(15, 60), random.choice((1, 2, 4, 6))
    seconds = log_uniform(random, 1, 30) * MINUTE * slots / size
    send = sender(random, "import_row", seconds)
    bursts = list(poisson(random, a_day / DAY))
    # Left to chance, hardly any scene would be looked at during a burst.
    if random.random() < 0.3:
        bursts.append(now - random.uniform(1, 20) * MINUTE)
    arrivals = [send(at) for at in poisson(random, random.uniform(1, 5) / HOUR)]
    for at in bursts:
        arrivals += clump(random, send, at, round(size * random.uniform(0.4, 1.6)), random.uniform(5, 180))
    return _workload(random, arrivals, slots, {"bursts_a_day": a_day, "burst": size, "run": seconds})


def _by_day(random, peak, night, weekend, clock, start=0):
    """Times that peak at 14:00. `clock` is the time of the week at which the simulation began, from Monday 00:00."""
    for at in poisson(random, peak, start):
        local = (at + clock) % _WEEK
        height = max(0, math.cos((local - 14 * HOUR) / DAY * 2 * math.pi) + 0.4) / 1.4
        if random.random() < (night + (1 - night) * height) * (weekend if local >= 5 * DAY else 1):
            yield at


def _local_time(seconds):
    day = ("Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun")[int(seconds % _WEEK // DAY)]
    return f"{day} {seconds % DAY // HOUR:02.0f}:{seconds % HOUR // MINUTE:02.0f}"


def daily(random, now):
    peak, clock = log_uniform(random, 15, 70) / HOUR, random.uniform(0, _WEEK)
    night, weekend = random.choice((0, 0.03, 0.15)), random.choice((1, 0.3, 0.05, 0))
    slots, seconds = _sized(random, peak)
    arrivals = map(sender(random, "confirm_order", seconds), _by_day(random, peak, night, weekend, clock))
    about = {"peak_per_hour": peak * HOUR, "night": night, "weekend": weekend, "run": seconds}
    return _workload(random, arrivals, slots, about | {"local_time": _local_time(now + clock)})


def office_hours(random, now):
    """Work comes at all hours, and the worker runs only by day."""
    peak, clock = log_uniform(random, 8, 40) / HOUR, random.uniform(0, _WEEK)
    hours, days = random.randint(8, 12), random.choice((5, 7, 7))
    slots, seconds = _sized(random, 2 * peak)
    # The oldest jobs that are kept may have waited through a weekend before that.
    times = _by_day(random, peak, 0.3, 0.2 if days == 5 else 1, clock, -3 * DAY)
    arrivals = list(map(sender(random, "print_label", seconds), times))
    open_days = [day for day in range(-7, 21) if day % 7 < days]
    openings = [day * DAY + 8 * HOUR - clock + random.uniform(0, 4 * MINUTE) for day in open_days]
    shifts = [(start, start + hours * HOUR) for start in openings]
    about = {"peak_per_hour": peak * HOUR, "run": seconds, "open": f"08-{8 + hours}", "days": days}
    about["local_time"] = _local_time(now + clock)
    return _workload(random, arrivals, slots, about, shifts=shifts, has_planned_waits=True)


def nightly(random, now):
    size, slots, lasts = random.randint(60, 600), random.choice((1, 2, 4, 8)), log_uniform(random, 20, 240) * MINUTE
    # Half are looked at while the batch runs, or soon after.
    ago = random.uniform(0, 1.5 * lasts if random.random() < 0.5 else DAY)
    send, arrivals = sender(random, "build_statement", lasts * slots / size), []
    for day in range(-9, 2):
        if (at := now - ago + day * DAY + random.uniform(0, 2 * MINUTE)) > 0:
            arrivals += clump(random, send, at, round(size * random.uniform(0.85, 1.15)), 30)
    about = {"batch": size, "lasts": lasts, "run": lasts * slots / size, "batch_ago": ago}
    return _workload(random, arrivals, slots, about, is_punctual=True, has_planned_waits=True)


def rare_cron(random, now):
    period = random.choice((0.5, 1, 1, 3, 6, 24)) * HOUR
    seconds, first = log_uniform(random, 2, min(period / 8, 30 * MINUTE)), random.uniform(0, period)
    send = sender(random, "sync_ledger", seconds, spread=0.25)
    arrivals = [send(first + tick * period + random.random()) for tick in range(int(END / period) + 1)]
    return _workload(random, arrivals, random.choice((1, 2)), {"period": period, "run": seconds}, is_punctual=True)


def mixed(random, now):
    """Many quick jobs and a few slow ones share the slots."""
    rate, slots = log_uniform(random, 12, 32) / HOUR, random.choice((2, 3, 4, 6))
    slow = min(random.uniform(0.2, 0.45) * slots / (0.1 * rate), 15 * MINUTE)
    tasks = {
        "send_email": (0.6, log_uniform(random, 0.2, 3)),
        "resize_image": (0.3, log_uniform(random, 5, 60)),
        "render_video": (0.1, slow),
    }
    arrivals = []
    for task, (share, seconds) in tasks.items():
        arrivals += map(sender(random, task, seconds), poisson(random, rate * share))
    return _workload(random, arrivals, slots, {"per_hour": rate * HOUR, "slowest_run": slow})


def flaky(random, now):
    """Runs fail all the time, and retries get nearly every job through."""
    rate, kind, share = (
        _rate(random) * 0.7,
        random.choice(("random", "spells", "not ready")),
        random.uniform(0.15, 0.45),
    )
    slots, seconds = _sized(random, 3 * rate)
    bad_spells = {spell for spell in range(int(END // 300) + 1) if random.random() < share / 4}

    def upstream(arrival, attempt, at):
        if kind == "not ready":
            return "Export {n} is not ready yet" if attempt <= 1 + arrival.luck % 4 else None
        odds = share if kind == "random" else 0.9 if at // 300 in bad_spells else 0.03
        return "Request failed with status code 503" if chance(arrival, attempt, 3) < odds else None

    arrivals = list(map(sender(random, "call_partner", seconds), poisson(random, rate)))
    about = {"per_hour": rate * HOUR, "run": seconds, "flaky": kind, "share": share}
    return _workload(random, arrivals, slots, about, upstream=upstream, attempts=random.choice((6, 8)))


def scale_to_zero(random, now):
    a_day, size, slots = log_uniform(random, 8, 50), random.randint(3, 12), random.choice((1, 2, 4))
    seconds, cold_start = log_uniform(random, 2, 120), log_uniform(random, 0.5, 12) * MINUTE
    send, arrivals = sender(random, "transcribe_call", seconds), []
    for at in poisson(random, a_day / DAY):
        arrivals += clump(random, send, at, random.randint(1, 2 * size), 120)
    about = {"clumps_a_day": a_day, "clump": size, "run": seconds, "cold_start": cold_start}
    return _workload(random, arrivals, slots, about, cold_start=cold_start)


def neighbour(random):
    """The healthy queue beside each scene, which has workers of its own."""
    arrivals = list(map(sender(random, "refresh_cache", 1.5), range(0, int(END), 30 * MINUTE)))
    return Workload(arrivals, 2, 3, 5, lambda *_: None, {})


WORKLOADS = {
    each.__name__.replace("_", "-"): each
    for each in (steady, bursty, daily, office_hours, nightly, rare_cron, mixed, flaky, scale_to_zero)
}
