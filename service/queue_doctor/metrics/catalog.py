"""Every metric, with its labels and meaning. These names are a promise."""

from dataclasses import dataclass

MOST_QUEUES = 500
MOST_FINDINGS = 200


@dataclass(frozen=True)
class Metric:
    name: str
    labels: tuple[str, ...]
    meaning: str
    kind: str = "gauge"


METRICS: list[Metric] = []


def _metric(name: str, labels: str, meaning: str, kind: str = "gauge") -> Metric:
    METRICS.append(Metric(f"queue_doctor_{name}", tuple(labels.split()), meaning, kind))
    return METRICS[-1]


FINDINGS = _metric(
    "findings",
    "source rule severity",
    "Findings that are not silenced. 0 for a rule that was checked, and no series for one that was not, "
    "or whose finding may be worse than what could be read shows.",
)
FINDING_INFO = _metric(
    "finding_info",
    "source rule severity queue root ongoing",
    f"1 for each such finding, up to {MOST_FINDINGS}, most urgent first. The queue is empty for a fault of several.",
)
RULE_UNCHECKED = _metric(
    "rule_unchecked", "source rule cause", "1 for a rule that could not be checked, or not wholly."
)
DATABASE_UP = _metric("database_up", "database", "Whether the database answered the last refresh. Always present.")
SOURCE_COMPLETE = _metric("source_complete", "source", "Whether the last read of the source was whole.")
LAST_SUCCESS = _metric("last_success_timestamp_seconds", "source", "When the source was last read whole.")
QUEUE_JOBS = _metric(
    "queue_jobs",
    "source queue state",
    f"Jobs that are waiting, deferred, blocked, retrying, active or failed, for the {MOST_QUEUES} fullest queues.",
)
QUEUE_OLDEST_WAIT = _metric(
    "queue_oldest_wait_seconds", "source queue", "How long the longest-waiting job has been due, or 0 if none is."
)
QUEUE_FINDINGS = _metric(
    "queue_findings", "source queue severity", f"Findings that are not silenced, in up to {MOST_QUEUES} series."
)
SIGNS = {
    name: _metric(f"sign_{name}", "source queue reading", f"{meaning} The reading is `now` or `usual`.")
    for name, meaning in {
        "arrivals_per_minute": "Jobs that became due, over the last 20 minutes.",
        "wait_seconds": "The age of the oldest due job. The usual is the highest that it reaches at this time.",
        "run_seconds": "How long a typical job took, over the last 20 minutes.",
        "failed_share": "The share of the jobs that failed for good, over the last 20 minutes.",
        "starts_per_job": "How often a job was started before it completed, over the last 20 minutes.",
    }.items()
}
"""By the field of `Signs` that each gives."""
HISTORY_OK = _metric("history_ok", "", "0 while the history file cannot be used, and memory takes its place.")
SERIES_OMITTED = _metric("series_omitted", "metric", "Series that were left out of a metric to keep it bounded.")
LAST_REFRESH = _metric(
    "last_refresh_timestamp_seconds", "", "When a refresh last ended, well or not. 0 before the first."
)
REFRESH_INTERVAL = _metric(
    "refresh_interval_seconds", "", "The pause between refreshes. It grows when a diagnosis is slow."
)
SETTINGS_OK = _metric("settings_ok", "", "0 while a changed file is bad, and the last good settings are in use.")
BUILD_INFO = _metric("build_info", "version", "Always 1.")
REQUEST_DURATION = _metric("http_request_duration_seconds", "route status", "Time to answer a request.", "histogram")
QUERY_DURATION = _metric("query_duration_seconds", "database read", "Time that a database read took.", "histogram")
