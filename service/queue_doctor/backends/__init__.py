"""A declaration or a folder for each queue system. Backends hold all of the SQL, and judge nothing."""

from queue_doctor.backends.backend import Backend
from queue_doctor.backends.bullmq import BullMq
from queue_doctor.backends.cortex import Cortex
from queue_doctor.backends.good_job import GoodJob
from queue_doctor.backends.graphile import Graphile
from queue_doctor.backends.oban import Oban
from queue_doctor.backends.pgboss import PgBoss
from queue_doctor.backends.pgmq import Pgmq
from queue_doctor.backends.pgqueuer import PgQueuer
from queue_doctor.backends.procrastinate import Procrastinate
from queue_doctor.backends.queen import Queen
from queue_doctor.backends.river import River
from queue_doctor.backends.solid_queue import SolidQueue
from queue_doctor.backends.table import HomeMade

BACKENDS: tuple[Backend, ...] = (
    PgBoss(),
    Graphile(),
    BullMq(),
    Cortex(),
    Queen(),
    Procrastinate(),
    Oban(),
    River(),
    SolidQueue(),
    GoodJob(),
    PgQueuer(),
    Pgmq(),
    HomeMade(),
)
