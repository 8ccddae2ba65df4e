"""Holds the latest samples, and keeps them fresh."""

import asyncio
import logging
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from prometheus_client import CollectorRegistry, Histogram, disable_created_metrics, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from queue_doctor import __version__
from queue_doctor.diagnosis.cost import rest_after
from queue_doctor.diagnosis.databases import Endpoint
from queue_doctor.diagnosis.doctor import Doctor, Examination
from queue_doctor.metrics import catalog
from queue_doctor.metrics.samples import Sample, is_whole, samples_of
from queue_doctor.model.errors import DoctorError
from queue_doctor.model.snapshot import DEFAULT_WINDOW, Cause
from queue_doctor.rules import RULES

logger = logging.getLogger(__name__)

_BUCKETS = (0.005, 0.025, 0.1, 0.25, 1, 2.5, 5, 10, 30)
_SLACK_SECONDS = 10
_RATIONED_SLACK_SECONDS = 300


class Exporter(Collector):
    def __init__(self, doctor: Doctor) -> None:
        self.settings_ok = True
        self._doctor = doctor
        self._diagnosis = b""
        """Rendered once for each refresh, so that a scrape costs the same however many queues there are."""
        self._rest = 0.0
        self._reachable: set[str] = set()
        self._whole: set[str] = set()
        self._last_success: dict[str, float] = {}
        self._refreshed_at = 0.0
        self._last_complaint = ""
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self._registry = CollectorRegistry()
        self._registry.register(self)
        self._requests, self._queries = (
            Histogram(metric.name, metric.meaning, metric.labels, buckets=_BUCKETS, registry=self._registry)
            for metric in (catalog.REQUEST_DURATION, catalog.QUERY_DURATION)
        )

    def observe_request(self, route: str, status: int, seconds: float) -> None:
        self._requests.labels(route, status).observe(seconds)

    def observe_read(self, database: str, purpose: str, seconds: float) -> None:
        self._queries.labels(database, purpose.removeprefix("the ")).observe(seconds)

    def exposition(self) -> bytes:
        return (self._diagnosis if self._is_fresh else b"") + generate_latest(self._registry)

    @property
    def _pause(self) -> float:
        return max(self._doctor.settings.refresh_seconds, self._rest)

    @property
    def _is_fresh(self) -> bool:
        is_rate_limited = any(isinstance(database.route, Endpoint) for database in self._doctor.databases)
        slack = _RATIONED_SLACK_SECONDS if is_rate_limited else _SLACK_SECONDS
        return time.time() - self._refreshed_at < self._pause + self._doctor.settings.deadline_seconds + slack

    async def keep_fresh(self) -> None:
        while True:
            await self.refresh()
            await asyncio.sleep(self._pause)

    async def refresh(self) -> None:
        try:
            examination = await self._doctor.examine(DEFAULT_WINDOW, in_background=True)
            self._adopt(examination, await asyncio.to_thread(lambda: _render(samples_of(examination))))
        except Exception as error:
            self._reachable, self._whole, self._rest = set(), set(), 0
            sources = [name for each in self._doctor.databases for name in each.seen]
            self._diagnosis = _render(
                Sample(catalog.RULE_UNCHECKED, (source, rule.name, Cause.FAILED), 1)
                for source in sources or [""]
                for rule in RULES
            )
            if isinstance(error, DoctorError):
                self._complain(str(error))
            else:
                logger.exception("The refresh failed")
        self._refreshed_at = time.time()

    def _adopt(self, examination: Examination, rendered: bytes) -> None:
        self._diagnosis, self._rest = rendered, rest_after(examination.costs)
        self._reachable = {name for name, answered in examination.reachable.items() if answered}
        self._whole = {judgement.source.name for judgement in examination.judgements if is_whole(judgement)}
        self._last_success.update(dict.fromkeys(self._whole, time.time()))
        problems = [str(obstacle.error) for obstacle in examination.obstacles]
        problems += [reason for judgement in examination.judgements for reason in judgement.snapshot.failed_reads]
        self._complain(problems[0] if problems else "")

    def _complain(self, problem: str) -> None:
        """Once per change, not once per refresh."""
        if problem != self._last_complaint:
            logger.log(logging.WARNING if problem else logging.INFO, "%s", problem or "Every source can be read again.")
        self._last_complaint = problem

    def collect(self) -> Iterator[GaugeMetricFamily]:
        return _families(self._own_samples())

    def _own_samples(self) -> Iterator[Sample]:
        is_fresh = self._is_fresh
        for database in self._doctor.databases:
            yield Sample(catalog.DATABASE_UP, (database.name,), is_fresh and database.name in self._reachable)
            for source in sorted(database.seen):
                yield Sample(catalog.SOURCE_COMPLETE, (source,), is_fresh and source in self._whole)
                if source in self._last_success:
                    yield Sample(catalog.LAST_SUCCESS, (source,), self._last_success[source])
        yield Sample(catalog.LAST_REFRESH, (), self._refreshed_at)
        yield Sample(catalog.REFRESH_INTERVAL, (), round(self._pause, 1))
        yield Sample(catalog.SETTINGS_OK, (), self.settings_ok)
        yield Sample(catalog.HISTORY_OK, (), self._doctor.history.store.problem is None)
        yield Sample(catalog.BUILD_INFO, (__version__,), 1)


def _families(samples: Iterable[Sample]) -> Iterator[GaugeMetricFamily]:
    families: dict[catalog.Metric, GaugeMetricFamily] = {}
    for metric, labels, value in dict.fromkeys(samples):
        if metric not in families:
            families[metric] = GaugeMetricFamily(metric.name, metric.meaning, labels=metric.labels)
        families[metric].add_metric([str(label) for label in labels], value)
    return iter(families.values())


@dataclass(frozen=True)
class _Fixed(Collector):
    samples: Iterable[Sample]

    def collect(self) -> Iterator[GaugeMetricFamily]:
        return _families(self.samples)


def _render(samples: Iterable[Sample]) -> bytes:
    return generate_latest(_Fixed(samples))
