"""Each queue system's way of writing a staged scene into its real schema."""

from tests.accuracy.systems.bullmq import BullMq
from tests.accuracy.systems.good_job import GoodJob
from tests.accuracy.systems.graphile import Graphile
from tests.accuracy.systems.oban import Oban
from tests.accuracy.systems.pgboss import PgBoss, PgBoss10
from tests.accuracy.systems.pgmq import Pgmq
from tests.accuracy.systems.pgqueuer import PgQueuer
from tests.accuracy.systems.procrastinate import Procrastinate
from tests.accuracy.systems.river import River
from tests.accuracy.systems.solid_queue import SolidQueue
from tests.accuracy.systems.table import Table

SYSTEMS = {
    "pgboss": PgBoss,
    "bullmq": BullMq,
    "oban": Oban,
    "procrastinate": Procrastinate,
    "graphile": Graphile,
    "table": Table,
    "pgboss-10": PgBoss10,
    "river": River,
    "solid_queue": SolidQueue,
    "good_job": GoodJob,
    "pgqueuer": PgQueuer,
    "pgmq": Pgmq,
}
