"""Cuts an answer down to what a model's context can take."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import TypeVar

from queue_doctor.model.wire import Output

ANSWER_BYTES = 30_000
"""Of compact JSON."""

AnswerT = TypeVar("AnswerT", bound=Output)


def fits(answer: Output | Sequence[Output], budget: int | None) -> bool:
    parts = [answer] if isinstance(answer, Output) else answer
    return budget is None or sum(len(part.model_dump_json().encode()) for part in parts) <= budget


def largest_that_fits(answer_of: Callable[[int], AnswerT], most: int, budget: int | None, *, least: int = 1) -> AnswerT:
    """`answer_of(least)` is the answer even if it is too large: an empty page would never get to the next one."""
    whole = answer_of(most)
    if most <= least or fits(whole, budget):
        return whole
    fitting = bisect_left(range(least + 1, most), True, key=lambda count: not fits(answer_of(count), budget))
    return answer_of(least + fitting)


def left_out(counts: dict[str, int], how_to_ask: str) -> str | None:
    """`counts` is by the name of the answer's list."""
    parts = [f"{count:,} more {name.removesuffix('s' * (count == 1))}" for name, count in counts.items() if count > 0]
    return f"Not listed: {', '.join(parts)}. {how_to_ask}" if parts else None
