"""Arguments that several tools share."""

from datetime import timedelta
from typing import Annotated

from pydantic import AfterValidator, Field

from queue_doctor.model.errors import BadArgumentError
from queue_doctor.model.slices import PAYLOAD, TRAITS, Slice
from queue_doctor.model.wire import Input, storable
from queue_doctor.text.untrusted import MASK


def _slice_by(text: str) -> str:
    if text not in TRAITS and not (text.startswith(PAYLOAD) and text != PAYLOAD):
        raise ValueError(f"it must be {', '.join(TRAITS)}, or {PAYLOAD} and the name of a field")
    return text


Name = Annotated[str, Field(min_length=1, max_length=1000), AfterValidator(storable)]
Limit = Annotated[
    int,
    Field(
        ge=1, le=10_000, description="The most to list. Without it, fewer than the default are listed if they are long."
    ),
]
Offset = Annotated[int, Field(ge=0, description="How many to skip: the last page's nextOffset.")]


class SourceArguments(Input):
    source: Name | None = None
    """One queue system, as an answer's `source` names it. By default, all of them."""

    @property
    def has_limit(self) -> bool:
        """Whether the caller chose a limit, even one that equals the default."""
        return "limit" in self.model_fields_set


class QueueArguments(SourceArguments):
    queue: Name | None = None
    """One queue, by its exact name. By default, all of them."""


class WindowArguments(QueueArguments):
    window_hours: float = Field(default=24, gt=0, le=24 * 365)
    """How far back to look."""

    @property
    def window(self) -> timedelta:
        return timedelta(hours=self.window_hours)


class SliceArguments(Input):
    slice_by: Annotated[Name, AfterValidator(_slice_by)] | None = None
    """Only the jobs whose task, worker, key, group, or payload.FIELD (a top-level field) is sliceValue."""
    slice_value: Name | None = None
    """The whole value, as text, such as a finding's evidence gives it."""

    def wanted_slice(self, *, hides_payloads: bool) -> Slice | None:
        if (self.slice_by is None) != (self.slice_value is None):
            raise BadArgumentError("Give both sliceBy and sliceValue, or neither.")
        if self.slice_by is None or self.slice_value is None:
            return None
        if hides_payloads and self.slice_by.startswith(PAYLOAD):
            raise BadArgumentError("Jobs cannot be chosen by their payloads, since QUEUE_DOCTOR_PAYLOADS is hidden.")
        if self.slice_by.startswith(PAYLOAD) and MASK in self.slice_by + self.slice_value:
            raise BadArgumentError(
                "This slice is masked, so no job would match it. Leave out sliceBy and sliceValue, and go by the error."
            )
        return Slice(self.slice_by, self.slice_value)
