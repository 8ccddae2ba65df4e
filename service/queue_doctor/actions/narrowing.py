"""Finds failed jobs by their group of errors and their slice, with the expressions that a diagnosis reads them by."""

from collections.abc import Sequence

from queue_doctor.backends.declaration import Phase
from queue_doctor.backends.reader.error_groups import has_error
from queue_doctor.backends.reader.jobs import jobs_in, without_shortcuts
from queue_doctor.backends.reader.slices import in_slice
from queue_doctor.db.sql import bound
from queue_doctor.diagnosis.sources import Source
from queue_doctor.model.changes import JobSelection
from queue_doctor.model.remedies import ErrorSelector
from queue_doctor.model.slices import Slice
from queue_doctor.triage.fingerprint import READ_CHARACTERS


async def failed_ids(
    source: Source, queue: str, selection: JobSelection, error_groups: Sequence[str] | None, only: Slice | None
) -> set[str]:
    """As the reading role, so that the write role needs no more. The action checks each job's state again."""
    system = without_shortcuts(source.installation.system)
    tests = [f"finished_at < {bound(selection.finished_before)}"]
    tests += [f"finished_at >= {bound(selection.finished_from)}"] if selection.finished_from else []
    tests += [in_slice(system, only)] if only else []
    label = "error_label" if system.columns.error_label else None
    jobs = jobs_in(system, Phase.FAILED, f"id error {label or ''}", queues=[queue], where=" AND ".join(tests))
    select = f"SELECT id::text FROM {jobs} AS job"
    if error_groups:
        selector = ErrorSelector(error_groups, None, has_fields=True)
        select += " WHERE " + has_error(selector, f"left(error, {READ_CHARACTERS})", label or "''")
    return {row["id"] for row in await source.installation.rows(source.reader, "the jobs to retry", select)}
