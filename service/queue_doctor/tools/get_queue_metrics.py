from collections.abc import Mapping
from datetime import UTC, datetime

from queue_doctor.model.errors import BadArgumentError, NotFoundError, UnsupportedError
from queue_doctor.model.job import Percentiles, Throughput
from queue_doctor.model.wire import Output, Time
from queue_doctor.text import prose
from queue_doctor.tools.arguments import Name, WindowArguments
from queue_doctor.tools.queue_overview import OverviewArguments, StateCounts, queue_overview
from queue_doctor.tools.tool import Context, tool

_BUCKET_SECONDS = (60, 300, 900, 3600, 6 * 3600, 86_400, 7 * 86_400, 30 * 86_400)
_MOST_BUCKETS = 30


class MetricsArguments(WindowArguments):
    queue: Name
    """The queue's exact name."""


class Bucket(Output):
    start: Time
    completed: int | None
    failed: int | None


class Spread(Output):
    p50: float
    p95: float
    p99: float


class QueueMetrics(Output):
    source: str
    queue: str
    checked_at: Time
    completed: int | None
    failed: int | None
    """For good, in the window. Here and below, null means that the queue system does not record it."""
    wait_seconds: Spread | None
    """From due to started."""
    run_seconds: Spread | None
    bucket_seconds: int
    buckets: list[Bucket]
    """Oldest first. The first and the last are partial."""
    counts: StateCounts
    notes: list[str]


@tool("Queue metrics", route="queue-metrics")
async def get_queue_metrics(context: Context, arguments: MetricsArguments) -> QueueMetrics:
    """For one queue: how many jobs completed and failed for good over time, percentiles of the completed ones' wait
    and run time, and its current counts."""
    overview = await queue_overview.handler(context, OverviewArguments.model_validate(arguments.model_dump()))
    if len(overview.queues) > 1:
        sources = prose.listing(queue.source for queue in overview.queues)
        raise BadArgumentError(f"{sources} each have a queue of this name. Say which, with source.")
    if not overview.queues:
        raise NotFoundError(f"The queue is in no source that could be read. {overview.unchecked[0].reason}")
    [summary] = overview.queues
    selection = await context.doctor.select(summary.source)
    if not selection.sources:
        raise selection.obstacles[0].error
    source, since = selection.sources[0], selection.now - arguments.window
    size = next(size for size in _BUCKET_SECONDS if arguments.window.total_seconds() / size <= _MOST_BUCKETS)
    try:
        throughput = await source.installation.read_throughput(source.reader, arguments.queue, since, size)
    except UnsupportedError as error:
        throughput = Throughput(None, None, notes=[str(error)])

    starts = range(int(since.timestamp()) // size * size, int(selection.now.timestamp()) + 1, size)
    has_history = throughput.completed is not None or throughput.failed is not None
    completed = throughput.completed, throughput.completed_whole_from
    failed = throughput.failed, throughput.failed_whole_from
    return QueueMetrics(
        source=source.name,
        queue=arguments.queue,
        checked_at=selection.now,
        completed=_total(*completed),
        failed=_total(*failed),
        wait_seconds=_spread(throughput.wait_seconds),
        run_seconds=_spread(throughput.run_seconds),
        bucket_seconds=size,
        buckets=[
            Bucket(start=start, completed=_at(*completed, start), failed=_at(*failed, start))
            for start in (datetime.fromtimestamp(seconds, UTC) for seconds in starts if has_history)
        ],
        counts=summary.counts,
        notes=list(throughput.notes),
    )


def _total(series: Mapping[datetime, int] | None, whole_from: datetime | None) -> int | None:
    if series is None:
        return None
    return sum(series.values()) or (None if whole_from else 0)


def _at(series: Mapping[datetime, int] | None, whole_from: datetime | None, start: datetime) -> int | None:
    """Finding nothing means 0 only where every job would have been on record."""
    if series is None:
        return None
    return series.get(start) or (None if whole_from and start < whole_from else 0)


def _spread(percentiles: Percentiles | None) -> Spread | None:
    return Spread(**{name: round(value, 3) for name, value in vars(percentiles).items()}) if percentiles else None
