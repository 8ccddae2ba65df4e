"""Real pg-boss and BullMQ workers meet five faults in real time, while a service with small thresholds watches.

Only one thing is backdated: the healthy past of the producer that stops. A silence is judged only after three hours of
regular arrivals, and no threshold moves that.
"""

import time
from contextlib import ExitStack

from tests.support.commands import service
from tests.support.servers import fresh_lab
from tests.systems.bullmq import BullMqDriver
from tests.systems.driver import Run
from tests.systems.pgboss import PgBossDriver

HEALTHY_SECONDS, FAULTY_SECONDS, PAUSE_SECONDS = 45, 80, 5
THRESHOLDS = {"notDrainingAfterSeconds": 15, "backlogMinJobs": 10, "stormMinFailures": 10}
FAULTS = {
    "slow": ("a handler becomes slow", {"kind": "slower"}),
    "hung": ("a handler hangs", {"kind": "still_running"}),
    "tenant": ("a tenant fails", {"slice": "shop-3"}),
    "silent": ("a producer stops", {"kind": "stopped", "usualGapSeconds": 10}),
    "polled": ("a worker idles between polls", {"changed": "polling"}),
}
"""By queue: what happens, and the evidence that names it."""
_HEALTHY = "calm"

# Each library gives `send`, `serve`, and `takeOne`, with which a worker polls by hand.
_PG_BOSS = """
    const open = queue => boss.createQueue(queue, { retryLimit: 0 })
    const send = (queue, data) => boss.send(queue, data)
    const serve = (queue, handle) =>
        boss.work(queue, { pollingIntervalSeconds: 0.5, localConcurrency: 2 }, ([job]) => handle(job.data))
    const takeOne = async (queue, handle) => {
        for (const job of await boss.fetch(queue)) await handle(job.data).then(() => boss.complete(queue, job.id))
    }"""
_BULLMQ = """
    const queues = {}, takers = {}
    const open = name => new Promise(ready => withQueue(name, queue => new Promise(() => ready(queues[name] = queue))))
    const send = (queue, data) => queues[queue].add('task', data)
    const serve = (queue, handle) => worker(queue, job => handle(job.data), { concurrency: 2 })
    const takeOne = async (queue, handle) => {
        const job = await (takers[queue] ??= worker(queue, null)).getNextJob('token', { block: false })
        if (job) await handle(job.data).then(() => job.moveToCompleted(null, 'token', false))
    }"""
_APPLICATION = """
    globalThis.broken = false
    const nap = milliseconds => new Promise(done => setTimeout(done, milliseconds))
    const usual = () => nap(20 + 30 * Math.random())
    let hangs = 2
    const handlers = {
        calm: usual,
        silent: usual,
        slow: () => broken ? nap(3000) : usual(),
        hung: () => broken && hangs-- > 0 ? new Promise(() => {}) : usual(),
        tenant: async ({ shop }) => {
            await usual()
            if (broken && shop === 'shop-3') throw new Error('Request failed with status code 401')
        }
    }
    for (const queue of [...Object.keys(handlers), 'polled']) await open(queue)
    for (const [queue, handle] of Object.entries(handlers)) await serve(queue, handle)
    const repeat = async (pause, act) => { for (let n = 0; ; n++) await act(n).then(() => nap(pause())) }
    for (const queue of ['calm', 'slow', 'hung', 'tenant', 'polled']) {
        repeat(() => 300 + 600 * Math.random(), n => send(queue, { shop: `shop-${n % 4}` }))
    }
    repeat(() => 10_000, async () => broken || send('silent', {}))
    repeat(() => broken ? 1100 : 200, () => takeOne('polled', usual))"""


class _Watched:
    """One library's application, and the first that a service has said of each of its queues."""

    def __init__(self, stack, server_url, node, driver, schema):
        lab = stack.enter_context(fresh_lab(server_url, node))
        self.system, self.name = driver(lab, schema), driver.backend.title
        self.system.record("silent", [Run(ago, ran=0.03) for ago in range(0, 11_000, 10)])
        self.system.node.js((_PG_BOSS if driver is PgBossDriver else _BULLMQ) + _APPLICATION)
        self.service = stack.enter_context(service(lab.environment(thresholds=THRESHOLDS)))
        self.noticed, self.named, self.false_alarms = {}, {}, set()

    def look(self, seconds_broken=None):
        for finding in self.service.get("/api/v1/diagnose").raise_for_status().json()["findings"]:
            for queue in finding["queues"] or [_HEALTHY] if finding["severity"] != "info" else ():
                if seconds_broken is None or queue == _HEALTHY:
                    self.false_alarms.add(finding["summary"])
                    continue
                self.noticed.setdefault(queue, (seconds_broken, finding["summary"]))
                evidence = finding["evidence"] | {"slice": finding["evidence"].get("slice", {}).get("value")}
                if not finding["causedBy"] and FAULTS[queue][1].items() <= evidence.items():
                    self.named.setdefault(queue, (seconds_broken, finding["summary"]))

    def report(self, verdicts):
        print(f"  {self.name}")
        for queue, (fault, _) in FAULTS.items():
            noticed, named = (
                f"after {seen[queue][0]:.0f} s" if queue in seen else "no" for seen in (self.noticed, self.named)
            )
            print(f"    {fault}: noticed {noticed}, named {named}")
            if said := self.named.get(queue) or self.noticed.get(queue):
                print(f"      {said[1]}")
        for summary in sorted(self.false_alarms):
            print(f"    false alarm: {summary}")
        verdicts.check(f"{self.name}, faults not noticed", len(FAULTS) - len(self.noticed), 0)
        verdicts.check(f"{self.name}, false alarms", len(self.false_alarms), 0)


def _watch(watched, seconds, *, is_broken):
    start = time.monotonic()
    while time.monotonic() - start < seconds:
        time.sleep(PAUSE_SECONDS)
        for each in watched:
            each.look(time.monotonic() - start if is_broken else None)


def run(server_url, node, verdicts):
    with ExitStack() as stack:
        libraries = ((PgBossDriver, "pgboss"), (BullMqDriver, "bullmq"))
        watched = [_Watched(stack, server_url, node, *library) for library in libraries]
        _watch(watched, HEALTHY_SECONDS, is_broken=False)
        for each in watched:
            each.system.node.js("broken = true")
        _watch(watched, FAULTY_SECONDS, is_broken=True)
    for each in watched:
        each.report(verdicts)
