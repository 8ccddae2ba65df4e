from collections import defaultdict
from dataclasses import replace
from itertools import pairwise

import pytest

from tests.accuracy.causes import CAUSES, names_cause
from tests.accuracy.faults import FAULTS, Fault
from tests.accuracy.harm import HARMS
from tests.accuracy.model import HOUR, LOST, ONSET, SUCCEEDED, Library
from tests.accuracy.scenes import draw
from tests.accuracy.workloads import WORKLOADS

LIBRARY = Library(pickup=2, retries_keep_their_place=True)
REAL_FAULTS = [name for name in FAULTS if name != "none"]
PAIRS = [(list(WORKLOADS)[number % len(WORKLOADS)], fault) for number, fault in enumerate(FAULTS)]


def starts_before(history, time):
    return sorted((run.started, job.arrival.luck) for job in history.jobs for run in job.runs if run.started < time)


@pytest.mark.parametrize(("workload", "fault"), PAIRS)
def test_runs_keep_to_their_jobs_and_slots(workload, fault):
    scene, by_slot = draw(1, workload, fault, LIBRARY), defaultdict(list)
    for job in scene.history.jobs:
        assert len(job.runs) <= scene.workload.attempts
        assert all(job.arrival.at <= run.due <= run.started <= min(run.ended, scene.history.now) for run in job.runs)
        assert all(first.ended <= then.due and first.outcome != SUCCEEDED for first, then in pairwise(job.runs))
        assert (job.state == "running") == any(run.ended > scene.history.now for run in job.runs)
        for run in job.runs:
            by_slot[run.slot] += [run] if run.outcome != LOST else []
    assert len(by_slot) <= scene.workload.slots
    for runs in by_slot.values():
        assert all(first.ended <= then.started for first, then in pairwise(sorted(runs, key=lambda run: run.started)))


@pytest.mark.parametrize(("workload", "fault"), PAIRS)
def test_a_fault_changes_nothing_before_it_begins(workload, fault):
    scene = draw(2, workload, fault, LIBRARY)
    assert starts_before(scene.history, ONSET) == starts_before(replace(scene, fault=Fault()).history, ONSET)


def test_a_later_look_sees_the_same_past():
    scene = draw(3, "flaky", "runs-slow", LIBRARY, HOUR)
    now = scene.history.now
    assert starts_before(replace(scene, age=5 * HOUR).history, now) == starts_before(scene.history, now)


def test_a_seed_decides_its_scene():
    first, again, other = (draw(seed, "bursty", "surge", LIBRARY).history for seed in (4, 4, 5))
    assert first == again != other


@pytest.mark.parametrize("workload", ["office-hours", "scale-to-zero"])
def test_jobs_start_only_while_workers_are_up(workload):
    history = draw(6, workload, "none", LIBRARY).history
    assert all(any(start <= run.started <= end for start, end in history.shifts) for run in history.runs_since(0))


@pytest.mark.parametrize("fault", REAL_FAULTS)
def test_a_fault_without_effect_does_no_harm(fault):
    scene = draw(7, "rare-cron", "none", LIBRARY, 20 * HOUR)
    assert not HARMS[fault](scene.workload, scene.history, scene.history)


def test_a_stopped_producer_does_harm_only_once_jobs_are_missed():
    assert draw(8, "steady", "producer-stops", LIBRARY, 10 * HOUR).harm
    assert not draw(8, "steady", "producer-stops", LIBRARY, 60).harm


def test_every_fault_has_a_harm_and_a_cause():
    assert set(HARMS) == set(CAUSES) == set(REAL_FAULTS)


def test_a_failing_tenant_must_be_named():
    scene = draw(9, "rare-cron", "tenant-fails", LIBRARY)
    slices = (None, *({"by": "payload.shop", "value": shop} for shop in ("shop-0", scene.fault.about["shop"])))
    named = [names_cause({"rule": "failure-rate", "evidence": {"slice": each}}, scene) for each in slices]
    assert named == [False, False, True]
