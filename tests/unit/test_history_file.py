"""The history as a stored format, and what happens when its file cannot be used."""

import multiprocessing
import os
import shutil
import signal
import sqlite3
import tempfile
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

import pytest

from queue_doctor.diagnosis.history import events, findings, hours
from queue_doctor.diagnosis.history.history import History
from queue_doctor.diagnosis.history.store import FORMAT, Store
from queue_doctor.model.errors import SettingsError
from queue_doctor.settings.load import load_settings
from tests.support.history import contents, query

CURRENT = Path(__file__).parent / f"history_format_{FORMAT}.db"
EPOCH = datetime.fromtimestamp(0, UTC)
NOBODY = 65534
# A fork of the test process itself could inherit a lock that another thread holds.
PROCESSES = multiprocessing.get_context("forkserver")


@pytest.fixture
def path(tmp_path):
    return Path(shutil.copy(CURRENT, tmp_path / "history.db"))


def act(history, summary="retry_jobs"):
    history.store.try_again()
    history.note_action("pgboss", "mail", summary)


def summaries(history):
    return history.store.run(lambda db: [event.summary for event in events.events_since(db, EPOCH)])


@pytest.mark.parametrize("version", range(1, FORMAT + 1))
def test_a_file_of_each_format_opens_whole(path, version):
    shutil.copy(CURRENT.with_stem(f"history_format_{version}"), path)
    before, history = contents(path), History(path)
    assert query(path, "PRAGMA user_version") == [(version,)]
    assert all(before.values())
    assert len(summaries(history)) == len(before["events"])
    [storm] = history.open_storms("pgboss")
    assert (storm.queue, storm.jobs) == ("mail", 25)
    [life] = history.store.run(lambda db: findings.open_findings(db, "pgboss")).values()
    assert (life.rule, life.whole.severity, list(life.by_queue)) == ("retry-storm", "warning", ["mail"])
    remembered = dict(hours.each_record(history.store, "pgboss", None, sorted({row[0] for row in before["hours"]})))
    assert sum(hour.failed for hour in remembered["mail"].values()) == 25
    assert (history.store.problem, query(path, "PRAGMA user_version")) == (None, [(FORMAT,)])
    for table, rows in contents(path).items():
        assert [row[: len(old)] for row, old in zip(rows, before[table], strict=True)] == before[table]


def test_the_schema_does_not_change_without_the_format(tmp_path):
    def shape(file):
        named = query(file, "SELECT type, name, sql FROM sqlite_master ORDER BY name")
        return [(kind, name, "".join(str(sql).split())) for kind, name, sql in named]

    assert Store(tmp_path / "new.db").check() is None
    assert shape(tmp_path / "new.db") == shape(CURRENT)
    assert (tmp_path / "new.db").stat().st_mode & 0o777 == 0o600


def overwrite(path, offset, data):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(data)


def damage_the_middle(path):
    """A page that an action neither reads nor writes."""
    [(page, size)] = query(path, "SELECT rootpage, page_size FROM sqlite_master, pragma_page_size WHERE name = 'hours'")
    overwrite(path, (page - 1) * size, b"\xff" * 100)


def leave_another_programs_log(path):
    """As that program's crash does. SQLite would move the log into the file on closing it."""
    other = path.with_name("other")
    with closing(sqlite3.connect(other)) as file:
        file.executescript("PRAGMA journal_mode = WAL; CREATE TABLE notes (text); INSERT INTO notes VALUES ('x')")
        shutil.copy(other, path)
        shutil.copy(f"{other}-wal", f"{path}-wal")


