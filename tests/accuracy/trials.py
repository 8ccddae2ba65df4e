"""Plays scenes in each system, diagnoses each once as a new install would, and judges the answer."""

import gc
import math
import os
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import product
from multiprocessing import get_context

from tests.accuracy.causes import names_cause
from tests.accuracy.faults import FAULTS
from tests.accuracy.model import MINUTE
from tests.accuracy.scenes import draw
from tests.accuracy.systems import SYSTEMS
from tests.accuracy.workloads import WORKLOADS
from tests.support.servers import fresh_lab

MOST_DUE, LONGEST_WAIT = 100, 15 * MINUTE
"""The plain alert fires above either."""
LADDER = (10, 20, 40, 80, 160, 320)
"""Ages of a fault, in minutes."""
TIMED_FAULTS = ("producer-stops", "workers-stop", "runs-slow", "surge", "all-fail")
_TIMED_WORKLOADS = ("steady", "daily", "mixed")
_HEALTHY_SCENES = 5
_PROCESSES = 2
_DRAWS = 5
"""How often a workload and a fault are drawn, at most, in search of a scene in which the fault has done harm."""


@dataclass(frozen=True)
class Trial:
    system: str
    workload: str
    fault: str
    is_alarm: bool
    """With a fault, only an alarm on its queue counts."""
    is_cause_first: bool
    is_plain_alarm: bool
    is_complete: bool
    story: str

    @property
    def mistake(self):
        if self.fault == "none":
            return "FALSE ALARM" if self.is_alarm else None
        return None if self.is_cause_first else "WRONG CAUSE" if self.is_alarm else "MISS"


@dataclass(frozen=True)
class Timing:
    """The youngest ages on the ladder at which a fault raises an alarm. Infinite if it never does."""

    system: str
    fault: str
    minutes: float
    plain_minutes: float


@dataclass
class Results:
    trials: list = field(default_factory=list)
    timings: list = field(default_factory=list)
    dropped: int = 0


def _plain_alarm(scene):
    waits = scene.history.waits()
    return len(waits) > MOST_DUE or max(waits, default=0) > LONGEST_WAIT


def _in_short(finding):
    told = [
        f"{name}={finding['evidence'][name]}" for name in ("kind", "changed", "slice") if name in finding["evidence"]
    ]
    return f"{finding['rule']} ({', '.join([finding['severity'], *told])}): {finding['summary']}"


def _judge(name, system, workload, scene):
    system.write(scene)
    report = system.lab.diagnose(audit_log=os.devnull)
    findings, queues, is_faulty = report["findings"], system.queues(scene), scene.fault_name != "none"
    alarms = [each for each in findings if each["severity"] in ("warning", "critical")]
    is_alarm = any(not is_faulty or queues & set(each["queues"]) for each in alarms)
    is_first = is_faulty and is_alarm and bool(queues & set(findings[0]["queues"])) and names_cause(findings[0], scene)
    lines = [scene.describe(), *([f"harm: {scene.harm}"] if is_faulty else [])]
    lines += [] if report["complete"] else [f"incomplete: {report['summary']}"]
    lines += [_in_short(each) for each in findings]
    verdicts = (is_alarm, is_first, _plain_alarm(scene), report["complete"])
    return Trial(name, workload, scene.fault_name, *verdicts, "\n".join(lines))


def _harmful(key, workload, fault, library, age=None):
    """Returns a scene if one was found, and how many harmless ones came before it."""
    for number in range(_DRAWS):
        if (scene := draw(f"{key} {number}", workload, fault, library, age)).harm:
            return scene, number
    return None, _DRAWS


def _time(name, system, workload, scene):
    """The same fault is looked at later and later."""
    rungs = [(minutes, replace(scene, age=minutes * MINUTE)) for minutes in LADDER]
    noticed = next((minutes for minutes, each in rungs if _judge(name, system, workload, each).is_alarm), math.inf)
    plain = next((minutes for minutes, each in rungs if _plain_alarm(each)), math.inf)
    return Timing(name, scene.fault_name, noticed, plain)


def _play(system, name, seed, workloads, faults):
    results, key = Results(), f"{seed} {name}"
    for workload, fault in product(workloads, faults):
        if fault == "none":
            scenes = [draw(f"{key} {number}", workload, fault, system.library) for number in range(_HEALTHY_SCENES)]
        else:
            scene, dropped = _harmful(key, workload, fault, system.library)
            scenes = [scene] if scene else []
            results.dropped += dropped
        results.trials += [_judge(name, system, workload, scene) for scene in scenes]
    for number, fault in enumerate(TIMED_FAULTS):
        workload = _TIMED_WORKLOADS[(seed + number + list(SYSTEMS).index(name)) % len(_TIMED_WORKLOADS)]
        if workload in workloads and fault in faults:
            scene, _ = _harmful(f"{key} timed", workload, fault, system.library, LADDER[-1] * MINUTE)
            results.timings += [_time(name, system, workload, scene)] if scene else []
    return results


def _in_own_database(server_url, node, seed, workloads, faults, name):
    # The simulation makes many objects and no cycles, so frequent collections would only slow it.
    gc.freeze()
    gc.set_threshold(50_000)
    with fresh_lab(server_url, node) as lab:
        return _play(SYSTEMS[name](lab), name, seed, workloads, faults)


def measure(server_url, node, seed, systems=SYSTEMS, workloads=WORKLOADS, faults=FAULTS):
    total, play = Results(), partial(_in_own_database, server_url, node, seed, list(workloads), list(faults))
    with ProcessPoolExecutor(_PROCESSES, get_context("spawn")) as pool:
        for results in pool.map(play, systems):
            total.trials += results.trials
            total.timings += results.timings
            total.dropped += results.dropped
    return total
