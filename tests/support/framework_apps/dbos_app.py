"""It plays one scene, and is then killed."""

import os
import signal
import threading
import time

from dbos import DBOS, DBOSClient, SetWorkflowID, WorkflowSerializationFormat

URL = os.environ["DATABASE_URI"].replace("postgres://", "postgresql://")
DBOS(config={"name": "shop", "system_database_url": URL, "log_level": "CRITICAL"})
DAY = 86_400
under_way = threading.Semaphore(0)


@DBOS.step()
def call(does):
    if does == "hang":
        under_way.release()
        time.sleep(DAY)
    elif does != "succeed":
        raise ConnectionError(does)


@DBOS.workflow()
def charge(does, _secret="hunter2"):
    call("succeed")
    call(does)


@DBOS.workflow(serialization_type=WorkflowSerializationFormat.PORTABLE)
def portable():
    call("HTTP 429 Too Many Requests")


@DBOS.workflow()
def sleeper():
    DBOS.sleep(DAY)


@DBOS.workflow()
def receiver():
    DBOS.recv(timeout_seconds=DAY)
    call("hang")


@DBOS.workflow()
def parent():
    DBOS.start_workflow(sleeper).get_result()


def start(name, workflow, *arguments):
    with SetWorkflowID(name):
        return DBOS.start_workflow(workflow, *arguments)


def wait_until(is_true):
    while not is_true():
        time.sleep(0.05)


DBOS.launch()
for workflow in (sleeper, receiver, parent):
    start(workflow.__name__, workflow)
start("it's $(hung)", receiver)
wait_until(lambda: all(DBOS.list_workflow_steps(each) for each in ("sleeper", "receiver", "parent", "it's $(hung)")))
DBOS.send("it's $(hung)", "go")
under_way.acquire()
start("portable", portable)
for number in range(30):
    start(f"charge {number}", charge, "refused")
wait_until(lambda: len(DBOS.list_workflows(status="ERROR", load_input=False, load_output=False)) == 31)
client = DBOSClient(system_database_url=URL)
client.enqueue({"workflow_name": "charge", "queue_name": "unserved"}, "succeed")
client.enqueue({"workflow_name": "charge", "queue_name": "later", "delay_seconds": DAY}, "succeed")
os.kill(os.getpid(), signal.SIGKILL)
