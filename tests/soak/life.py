"""What happens to a healthy application, day by day. The seed alone decides it."""

from datetime import timedelta

MINUTE, HOUR, DAY = timedelta(minutes=1), timedelta(hours=1), timedelta(days=1)
STEP = 5 * MINUTE
"""Everything happens on a multiple of this."""

TICK = 2 * HOUR
"""Every schedule fires on a multiple of this."""

QUEUES = {
    "mail": {"concurrency": 2},
    "webhooks": {"concurrency": 1, "forgets": True},
    "imports": {"concurrency": 1, "bulk": True},
    "exports": {"concurrency": 2, "long": True},
    "ledger": {"concurrency": 1, "serial": True},
    "reminders": {"concurrency": 1},
    "sync": {"concurrency": 1, "cron": "0 */2 * * *"},
    "report": {"concurrency": 1, "cron": "0 6 * * 1-5"},
    "digest": {"concurrency": 1},
}
NIGHTLY = "digest"
ALWAYS_SERVED = [queue for queue in QUEUES if queue != NIGHTLY]
_FLAKES = ("read ECONNRESET", "HTTP 503 from upstream", "deadlock detected")


class Life:
    def __init__(self, random, start, days):
        self._random = random
        self.events = [(start, "start", "fleet", ALWAYS_SERVED)]
        """Each is a time, then a command of node/main.mjs."""
        for midnight in (start + n * DAY for n in range(days)):
            self._night(midnight)
            if midnight.weekday() < 5:
                self._working_day(midnight)
        self.events.sort(key=lambda event: event[0])

    def _at(self, time, *command):
        self.events.append((time, *command))

    def _within(self, midnight, first_hour, last_hour):
        return midnight + first_hour * HOUR + self._random.randrange((last_hour - first_hour) * 12) * STEP

    def _send(self, time, queue, fewest, most, options=dict, **data):
        def job():
            flake = {"failures": 1, "error": self._random.choice(_FLAKES)} if self._random.random() < 0.01 else {}
            return {"data": {**data, **flake}, **options()}

        self._at(time, "send", queue, [job() for _ in range(self._random.randint(fewest, most))])

    def _night(self, midnight):
        self._at(midnight + 2 * HOUR, "start", "night", [NIGHTLY])
        self._at(midnight + 3 * HOUR, "stop", "night")
        if 0 < midnight.weekday() < 6:
            # A big load comes in a few parts, and takes an hour or two to work off.
            began = self._within(midnight, 1, 3)
            for part in range(self._random.randint(1, 4)):
                self._send(began + part * STEP, "imports", 100, 160, pace=12)

    def _working_day(self, midnight):
        random = self._random
        for time in (midnight + hour * HOUR for hour in range(8, 19)):
            self._send(time, "mail", 3, 12)
            self._send(time, "webhooks", 3, 12)
            self._send(time, NIGHTLY, 4, 10, pace=15)

        burst = self._within(midnight, 9, 17)
        self._send(burst, random.choice(["mail", "webhooks"]), 150, 350, pace=random.choice([1, 3, 5]))

        def some_day():
            return {"runAt": midnight + random.randint(10, 60) * TICK}

        self._send(midnight + 10 * HOUR, "reminders", 20, 70, some_day)

        def some_account():
            return {"key": f"account-{random.randrange(3)}"}

        self._send(self._within(midnight, 9, 17), "ledger", 15, 40, some_account, pace=40)

        export = self._within(midnight, 9, 15)
        self._send(export, "exports", 1, 3, seconds=random.randint(30, 100) * 60)
        self._restart(random.choice([burst, export]) + STEP)

        if random.random() < 0.5:
            paused = self._within(midnight, 9, 14)
            resumed = paused + random.randint(1, 6) * HOUR
            self._at(paused, "pause", "webhooks", resumed)
            # A real service looks every minute, so it has a recent reading of the pause.
            self._at(resumed - STEP, "wait")
            self._at(resumed, "resume", "webhooks")

    def _restart(self, time):
        self._at(time, "replace", "fleet", ALWAYS_SERVED)
        self._at(time + STEP, "wait")
