"""Plays a workload and a fault up to a moment. It is causal: a later look changes nothing before it."""

import heapq
import math
from bisect import bisect_right

from tests.accuracy.model import FAILED, HOUR, LOST, MINUTE, ONSET, SUCCEEDED, History, Job, Run, chance

_EXPIRIES = (15 * MINUTE, HOUR, 4 * HOUR, 23 * HOUR)
_LONGEST_SLOW_RUN = 3 * HOUR
_IDLE_BEFORE_LEAVING = 5 * MINUTE


class _Workers:
    """Knows when each slot can next take a job."""

    def __init__(self, workload, fault):
        self._cold_start, self._fault = workload.cold_start, fault
        self._free = [-math.inf] * workload.slots
        self.shifts = [] if workload.cold_start else list(workload.shifts or [(0, math.inf)])

    def next_start(self, due):
        slots = range(len(self._free))
        start, slot = self._earliest(due, slots)
        if start >= ONSET and self._fault.slots is not None:
            return self._earliest(due, slots[: self._fault.slots]) if self._fault.slots else (math.inf, None)
        return start, slot

    def _earliest(self, due, slots):
        slot = min(slots, key=self._free.__getitem__)
        at = max(due, self._free[slot])
        shift = bisect_right(self.shifts, at, key=lambda each: each[1])
        if shift == len(self.shifts):
            if not self._cold_start or at == math.inf:
                return math.inf, slot
            self.shifts.append((at + self._cold_start, at + self._cold_start + _IDLE_BEFORE_LEAVING))
        return max(at, self.shifts[shift][0]), slot

    def occupy(self, slot, start, until):
        self._free[slot] = max(until, start + self._fault.poll) if start >= ONSET else until
        if self._cold_start:
            began, leaves = self.shifts[-1]
            self.shifts[-1] = (began, max(leaves, self._free[slot] + _IDLE_BEFORE_LEAVING))


def _expiry(longest_run):
    return next((each for each in _EXPIRIES if each > 1.5 * longest_run), _EXPIRIES[-1])


def _attempt(arrival, attempt, start, workload, fault):
    """Returns how long the run holds its slot, its outcome and its error."""
    seconds, ending = arrival.seconds, None
    if seconds == math.inf:
        return (seconds if attempt == 1 else 1), SUCCEEDED, None
    seconds *= 0.9 + 0.2 * chance(arrival, attempt, 7)
    if start >= ONSET:
        seconds = max(seconds, min(seconds * fault.slowdown, _LONGEST_SLOW_RUN))
        ending = fault.ending(arrival, attempt, start)
    if not ending and (error := workload.error(arrival, attempt, start)):
        ending = FAILED, error
    return (seconds * chance(arrival, attempt, 8), *ending) if ending else (seconds, SUCCEEDED, None)


def simulate(workload, fault, library, now):
    arrivals = workload.arrivals if fault.arrivals is None else fault.arrivals
    jobs = [Job(arrival, arrival.at) for arrival in arrivals if arrival.at <= now]
    coming = [(job.due, number) for number, job in enumerate(jobs)]
    workers, longest = _Workers(workload, fault), max(arrival.seconds for arrival in workload.arrivals)
    takes_back_after = library.takes_back_after or _expiry(longest) + 30
    ready, start = [], -math.inf
    while coming or ready:
        # The last digits of a due time stand in for its place between two polls.
        seen = start if ready else max(start, coming[0][0] + library.pickup * (coming[0][0] * 1000 % 1))
        start, slot = workers.next_start(seen)
        if start > now:
            break
        while coming and coming[0][0] <= start:
            due, number = heapq.heappop(coming)
            heapq.heappush(ready, (number if library.retries_keep_their_place else due, number))
        _, number = heapq.heappop(ready)
        job = jobs[number]
        attempt = len(job.runs) + 1
        seconds, outcome, error = _attempt(job.arrival, attempt, start, workload, fault)
        workers.occupy(slot, start, start + seconds + 0.005)
        longest = max(longest, seconds)
        if library.takes_back_live_runs and seconds > takes_back_after:
            outcome, error = LOST, None
        ended = start + (max(takes_back_after, seconds + 60) if outcome == LOST else seconds)
        if library.takes_back_live_runs:
            ended = min(ended, start + takes_back_after)
        job.runs.append(Run(job.due, start, ended, outcome, error, slot))
        if ended > now:
            job.state = "running"
        elif outcome == SUCCEEDED or attempt >= workload.attempts:
            job.state = "completed" if outcome == SUCCEEDED else "failed"
        else:
            pause = library.backoff(workload.backoff, attempt, chance(job.arrival, attempt, 10))
            job.due = ended + (pause if outcome == FAILED else 0)
            heapq.heappush(coming, (job.due, number))
    # The queue is taken to have an expiry that its runs fit in, so that none times out.
    return History(now, jobs, [shift for shift in workers.shifts if shift[0] <= now], _expiry(longest))
