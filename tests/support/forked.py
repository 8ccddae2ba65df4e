"""Starts `queue-doctor` by forking a process that has already imported it, which saves seconds each time."""

import multiprocessing
import os
import subprocess
import sys

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        *(f"queue_doctor.cli.{name}" for name in ("main", "diagnose", "run_tool", "grants", "map_table")),
        "queue_doctor.api.server",
        "tests.support.forked",
    ]
)


def _become_the_command(arguments, environment, stdout, stderr):
    from queue_doctor.cli.main import main

    for descriptor, path in ((1, stdout), (2, stderr)):
        os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND), descriptor)
    os.environ.clear()
    os.environ.update(environment)
    sys.argv = ["queue-doctor", *arguments]
    main()


class Forked:
    """As much of `Popen` as the tests use. Output goes to files that exist."""

    def __init__(self, arguments, environment, stdout, stderr):
        self._process = _CONTEXT.Process(target=_become_the_command, args=(arguments, environment, stdout, stderr))
        self._process.start()
        self.pid, self.terminate, self.kill = self._process.pid, self._process.terminate, self._process.kill

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.join()

    @property
    def returncode(self):
        return self._process.exitcode

    def poll(self):
        return self.returncode

    def send_signal(self, number):
        os.kill(self.pid, number)

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.returncode is None:
            self.kill()
            raise subprocess.TimeoutExpired("queue-doctor", timeout)
        return self.returncode
