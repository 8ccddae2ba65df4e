"""The SQL for PGMQ's recoveries. Its functions take any id, so each step first locks the rows that it means."""

from collections.abc import Mapping, Sequence

from queue_doctor.backends.declaration import Phase
from queue_doctor.backends.pgmq.facts import CROWD
from queue_doctor.backends.pgmq.tables import ARCHIVE, LIVE
from queue_doctor.backends.reader.fact import Installed
from queue_doctor.backends.reader.jobs import UNFINISHED, jobs_in
from queue_doctor.db.sql import literal
from queue_doctor.model import remedies as do
from queue_doctor.model.report import Command
from queue_doctor.model.storage import LONG_KEPT

LEVERS = {
    do.Lever.SLOTS: "Run more consumers, if what they call has room.",
    do.Lever.POLLING: "Have the consumers read again at once while there is work, or use read_with_poll.",
    do.Lever.TIME_LIMIT: "Give the consumer's calls a timeout that is shorter than the vt that it reads with.",
    do.Lever.OWN_WORKERS: "Send the bulk of the work to a queue of its own.",
}
_DO_NOT_PURGE = "Do not call purge_queue or drop_queue: they destroy the messages."


def commands_for(stems: Mapping[str, str], installed: Installed, remedy: do.Remedy) -> Sequence[Command]:
    name_of = installed.layout.name_of

    def call(function: str, queue: str, ids: Sequence[str], test: str, more: str = "") -> str:
        listed = ", ".join(str(int(each)) for each in ids)
        return (
            f"SELECT chosen.msg_id FROM (\n  SELECT msg_id FROM {name_of(LIVE + stems[queue])}\n"
            f"  WHERE msg_id IN ({listed}) AND {test} FOR UPDATE\n"
            f") AS chosen, {name_of(function)}({literal(queue)}, chosen.msg_id{more}) AS done;"
        )

    match remedy:
        case do.ParkJobs(queue, ids):
            step = (
                "If the queue's other messages succeed, move these to its archive. If all fail, leave them and mend "
                "the consumer: they are then read again by themselves."
            )
            return [Command(step=step, sql=call("archive", queue, ids, "read_ct > 0"), avoid=(_DO_NOT_PURGE,))]
        case do.TakeBack(queue, ids, started_by):
            test = f"last_read_at <= {literal(started_by)} AND vt > now()"
            return [Command(sql=call("set_vt", queue, ids, test, ", 0"))]
        case do.ReleaseStuck():
            step = "Start a consumer. These messages are visible again, so the next read takes them first."
            return [Command(step=step, avoid=(_DO_NOT_PURGE,))]
        case do.DeleteLeftovers(queue, as_of):
            archive, is_old = name_of(ARCHIVE + stems[queue]), f"archived_at < {literal(as_of - LONG_KEPT)}"
            batch = f"SELECT msg_id FROM {archive} WHERE {is_old} LIMIT 10000"
            return [Command(sql=f"DELETE FROM {archive}\nWHERE {is_old} AND msg_id IN (\n  {batch});")]
    return []


def query_for(installed: Installed, proof: do.Proof) -> str | None:
    if proof.topic is not do.Topic.REDELIVERIES:
        return None
    columns = "id state silent_starts"
    live = jobs_in(installed.system, UNFINISHED, columns)
    archived = jobs_in(installed.system, Phase.COMPLETED, columns, since="'-infinity'", latest=CROWD)
    return f"SELECT * FROM ({live}\nUNION ALL {archived}) AS job\nWHERE silent_starts > 0 ORDER BY 3 DESC LIMIT 20;"
