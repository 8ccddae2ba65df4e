"""What an action answers."""

from pydantic import Field

from queue_doctor.model.wire import Output, ShownId


class JobError(Output):
    job_id: ShownId
    error: str


class SampleJob(Output):
    id: ShownId
    state: str
    """Before the action."""
    name: str | None
    message: str | None


class OtherJob(Output):
    queue: str
    id: ShownId


class ActionResult(Output):
    summary: str
    source: str
    queue: str
    dry_run: bool
    """If true, nothing was changed, and the other fields say what would have been."""
    complete: bool
    """False if it had to stop early. What is counted was done; calling again does the rest."""
    count: int
    """How many were changed."""
    succeeded: list[ShownId]
    """Their ids, up to 100."""
    not_found: list[ShownId]
    errors: list[JobError]
    """Jobs that were left as they were, up to 100, each with the reason."""
    error_count: int
    unknown: list[ShownId] = Field(default=[], exclude_if=lambda ids: not ids)
    """The connection was lost while these were being committed. Look at them before doing anything again."""
    job_id: ShownId | None = Field(default=None, exclude_if=lambda job_id: job_id is None)
    """The id of the job that was added."""
    confirm_with: dict[str, str] = Field(default={}, exclude_if=lambda arguments: not arguments)
    """Arguments to add to the real call, so that it spares the jobs that finish after this dry run."""
    sample: list[SampleJob]
    released_parents: list[OtherJob]
    """Jobs that waited only for these, and so can now run. Up to 20."""
    released_parent_count: int
    also_changed: list[OtherJob]
    """Jobs that went with these and are not in `count`, such as a flow's children. Up to 20."""
    also_changed_count: int
    notes: list[str]
