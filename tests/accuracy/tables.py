"""Prints the results, each figure beside that of a plain alert."""

import math
from statistics import median_low

from tests.accuracy.faults import FAULTS
from tests.accuracy.model import MINUTE
from tests.accuracy.systems import SYSTEMS
from tests.accuracy.trials import LADDER, LONGEST_WAIT, MOST_DUE, TIMED_FAULTS
from tests.accuracy.workloads import WORKLOADS

_HEADINGS = ("faulty", "noticed", "cause first", "healthy", "false alarms", "minutes to notice")


def percent(trials, verdict):
    return 100 * sum(getattr(trial, verdict) for trial in trials) / len(trials)


def split(trials):
    """The faulty, and the healthy."""
    return [each for each in trials if each.fault != "none"], [each for each in trials if each.fault == "none"]


def _alarms(trials, digits):
    if not trials:
        return "-"
    return f"{percent(trials, 'is_alarm'):.{digits}f}% ({percent(trials, 'is_plain_alarm'):.{digits}f}%)"


def _median(minutes):
    middle = median_low(minutes)
    return f">{LADDER[-1]}" if middle == math.inf else str(middle)


def _row(label, trials, timings):
    faulty, healthy = split(trials)
    cause = f"{percent(faulty, 'is_cause_first'):.0f}%" if faulty else "-"
    time = "-"
    if timings:
        time = f"{_median(each.minutes for each in timings)} ({_median(each.plain_minutes for each in timings)})"
    _line(label, (len(faulty), _alarms(faulty, 0), cause, len(healthy), _alarms(healthy, 1), time))


def _line(label, cells):
    print(f"    {label:<15}" + "".join(f"{cell:>{w}}" for cell, w in zip(cells, (7, 13, 13, 9, 17, 19), strict=True)))


def show(results):
    print(
        f"  In brackets: a plain alert on over {MOST_DUE} due jobs, or one due for over {LONGEST_WAIT // MINUTE} min."
    )
    for column, values in (("system", SYSTEMS), ("fault", FAULTS), ("workload", WORKLOADS)):
        print()
        _line(column, _HEADINGS)
        for value in values:
            if trials := [each for each in results.trials if getattr(each, column) == value]:
                _row(value, trials, [each for each in results.timings if getattr(each, column, None) == value])
        if column == "system":
            _row("total", results.trials, results.timings)
    print(f"\n  {results.dropped} scenes were dropped, as their fault had done no harm yet.")
    print(f"  Minutes to notice: the median of {len(results.timings)} faults ({', '.join(TIMED_FAULTS)}),")
    print(f"  each looked at after {', '.join(map(str, LADDER))} minutes.")
    if incomplete := sum(not trial.is_complete for trial in results.trials):
        print(f"  {incomplete} diagnoses were incomplete.")
