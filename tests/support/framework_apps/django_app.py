import json
import os
import signal
import sys
from datetime import UTC, datetime, timedelta
from importlib import import_module

import django
from django.conf import settings
from django.core.management import call_command

settings.configure(
    INSTALLED_APPS=["django_tasks_db"],
    DATABASES={"default": {"ENGINE": "django.db.backends.postgresql", "NAME": os.environ["PGDATABASE"]}},
    TASKS={"default": {"BACKEND": "django_tasks_db.DatabaseBackend", "QUEUES": []}},
    USE_TZ=True,
)
django.setup()

task = import_module("django.tasks" if django.VERSION >= (6,) else "django_tasks").task


@task()
def charge(does, password):
    if does != "succeed" and "FIXED" not in os.environ:
        if does == "die":
            os.kill(os.getpid(), signal.SIGKILL)
        raise ConnectionError(does)


def add(queue, count, does, hours=None):
    run_after = hours and datetime.now(UTC) + timedelta(hours=hours)
    for _ in range(count):
        charge.using(queue_name=queue, run_after=run_after).enqueue(does, password="hunter2")


def work(queue):
    call_command("db_worker", "--batch", "--no-startup-delay", "--no-reload", "--interval=0", f"--queue-name={queue}")


for verb, *arguments in json.loads(sys.argv[2]):
    {"migrate": lambda: call_command("migrate"), "add": add, "work": work}[verb](*arguments)
