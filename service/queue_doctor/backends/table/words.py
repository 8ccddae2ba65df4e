"""What the names of columns and the values of a status column usually mean. Each list has the likeliest first."""

import re
from collections.abc import Iterable

_TIME_ENDINGS = re.compile("(?:epoch|unix)?(?:ms|millis|secs?|seconds|utc)?$")
_AT = re.compile("(?:at|on|time|timestamp|ts|date|datetime)$")

_RETRY_TIMES = "nextattempt nextretry nexttry retryafter retry backoffuntil"
LOCK_TIMES = "locked claimed reserved picked pickedup dequeued acquired taken leased"
TIME_NAMES = {
    "createdAt": "created enqueued queued inserted submitted added requested received creation create occurred",
    "dueAt": "run runafter available scheduled scheduledfor processafter execute executeafter execution due nextrun "
    "notbefore startafter visible visibleafter availableafter perform process send sendafter eta delayuntil "
    f"delayeduntil deliver deliverafter fire {_RETRY_TIMES}",
    "retryAt": _RETRY_TIMES,
    "startedAt": f"started {LOCK_TIMES} start "
    "processingstarted runningsince attempted lastattempt lastattempted laststarted began",
    "finishedAt": "finished completed done processed ended end finish completion succeeded published sent dispatched",
    "failedAt": "failed lastfailure lastfailed lasterror errored discarded dead",
    "updatedAt": "updated modified lastupdated lastmodified changed statuschanged statechanged update",
    "heartbeatAt": "heartbeat lastheartbeat ping lastping lastseen keepalive",
    "leaseEndsAt": "lockeduntil leaseuntil leaseduntil leaseexpires leaseexpiry leaseends lockexpires claimeduntil "
    "reserveduntil visibilitytimeout",
}
OTHER_NAMES = {
    "state": "status state jobstatus jobstate taskstatus taskstate processingstatus deliverystatus stage phase",
    "queue": "queue queuename channel topic lane",
    "task": "jobtype tasktype task taskname jobname jobclass handler kind type eventtype name action command tag",
    "payload": "payload args arguments data params parameters body jobdata input message kwargs content",
    "priority": "priority",
    "attempts": "attempts attempt attemptcount attemptscount numattempts attemptsmade deliveryattempts tries trycount "
    "retries retrycount retriescount numretries "
    "numfailures failedattempts failurecount failures failcount errorcount consecutivefailures",
    "maxAttempts": "maxattempts maxtries maxretries retrylimit attemptlimit",
    "resets": "numresets resets resetcount",
    "error": "lasterror error errormessage lasterrormessage failuremessage failurereason errormsg errortext errmsg "
    "lastexception exception failreason errordetails traceback err",
    "worker": "lockedby workerid worker claimedby pickedby workerhostname workername reservedby leasedby lockowner",
}
CANCEL_TIMES = "cancelled canceled deleted"
FLAGS = {
    "running": "running isrunning picked locked islocked claimed reserved processing inprogress",
    "completed": "done isdone completed iscompleted processed isprocessed finished published sent",
    "failed": "failed isfailed dead",
    "cancelled": "cancelled canceled iscancelled",
}
STATE_WORDS = {
    "waiting": "pending queued new waiting ready scheduled enqueued created todo available open delayed deferred "
    "submitted unprocessed unsent notstarted idle received requested",
    "running": "running processing in_progress active started claimed locked working executing doing reserved picked "
    "taken leased inflight sending delivering publishing dispatching busy assigned",
    "completed": "done completed succeeded success finished complete processed successful sent delivered published ok",
    "failed": "failed error dead failure discarded dead_letter deadlettered exhausted errored permanentlyfailed "
    "poisoned dlq abandoned gaveup timedout timeout fatal",
    "retrying": "retrying retry retryable backoff pendingretry retrypending retryscheduled",
    "cancelled": "cancelled canceled aborted skipped revoked deleted",
    "parked": "paused suspended blocked held onhold hold draft parked",
}
FINAL_FAILURES = ("dead", "discarded", "deadletter", "deadlettered", "exhausted", "permanentlyfailed", "dlq", "gaveup")
"""Beside one of these, a plainer word for a failure may mean that the job will be retried."""


def bare(name: str) -> str:
    """A name without its case and its separators, so that `runAt` and `run_at` are alike."""
    return re.sub("[^a-z0-9]", "", name.lower())


def by_likelihood(names: Iterable[str], words: str, *, are_times: bool = False) -> list[str]:
    """Those of some columns that are called by one of the words. A time may end in "at" or the like, and a unit."""
    known, ranks = words.split(), {}
    for name in names:
        forms = [bare(name)]
        if are_times:
            plain = _TIME_ENDINGS.sub("", forms[0], count=1)
            forms += [plain, _AT.sub("", plain), plain.removeprefix("date").removeprefix("time")]
        if places := [known.index(form) for form in forms if form in known]:
            ranks[name] = min(places)
    return sorted(ranks, key=ranks.__getitem__)


def meaning_of(value: str) -> str | None:
    """The state that a value of a status column usually stands for. It may be led by a word such as `job_`."""
    for text in (value, re.split("[_ .:-]", value, maxsplit=1)[-1] if re.match("(?i)job|task|stat", value) else ""):
        for state, words in STATE_WORDS.items():
            if bare(text) in map(bare, words.split()):
                return state
    return None
