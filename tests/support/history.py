"""Lets time pass for a history file, and looks into it."""

import sqlite3
from contextlib import closing

_TIMES = {
    "sources": "first_seen_at seen_at",
    "findings": "seen_at",
    "failed_work": "since until",
    "workers": "seen_at",
    "events": "at",
}


def query(path, text, *values):
    with closing(sqlite3.connect(path)) as file, file:
        return file.execute(text, values).fetchall()


def contents(path):
    tables = query(path, "SELECT name FROM sqlite_master WHERE type = 'table' AND name != 'sqlite_sequence'")
    return {name: query(path, f"SELECT * FROM {name}") for [name] in tables}


def backdate(path, hours):
    """As if all that it holds had happened that many whole hours earlier. A finding's stages keep their times."""
    seconds = 3600 * hours
    with closing(sqlite3.connect(path)) as file, file:
        file.execute("PRAGMA synchronous = OFF")
        for table, columns in _TIMES.items():
            file.execute(f"UPDATE {table} SET {', '.join(f'{each} = {each} - {seconds}' for each in columns.split())}")
        # In two steps, so that no two rows have the same hour on the way.
        file.execute("UPDATE hours SET hour = -hour")
        file.execute("UPDATE hours SET hour = -hour - ?", [hours])
