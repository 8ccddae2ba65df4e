"""Which findings name which planted cause."""

from tests.accuracy.faults import BULK_TASK

_FAILURES = (("failure-rate", {}), ("retry-storm", {}))


def _behind(changed):
    return [(rule, {"changed": {changed}}) for rule in ("queue-not-draining", "backlog-growing")]


# Each fault's rules, with the values that their evidence may have.
CAUSES = {
    "producer-stops": [("arrivals-changed", {"kind": {"stopped", "fell"}}), ("missed-schedule", {})],
    "workers-stop": [("queue-not-draining", {"kind": {"no_consumer", "stopped"}})],
    "runs-slow": [("run-time-changed", {"kind": {"slower", "still_running"}}), *_behind("run_time")],
    "slots-lost": _behind("concurrency"),
    "surge": [("arrivals-changed", {"kind": {"surged"}}), *_behind("arrivals")],
    "hung-job": [("run-time-changed", {"kind": {"still_running"}}), ("stuck-jobs", {}), *_behind("long_jobs")],
    "idle-polls": _behind("polling"),
    "crowding": [("crowded-out", {}), *_behind("crowding")],
    "all-fail": _FAILURES,
    "share-fails": _FAILURES,
    "error-burst": _FAILURES,
    "tenant-fails": _FAILURES,
    "retries-rise": [("failure-rate", {"kind": {"risen", "piling_up"}}), ("retry-storm", {}), ("restarts-rising", {})],
    "restarts-rise": [("restarts-rising", {}), ("poison-job", {}), ("stuck-jobs", {})],
}


def names_cause(finding, scene):
    evidence = finding["evidence"]
    named = evidence.get("slice") or {}
    if scene.fault_name == "tenant-fails" and (named.get("by"), named.get("value")) != (
        "payload.shop",
        scene.fault.about["shop"],
    ):
        return False
    # Where a task is only a payload field, naming it is all that can be said.
    if scene.fault_name == "crowding" and named.get("value") == BULK_TASK:
        return True
    return any(
        finding["rule"] == rule and all(evidence.get(name) in values for name, values in wanted.items())
        for rule, wanted in CAUSES[scene.fault_name]
    )
