"""Makes one fault of what several queues have in common."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from queue_doctor.model.verdict import CauseHints, Problem


def combine(
    parts: Sequence[Problem],
    *,
    subject: Sequence[str],
    clause: str,
    summary: str,
    explanation: str,
    evidence: Mapping[str, object],
    figure: str,
) -> Problem:
    """The words must name no queue, as a caller may be allowed to see only some. `figure` names `jobs_affected`."""
    ranked = sorted(parts, key=lambda part: (part.severity.rank, -part.jobs_affected, part.queues))
    onsets = [onset for part in parts if (onset := part.hints.onset or part.since)]
    return replace(
        ranked[0],
        subject=subject,
        queues=sorted(part.queues[0] for part in parts),
        since=min((part.since for part in parts if part.since), default=None),
        ongoing=any(part.ongoing for part in parts),
        summary=summary,
        explanation=explanation,
        evidence={**evidence, "byQueue": [{"queue": part.queues[0], figure: part.jobs_affected} for part in ranked]},
        last_sign_at=max((part.last_sign_at for part in parts if part.last_sign_at), default=None),
        jobs_affected=sum(part.jobs_affected for part in parts),
        failed_work=[work for part in parts for work in part.failed_work],
        hints=CauseHints(
            clause=clause,
            rules_out=ranked[0].hints.rules_out,
            onset=min(onsets, default=None),
            shared_keys={mark for part in parts for mark in part.hints.shared_keys},
        ),
        parts=ranked,
    )