HARMS = {
    "header": (lambda path: overwrite(path, 0, b"\0" * 20), "is damaged"),
    "middle": (damage_the_middle, "is damaged"),
    "cut short": (lambda path: os.truncate(path, path.stat().st_size // 2), "is damaged"),
    "one byte": (lambda path: path.write_text("\n"), "is not a history"),
    "newer": (lambda path: query(path, f"PRAGMA user_version = {FORMAT + 1}"), f"has format {FORMAT + 1}"),
    "foreign": (lambda path: query(path, "PRAGMA application_id = 7"), "belongs to another program"),
    "foreign with a log": (leave_another_programs_log, "belongs to another program"),
}


def files_in(directory):
    return {each.name: each.read_bytes() for each in directory.iterdir() if each.is_file()}


@pytest.mark.parametrize("is_running", [False, True], ids=["at the start", "while running"])
@pytest.mark.parametrize("harm", HARMS)
def test_an_unusable_file_is_left_as_it_is_and_taken_up_again_once_it_is_sound(path, harm, is_running, caplog):
    (do_harm, words), history = HARMS[harm], History(path)
    if is_running:
        act(history)
        # Within one tick of the file system's clock, a change would not show.
        os.utime(path, (0, 0))
        history.store.check()
    do_harm(path)
    before = files_in(path.parent)
    act(history, "first")
    act(history, "second")
    assert words in history.store.problem
    assert (summaries(history), files_in(path.parent)) == (["first", "second"], before)
    assert len(caplog.records) == 1

    Path(f"{path}-wal").unlink(missing_ok=True)
    shutil.copy(CURRENT, path)
    act(history, "third")
    assert history.store.problem is None
    assert {"first", "second", "third"} < set(summaries(History(path)))


def test_a_damaged_value_sets_the_file_aside(path):
    query(path, "UPDATE findings SET told = '[[1, '")
    history, before = History(path), path.read_bytes()
    assert history.store.run(lambda db: findings.open_findings(db, "pgboss")) == {}
    assert "is damaged" in history.store.problem
    assert path.read_bytes() == before
    history.store.close()


@pytest.mark.parametrize("lock", ["BEGIN EXCLUSIVE", "BEGIN; SELECT * FROM hours"], ids=["writer", "reader"])
def test_a_locked_file_is_used_once_it_is_free(path, lock, monkeypatch):
    monkeypatch.setattr("queue_doctor.diagnosis.history.store._LOCK_SECONDS", 0.01)
    history, before = History(path), path.read_bytes()
    with closing(sqlite3.connect(path)) as other:
        other.executescript(lock)
        assert "is locked" in history.store.check()
        act(history, "meanwhile")
    assert path.read_bytes() == before
    act(history)
    assert history.store.problem is None
    assert "meanwhile" in summaries(History(path))


def test_a_missing_directory_is_not_made_and_a_directory_is_not_replaced(tmp_path):
    path = tmp_path / "missing/history.db"
    store = Store(path)
    assert "cannot be written" in store.check()
    assert list(tmp_path.iterdir()) == []
    path.mkdir(parents=True)
    assert "is a directory" in store.check()
    path.rmdir()
    assert store.check() is None
    store.close()


def check_as_a_user(path, answers):
    if os.geteuid() == 0:
        # That user may be unable to read this program's own files.
        Store(None).check()
        os.setuid(NOBODY)
    answers.put(Store(path).check())


@pytest.mark.parametrize(("file_mode", "directory_mode"), [(0o444, 0o777), (0o666, 0o555)], ids=["file", "directory"])
def test_a_read_only_file_is_noticed_before_anything_is_recorded(file_mode, directory_mode):
    with tempfile.TemporaryDirectory() as directory:
        path, answers = Path(shutil.copy(CURRENT, directory)), PROCESSES.Queue()
        path.chmod(file_mode)
        path.parent.chmod(directory_mode)
        [code] = in_processes(check_as_a_user, [path, answers])
        assert code == 0
        assert "cannot be written" in answers.get(timeout=60)
        assert files_in(path.parent) == {path.name: CURRENT.read_bytes()}


def in_processes(work, *arguments):
    processes = [PROCESSES.Process(target=work, args=each) for each in arguments]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    return [process.exitcode for process in processes]


def die_while_writing(path):
    def work(db):
        # So that the pages reach the file before the commit, as they do during one.
        db.execute("PRAGMA cache_size = 1")
        db.execute("DELETE FROM hours")
        db.executemany("INSERT INTO workers VALUES ('s', ?, ?, 0, 1)", [(n, "x" * 500) for n in range(2000)])
        os.kill(os.getpid(), signal.SIGKILL)

    Store(path).run(work)


@pytest.mark.parametrize("is_new", [False, True], ids=["a later write", "the first write"])
def test_a_kill_in_the_middle_of_a_write_loses_only_that_write(path, is_new):
    before = contents(path)
    if is_new:
        path.unlink()
    assert in_processes(die_while_writing, [path]) == [-signal.SIGKILL]
    assert path.stat().st_size > 10 * CURRENT.stat().st_size
    assert Store(path).check() is None
    assert contents(path) == ({table: [] for table in before} if is_new else before)


def create_and_write(directory, barrier, name):
    for number in range(10):
        history = History(directory / f"{number}.db")
        barrier.wait(60)
        for turn in range(3):
            act(history, f"{name} {turn}")
            assert "locked" in (history.store.problem or "locked")
        # A busy machine can hold a lock for longer than the other process waits.
        while history.store.problem:
            act(history, "again")


def test_two_processes_can_create_one_file_at_once_and_both_write_to_it(tmp_path):
    barrier = PROCESSES.Barrier(2)
    assert in_processes(create_and_write, [tmp_path, barrier, "a"], [tmp_path, barrier, "b"]) == [0, 0]
    for number in range(10):
        written = sorted(each for each in summaries(History(tmp_path / f"{number}.db")) if each != "again")
        assert written == [f"{name} {turn}" for name in "ab" for turn in range(3)]


def test_the_oldest_events_give_way(monkeypatch):
    monkeypatch.setattr(events, "MOST_EVENTS", 2)
    history = History(None)
    for summary in "abc":
        act(history, summary)
    assert summaries(history) == ["b", "c"]
    history.store.close()


def setting(value):
    return load_settings({"QUEUE_DOCTOR_HISTORY": value}, needs_database=False).history


@pytest.mark.parametrize("typed", ["{}/a b.db", " {}/a b.db\r\n", '"{}/a b.db"', "'{}/a b.db'", "~/a b.db", "./a b.db"])
def test_the_setting_is_read_as_it_is_typed(typed, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    assert setting(typed.format(tmp_path)) == tmp_path / "a b.db"


@pytest.mark.parametrize("typed", ["", '""', ":memory:"])
def test_the_setting_can_ask_for_memory(typed):
    assert setting(typed) is None


@pytest.mark.parametrize(
    "typed",
    ["true", "OFF", "1", "sqlite:///data/h.db", "file:h.db", "postgres://db/x", "/data/", "h.db # kept", "h.db\rA=1"],
)
def test_what_is_not_the_path_of_a_file_is_refused(typed):
    with pytest.raises(SettingsError, match=r"QUEUE_DOCTOR_HISTORY.*history\.db"):
        setting(typed)
