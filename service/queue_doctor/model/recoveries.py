"""The recovery steps that change jobs, each as the arguments of the action that carries it out.

A backend builds one statement from such a value, which a finding prints and the action runs.
"""

from datetime import UTC, datetime
from typing import Annotated, ClassVar

from pydantic import AfterValidator, AwareDatetime, BeforeValidator, ConfigDict, Field

from queue_doctor.model.changes import Action
from queue_doctor.model.dropped import HolderState
from queue_doctor.model.keys import Holder
from queue_doctor.model.report import ToolCall
from queue_doctor.model.wire import Input, id_as_text, storable

_FIRST, _LAST = datetime(1970, 1, 1, tzinfo=UTC), datetime(9998, 1, 1, tzinfo=UTC)


# A job's own times can be infinite, and a finding about it must still have its steps.
Moment = Annotated[AwareDatetime, AfterValidator(lambda time: min(max(time, _FIRST), _LAST).astimezone(UTC))]
Text = Annotated[str, AfterValidator(storable)]
Id = Annotated[Text, BeforeValidator(id_as_text)]


class Recovery(Input):
    model_config = ConfigDict(validate_by_name=True)

    action: ClassVar[Action]

    def call_on(self, queue: str) -> ToolCall:
        return ToolCall(
            name=self.action.value, arguments={"queue": queue, **self.model_dump(mode="json", exclude_defaults=True)}
        )


class ReleaseJobs(Recovery):
    action = Action.RELEASE_JOBS

    job_ids: list[Id] | None = None
    """Only these jobs."""
    stuck_at: Moment | None = None
    """Only jobs whose lock, heartbeat or expiry had lapsed by this time. By default, now."""
    taken_before: Moment | None = None
    """Instead, jobs whose run began before this time. graphile-worker needs it, and pg-boss takes it with jobIds."""
    only_idle_workers: bool = False
    """On graphile-worker, pass over a worker that holds any other job, and free every lock of the others."""
    missed_heartbeats: float = Field(default=3, ge=1)
    """On pg-boss, how many heartbeats a job must have missed."""
    grace_seconds: float = Field(default=180, ge=0)
    """On pg-boss, how far past its expiry a job must be."""
    of_dead_processes: bool = False
    """On pg-boss, also jobs whose process is on record as dead."""


class _OnKey(Recovery):
    holder_state: Holder
    """What holds the key, as the finding's evidence has it."""
    key: Text | None = None
    """On graphile-worker, the named queue."""
    holder_id: Id | None = None
    """Elsewhere, the job that holds the key."""
    held_since: Moment | None = None
    """A hold that began after this time is left alone."""


class FreeKey(_OnKey):
    action = Action.FREE_KEY


class SkipHolder(_OnKey):
    action = Action.SKIP_HOLDER

    of_dead_processes: bool = False
    """On pg-boss, a running holder need not be overdue if its process is on record as dead."""


class ParkJobs(Recovery):
    action = Action.PARK_JOBS

    job_ids: list[Id]
    """The jobs that kill their workers."""


class RetryChildren(Recovery):
    action = Action.RETRY_CHILDREN

    failed_before: Moment
    """Only children that had failed by this time."""


class ForgetChildren(Recovery):
    action = Action.FORGET_CHILDREN

    parent_ids: list[Id]
    """The jobs that are to stop waiting."""


class RedriveDeadLetters(Recovery):
    action = Action.REDRIVE_DEAD_LETTERS

    added_before: Moment | None = None
    """Only letters that had arrived by this time, so that a job which fails again is not sent again."""
    limit: int | None = Field(default=None, ge=1, le=10_000)
    """The most to send back, such as 1 for a trial."""
    letter_ids: list[Id] | None = None
    """Instead, send these letters as new jobs. Only one whose original has been deleted is sent."""


class ClearDeadLetters(Recovery):
    action = Action.CLEAR_DEAD_LETTERS

    added_before: Moment
    """Only letters that had arrived by this time."""


class KeepJobs(Recovery):
    action = Action.KEEP_JOBS

    added_before: Moment
    """Only jobs that had been added by this time."""
    only_at_risk: bool = False
    """Only those that were then close to being deleted unrun."""


class DropOldTicks(Recovery):
    action = Action.DROP_OLD_TICKS

    scheduler_id: Text
    """The schedule, as the finding's evidence has it. It can be empty."""
    sent_before: Moment
    """The time of the newest tick, which is kept."""


class DeleteLeftovers(Recovery):
    action = Action.DELETE_LEFTOVERS

    as_of: Moment
    """Only jobs that had been finished for 30 days at this time."""
    past_retention: bool = False
    """On pg-boss, instead those that maintenance should have deleted by then."""
    with_own_ids: bool = False
    """On BullMQ, instead those that completed under a jobId of their own, which can then be added again."""


class _OnHolders(Recovery):
    state: HolderState
    """The state of the jobs that hold the ids or keys."""
    since: Moment
    """When the first add was dropped. For delayed jobs on graphile-worker, a time before which they were added."""
    until: Moment | None = None
    """When the last add was dropped, at the latest. A job that has run since is left alone."""
    name: Text | None = None
    """On BullMQ, only jobs with this name."""
    by_key: bool = False
    """On BullMQ, the adds were dropped for a deduplication id, and not for a jobId."""


class RunHolders(_OnHolders):
    action = Action.RUN_HOLDERS


class ReleaseHolders(_OnHolders):
    action = Action.RELEASE_HOLDERS


RECOVERIES = tuple(Action)[tuple(Action).index(Action.RELEASE_JOBS) :]
