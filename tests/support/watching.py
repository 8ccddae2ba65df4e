"""A running service without its HTTP: one Doctor that answers one call after another."""

import asyncio

from queue_doctor.diagnosis.doctor import Doctor
from queue_doctor.model.callers import PERMISSIONS, Caller
from queue_doctor.model.patterns import QueuePatterns
from queue_doctor.settings.load import load_settings
from queue_doctor.tools import find_tool
from queue_doctor.tools.tool import Context


class Watcher:
    def __init__(self, lab, **settings):
        self._runner = lab.enter_context(asyncio.Runner())
        self.doctor = Doctor(load_settings(lab.environment(**settings)))
        lab.callback(lambda: self._runner.run(self.doctor.__aexit__()))

    def call(self, name, /, sees="*", **arguments):
        # Outside the database's budget, which a test would soon use up.
        context = Context(self.doctor, Caller("ana", PERMISSIONS, QueuePatterns((sees,))), is_audited=False)
        return self._runner.run(find_tool(name).call(context, arguments)).model_dump(mode="json")

    def findings(self, rule):
        return self.call("diagnose", rule=rule)["findings"]

    def events(self, *kinds, **arguments):
        events = self.call("timeline", **arguments)["events"]
        return [event for event in events if event["kind"].startswith(kinds or "")]

    def told(self, *kinds, **arguments):
        return [event["summary"] for event in self.events(*kinds, **arguments)]
