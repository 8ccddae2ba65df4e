"""Diagnoses with the default thresholds, and keeps the score."""

from collections import Counter

from queue_doctor.diagnosis.doctor import Doctor
from queue_doctor.model.callers import Caller
from queue_doctor.tools import find_tool
from queue_doctor.tools.tool import Context
from tests.soak.life import DAY, NIGHTLY
from tests.soak.timeline import A_POLL

_ONE_SHOT_EVERY = 7
_LEARNING = 5 * DAY
"""Two working days, and the weekend between them."""


async def diagnose(doctor):
    return await find_tool("diagnose").call(Context(doctor, Caller(), is_audited=False), {})


def _has_no_history(finding):
    """graphile-worker deletes what it finishes, so a nightly wait looks like a lost consumer until it is remembered."""
    is_nightly = (finding.backend, finding.queues) == ("graphile", [NIGHTLY])
    return is_nightly and finding.rule in ("queue-not-draining", "unknown-handler")


class Watch:
    def __init__(self, world, service, seed):
        self._world, self.service, self._seed = world, service, seed
        self.diagnoses, self.notes, self.unchecked = Counter(), Counter(), Counter()
        self._first_look = None
        self.excused, self.alarms = Counter(), Counter()

    async def look(self):
        self._score("long-lived", await diagnose(self.service))
        if self.diagnoses["long-lived"] % _ONE_SHOT_EVERY == 0:
            # With no earlier reading, the seconds between a resume and the next poll look like a stop.
            self._world.jump(self._world.now + A_POLL)
            async with Doctor(self.service.settings) as doctor:
                self._score("one-shot", await diagnose(doctor))

    def _score(self, doctor, report):
        self.diagnoses[doctor] += 1
        self._first_look = self._first_look or report.checked_at
        when = f"seed {self._seed}, {report.checked_at:%a %F %T}, {doctor}"
        if not report.complete:
            self._alarm("incomplete", f"INCOMPLETE {when}: {report.summary}")
        self.unchecked.update(f"{gap.rule} in {gap.source}" for gap in report.unchecked if gap.cause != "unsupported")
        for finding in report.findings:
            kind = f"{finding.rule} in {finding.backend}"
            if finding.severity == "info":
                self.notes[kind] += 1
            elif _has_no_history(finding) and (
                doctor == "one-shot" or report.checked_at < self._first_look + _LEARNING
            ):
                self.excused[kind] += 1
            else:
                details = finding.model_dump_json(include={"severity", "summary", "explanation", "evidence"})
                self._alarm(f"{kind} ({', '.join(finding.queues)})", f"FALSE ALARM {when}: {kind}\n  {details}")

    def _alarm(self, kind, text):
        if kind not in self.alarms:
            print(text, flush=True)
        self.alarms[kind] += 1
