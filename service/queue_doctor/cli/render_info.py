import json

from queue_doctor.cli.terminal import Terminal
from queue_doctor.model.server_info import DatabaseInfo, ServerInfo, SourceInfo

_GUARANTEES = {
    "transaction": "Reads do not run in a read-only transaction.",
    "connection": "The connection does not default to read-only; a pooler may have refused the option.",
    "role": "The role can write. `queue-doctor grants` prints SQL for one that cannot.",
}


def render_info(info: ServerInfo, terminal: Terminal) -> None:
    verdict, colour = ("READY", "green") if info.ready else ("NOT READY", "red")
    terminal.say(f"queue-doctor {info.version}", lead=f"{verdict}  ", lead_style=f"bold {colour}")
    for database in info.databases:
        _render_database(database, terminal)
    for source in info.sources:
        _render_source(source, terminal)
    terminal.blank()
    terminal.say(f"History: {info.history.file or 'in memory'}", style="bold")
    if info.history.problem:
        _item(terminal, "PROBLEM", info.history.problem)
    elif info.history.file:
        _item(terminal, "ok", "The file is sound, and can be written.")
    else:
        _item(terminal, "note", "It is lost when the process ends. Set QUEUE_DOCTOR_HISTORY to keep it in a file.")
    terminal.blank()
    terminal.say("Thresholds", style="bold")
    for name, value in info.thresholds.items():
        terminal.say(f"{name} = {value:g}" + (" (overridden)" if name in info.overridden_thresholds else ""), indent=2)
    for override in info.queue_thresholds or ():
        terminal.say(json.dumps(override), indent=2)
    if info.log_service:
        terminal.say(f"Findings quote log lines from {info.log_service}.")
    if info.disabled_rules:
        terminal.say(f"Disabled rules: {', '.join(info.disabled_rules)}")


def _render_database(database: DatabaseInfo, terminal: Terminal) -> None:
    terminal.blank()
    terminal.say(f"Database {database.name}: {database.address}", style="bold")
    if database.connected:
        standby = ", a standby" if database.standby else ""
        _item(terminal, "ok", f"PostgreSQL {database.server_version}{standby}, as role {database.role}.")
    for name, holds in database.read_only or ():
        if holds is None:
            _item(terminal, "note", f"It is unknown whether the {name} is read-only.")
        else:
            _item(terminal, *(("ok", f"The {name} is read-only.") if holds else ("note", _GUARANTEES[name])))
    for each in database.possible_queues or ():
        why = f"{each.table} looks like a job queue ({', '.join(each.columns)}), and is not watched. If it is one:"
        _item(terminal, "note", why)
        terminal.show(terminal.verbatim(each.command, indent=11))
    for limitation in database.limitations:
        _item(terminal, "note", limitation)
    for problem in database.problems:
        _item(terminal, "PROBLEM", problem)


def _render_source(source: SourceInfo, terminal: Terminal) -> None:
    terminal.blank()
    terminal.say(f"Source {source.name}" + (f": {source.dialect}" if source.dialect else ""), style="bold")
    for problem in source.problems:
        _item(terminal, "PROBLEM", problem)
    if source.version_note:
        _item(
            terminal,
            "ok" if source.verified else "note",
            f"Schema version {source.schema_version}. {source.version_note}",
        )
    elif source.verified_against:
        _item(terminal, "note", f"Verified against {source.verified_against}.")
    if checked := [rule for rule, answer in source.rules.items() if answer == "yes"]:
        _item(terminal, "ok", f"Rules: {', '.join(checked)}.")
    for capability in source.capabilities:
        _item(terminal, "ok" if capability.available else "note", capability.detail)
    for limitation in source.limitations:
        _item(terminal, "note", limitation)
    if source.helpful_index:
        _item(terminal, "note", source.helpful_index.effect)
        terminal.show(terminal.verbatim(source.helpful_index.sql, indent=11))


def _item(terminal: Terminal, mark: str, text: str) -> None:
    colour = {"ok": "green", "note": "yellow"}.get(mark, "bold red")
    terminal.say(text, lead=mark.ljust(9), indent=2, lead_style=colour)
