"""The job tables of frameworks. Their columns are fixed, so they need no block in the config file."""

from queue_doctor.backends.table.frameworks.dbos import Dbos
from queue_doctor.backends.table.frameworks.delayed_job import DelayedJob
from queue_doctor.backends.table.frameworks.django_tasks import DjangoTasks
from queue_doctor.backends.table.frameworks.framework import Framework
from queue_doctor.backends.table.frameworks.laravel import Laravel
from queue_doctor.backends.table.frameworks.messenger import Messenger

FRAMEWORKS: tuple[type[Framework], ...] = (Laravel, Messenger, DjangoTasks, Dbos, DelayedJob)
