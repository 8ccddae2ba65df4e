"""Every action does the same in each system that has it, as its dry run foretold. The others refuse it."""

from queue_doctor.tools import find_tool
from tests.conformance.checks import systems, texts
from tests.support.acting import reasons, refused, rehearsed


def act(system, tool, **arguments):
    """None where the system does not claim the action, once it has been refused and has changed nothing."""
    if find_tool(tool).is_served_by(system.backend) and tool not in system.missing_actions:
        return rehearsed(system.lab, tool, queue="mail", **arguments)
    refused(system.lab, r"\w", tool, queue="mail", **arguments)
    return None


def writable(system):
    if system.backend.operator:
        system.lab.allow_writes(system.schema, system.backend)
    else:
        # The reader's role stands in, since `grants --write` has nothing to print.
        system.lab.write_as(system.lab.role)
    return system.add("other", 2)


@systems(needs_job_rows=True)
def test_retries_run_the_chosen_jobs_once(lab, system):
    others = writable(system)
    ids = texts(system.fail("mail", 4))
    system.fail("mail", 1, "no such mailbox")
    if not act(system, "retry_job", jobId=ids[0]):
        return
    with lab.connect() as rival, rival.transaction():
        key = next(iter(system.fresh_columns))
        rival.execute(f"SELECT FROM {system.schema}.{system.backend.job_table} WHERE {key} = '{ids[1]}' FOR UPDATE")
        result = lab.act("retry_jobs", queue="mail", jobIds=ids[:3])
    assert (result["succeeded"], sorted(reasons(result))) == ([ids[2]], ids[:2])
    assert texts(act(system, "retry_all_failed", reasonFilter="429")["succeeded"]) == ids[1::2]
    assert (texts(system.work("mail")), system.states("mail")["failed"], system.work("other")) == (ids, 1, others)


@systems(needs_actions=True)
def test_waiting_jobs_are_added_promoted_cancelled_and_removed(system):
    others = writable(system)
    kept, cancelled, removed = texts(system.add("mail", 3))
    [later] = texts(system.add("mail", delay=86_400))
    expected = {kept, cancelled, removed}
    if added := act(system, "add_job", name="task", data={"n": 0}):
        expected |= {added["jobId"]}
    expected |= {later} if act(system, "promote_job", jobId=later) else set()
    expected -= {cancelled} if act(system, "cancel_job", jobId=cancelled) else set()
    expected -= {removed} if act(system, "remove_job", jobId=removed) else set()
    if act(system, "pause_queue"):
        assert system.work("mail") == []
        act(system, "resume_queue")
    assert (texts(system.work("mail")), system.work("other")) == (sorted(expected), others)


@systems(needs_actions=True)
def test_cleaning_and_obliterating_keep_to_their_queue_and_state(system):
    others = writable(system)
    system.shift(system.fail("mail", 2) + system.add("mail"), "2 days")
    if cleaned := act(system, "clean_queue", status="failed"):
        assert (cleaned["count"], system.states("mail")) == (2, {"waiting": 1})
    if act(system, "obliterate_queue"):
        assert system.states("mail") == {}
    assert system.work("other") == others
