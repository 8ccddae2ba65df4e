"""Figures about finished jobs, for the tools. A diagnosis needs none of them."""

import math
from collections.abc import Mapping, Sequence
from datetime import datetime

from queue_doctor.backends.declaration import NONE_KEPT, Phase, System
from queue_doctor.backends.reader.completions import kept_since, whole_from
from queue_doctor.backends.reader.fact import ReadRows, seconds_between
from queue_doctor.backends.reader.jobs import jobs_in
from queue_doctor.backends.reader.storage import sample_share
from queue_doctor.db.sql import bound, epoch, optional_time, rows_as_json, time_of
from queue_doctor.model.job import Percentiles, Throughput
from queue_doctor.model.queues import Finished

_MOST_COUNTED = 2_000_000
_SAMPLE_PAGES = 8000


async def read_finished(
    read: ReadRows, system: System, queues: Sequence[str], since: datetime
) -> Mapping[str, Finished]:
    """A figure that would take more rows than its limit is unknown, and so are completions where none is kept."""
    share = sample_share(system, _SAMPLE_PAGES)
    figures = {
        "completed": (Phase.COMPLETED, None, _MOST_COUNTED),
        "cancelled": (Phase.CANCELLED, None, _MOST_COUNTED),
        "in_window": (
            Phase.COMPLETED,
            bound(since),
            system.most_dated_jobs if system.dates_are_looked_up else _MOST_COUNTED,
        ),
    }
    columns = [
        f"""(SELECT json_object_agg(queue, jobs) FROM (
             SELECT queue, count(*) AS jobs FROM (
                 SELECT * FROM {jobs_in(system, phase, "queue", queues=queues, since=start, sample=share)} AS job
                 LIMIT {most}) AS job GROUP BY 1) AS counted) AS {name}"""
        for name, (phase, start, most) in figures.items()
        if phase in system.rows
    ]
    [row] = await read(
        "the finished jobs", f"SELECT {', '.join(columns)}, {rows_as_json(kept_since(system, queues))} AS kept"
    )
    kept = whole_from(row["kept"])

    def figure(name: str, queue: str) -> int | None:
        counts: dict[str, int] = row.get(name) or {}
        is_kept = name == "cancelled" or kept[queue] < math.inf or (name == "completed" and queue in counts)
        is_known = name in row and is_kept and sum(counts.values()) < figures[name][2]
        return round(counts.get(queue, 0) / share) if is_known else None

    return {
        queue: Finished(figure("completed", queue), figure("cancelled", queue), figure("in_window", queue), share < 1)
        for queue in queues
    }


async def read_throughput(
    read: ReadRows, system: System, queue: str, since: datetime, size: int, most: int = _MOST_COUNTED
) -> Throughput:
    most = system.most_dated_jobs if system.dates_are_looked_up or system.finished_jobs_are_logged else most

    def latest(phase: Phase | Sequence[Phase], columns: str) -> str:
        is_own = f"home = {bound(queue)}" if system.columns.origin_queue else None
        return jobs_in(system, phase, columns, queues=[queue], since=bound(since), where=is_own, latest=most)

    def buckets(jobs: str) -> str:
        start, first = f"floor({epoch('finished_at')} / {size}) * {size}", epoch("min(finished_at)")
        return rows_as_json(f"SELECT {start} AS start, count(*) AS jobs, {first} AS first_at FROM {jobs} GROUP BY 1")

    def percentiles(seconds: str) -> str:
        ordered = f"percentile_cont(ARRAY[0.5, 0.95, 0.99]) WITHIN GROUP (ORDER BY greatest(0, {seconds}))"
        return f"(SELECT to_json({ordered}) FROM completed WHERE started_at IS NOT NULL AND {seconds} IS NOT NULL)"

    select = f"SELECT {buckets(latest(system.failed_phases, 'finished_at') + ' AS job')} AS failed"
    if Phase.COMPLETED in system.rows:
        select = f"""
            WITH completed AS MATERIALIZED {latest(Phase.COMPLETED, "waited_seconds started_at finished_at")}
            {select}, {buckets("completed")} AS completed, {percentiles("waited_seconds")} AS waits,
            {percentiles(seconds_between("started_at", "finished_at"))} AS runs,
            {system.kept_since(bound(queue))} IS NOT NULL AS keeps_completed
        """
    [row] = await read("the finished jobs", select)

    def counted(name: str) -> dict[datetime, int]:
        return {time_of(each["start"]): each["jobs"] for each in row[name]}

    def cut_at(name: str) -> datetime | None:
        is_cut = sum(each["jobs"] for each in row.get(name, ())) >= most
        return optional_time(min(each["first_at"] for each in row[name]) if is_cut else None)

    cut = [f"Only the latest {most:,} completed jobs, and as many failed, were read."]
    return Throughput(
        completed=counted("completed") if row.get("keeps_completed") else None,
        failed=None if system.rows[Phase.FAILED] is NONE_KEPT else counted("failed"),
        wait_seconds=Percentiles(*row["waits"]) if row.get("waits") else None,
        run_seconds=Percentiles(*row["runs"]) if row.get("runs") else None,
        notes=[*system.throughput_notes, *(cut if cut_at("completed") or cut_at("failed") else ())],
        completed_whole_from=cut_at("completed"),
        failed_whole_from=cut_at("failed"),
    )
