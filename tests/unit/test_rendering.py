"""A report in the terminal and in Markdown, which is read back with a CommonMark parser."""

import io
import json
import re
import shlex
import subprocess
from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from rich.cells import cell_len
from rich.console import Console

from queue_doctor.cli.main import app
from queue_doctor.cli.markdown import inline
from queue_doctor.cli.postmortem import render_postmortem
from queue_doctor.cli.render_markdown import render_markdown
from queue_doctor.cli.render_report import brief_report, full_report
from queue_doctor.cli.sql_layout import laid_out
from queue_doctor.cli.terminal import Terminal
from queue_doctor.cli.tool_commands import command_line
from queue_doctor.cli.wording import chart_lines, evidence_lines
from queue_doctor.model.events import Timeline
from queue_doctor.model.report import Chart, Finding, Report

NOW = datetime(2026, 3, 1, tzinfo=UTC)
PARSER = MarkdownIt("commonmark").enable(["table", "strikethrough"])
STORY = "mail is not draining, because key 42 is held, because its worker died."
SQL_PIECES = [
    "SELECT",
    "a,",
    "f(",
    ")",
    "AND",
    "CASE",
    "WHEN",
    "END",
    "'x, y AND z'",
    r"E'\', a'",
    '"b, c"',
    "-- a, b\n",
]
MARKUP = [
    "[click](https://example.com) ![](https://example.com/a.png) <https://example.com>",
    "<img src=x> <!-- &lt; </details>",
    "@admins (@admins) a@example.com www.example.com example.com 10.0.0.1 #12 GH-12 :smile: $x$",
    "```\n# Title\n~~~\n\n````\r- item",
    "`a` `` b ` `@admins \\` *c* _d_ ~~e~~ | f |",
    "1. first",
    "---",
    "    # indented",
]


def finding(rule, text="Words.", **fields):
    defaults = {
        "id": f"{rule}-1",
        "severity": "warning",
        "source": "pgboss",
        "backend": "pgboss",
        "queues": [text],
        "since": NOW,
        "ongoing": True,
        "summary": text,
        "explanation": text,
        "evidence": {"error": text},
        "recovery": [{"step": text, "risk": "reruns", "sql": text, "code": {"language": "js", "text": text}}],
        "avoid": [text],
        "verify": text,
        "caused_by": [],
        "logs": {"status": "found", "lines": [{"time": NOW, "line": text}]},
    }
    return Finding(rule=rule, **{**defaults, **fields})


def report(*findings, text="Words."):
    unchecked = [{"rule": "poison-job", "source": text, "cause": "failed", "reason": text}]
    return Report(
        status="warning", complete=True, summary=text, checked_at=NOW, findings=findings, omitted=0, unchecked=unchecked
    )


CHAIN = report(
    finding("stuck-jobs", story=STORY),
    finding("blocked-key", caused_by=["stuck-jobs-1"]),
    finding("queue-not-draining", caused_by=["blocked-key-1"]),
    finding("table-growth", caused_by=["stuck-jobs-1"]),
    finding("cron-pileup", caused_by=["filtered-out-1"]),
)


def drawn(render, shown, **console):
    screen = io.StringIO()
    terminal = Terminal(Console(file=screen, **console))
    terminal.show(render(shown, terminal))
    return screen.getvalue()


def test_the_terminal_numbers_symptoms_after_their_cause():
    printed = drawn(full_report, CHAIN)
    details = printed[printed.index("-----") :]
    assert re.findall(r"^([\d.]+) WARNING .* (\S+)$", details, re.M) == [
        ("1.", "stuck-jobs-1"),
        ("1.1", "blocked-key-1"),
        ("1.1.1", "queue-not-draining-1"),
        ("1.2", "table-growth-1"),
        ("2.", "cron-pileup-1"),
    ]
    assert (STORY in " ".join(printed.split()), "A symptom of filtered-out-1" in printed) == (True, True)


@pytest.mark.parametrize("roots", [1, 4, 7, 60])
@pytest.mark.parametrize("text", ["Words.", "A long sentence, 宽的字 and one " + "unbroken" * 30 + " word. " * 40])
def test_the_first_screen_and_the_whole_keep_to_their_sizes(roots, text):
    shown = report(
        *(finding(f"rule-{n}", text) for n in range(roots)), finding("noted", text, severity="info"), text=text
    )
    lines = drawn(brief_report, shown).splitlines()
    first_screen = lines[: next(n for n, line in enumerate(lines) if line.startswith("-----")) - 1]
    assert (len(lines) <= 60, len(first_screen) <= 24, max(map(cell_len, first_screen)) <= 80) == (True,) * 3
    named = [line for line in first_screen if re.match(r"\d+\. WARNING .* rule-\d+-1$", line)]
    more = sum(int(found[1]) for line in first_screen if (found := re.match(r"And (\d+) more", line)))
    assert len(named) + more == roots
    if roots <= 4:
        assert [sum(line.startswith(f"   {part}: ") for line in first_screen) for part in ("Error", "Next")] == [
            roots
        ] * 2


def test_colour_changes_no_text_and_a_wide_terminal_is_used():
    shown = report(finding("stuck-jobs", "Words. " * 20))
    plain, coloured = (
        drawn(brief_report, shown, force_terminal=True, width=160, color_system=each) for each in (None, "standard")
    )
    assert (re.sub(r"\x1b\[[\d;]*m", "", coloured), "\x1b" in coloured, "\x1b" in plain) == (plain, True, False)
    assert 100 < max(map(len, plain.splitlines())) <= 160


def test_evidence_is_in_words_and_units_beside_a_chart():
    evidence = {"oldestWaitSeconds": 7300, "largestBytes": 640_011, "dominantShare": 0.959, "peakPerMinute": 1460}
    evidence |= {"lastTakenAt": "2026-02-28T23:10:00Z", "kind": "no_consumer", "usualWaitSeconds": None}
    assert evidence_lines(evidence, NOW, 200) == [
        "oldest wait: 2h 1m; largest: 640 kB; share with that error: 96%; peak: 1,460 a minute; "
        "last taken: 23:10:00 UTC; kind: no consumer"
    ]
    chart = Chart(title="Longest wait", unit="seconds", queue="q", span_seconds=300, points=[0, None, 20, 70], usual=10)
    assert chart_lines(chart)[1:] == ["▁ ▄█  latest 1m 10s", "▂▂▂▂  usually 10s"]


@given(st.lists(st.sampled_from(SQL_PIECES), max_size=40).map(" ".join))
def test_laying_sql_out_changes_only_the_spaces_between_its_words(sql):
    words = r"E'(?:[^'\\]|\\.)*'|'[^']*'|\"[^\"]*\"|--.*|\S"
    assert re.findall(words, laid_out(sql, 30)) == re.findall(words, sql)


def test_long_sql_is_broken_at_its_clauses():
    sql = "SELECT a, coalesce(first_value, second_value, 'x, y') FROM jobs WHERE state = 'failed' AND queue = 'a AND b'"
    assert laid_out(sql, 44).splitlines() == [
        "SELECT a,",
        "  coalesce(first_value, second_value,",
        "    'x, y')",
        "FROM jobs",
        "WHERE state = 'failed' AND queue = 'a AND b'",
    ]


@pytest.mark.parametrize("text", ["mail", "a b'c\"$(id) `x` \\ é", "line\nbreak\x1b[2J", "a,b", "[x"])
def test_a_printed_command_gives_a_shell_the_very_arguments(text):
    line = command_line("retry_jobs", {"queue": text, "jobIds": [text, "7"], "dryRun": True}, 30)
    script = f"queue-doctor() {{ printf '%s\\0' \"$@\"; }}\n{line}"
    _, _, queue, _, ids, flag, _ = subprocess.check_output(["bash", "-c", script]).decode().split("\0")
    assert (queue, json.loads(ids) if ids[0] == "[" else ids.split(","), flag) == (text, [text, "7"], "--dry-run")
    assert all(each.isprintable() for each in line.splitlines())


def test_a_printed_command_keeps_the_guard_on_a_schedule_with_no_key(monkeypatch):
    arguments, calls = {"queue": "mail", "schedulerId": "old", "keptIds": [""]}, []
    monkeypatch.setattr("queue_doctor.cli.run_tool.run_tool", lambda _, given, **__: calls.append(given))
    app(shlex.split(command_line("remove_job_scheduler", arguments, 200))[1:], standalone_mode=False)
    assert calls == [arguments]


def timeline(text="mail"):
    def event(minutes, kind, summary, finding_id=None, **more):
        at = NOW + timedelta(minutes=minutes)
        return {
            "at": at,
            "kind": kind,
            "summary": summary,
            "source": "pgboss",
            "queue": text,
            "finding_id": finding_id,
            **more,
        }

    events = [
        event(
            0,
            "finding_began",
            f"stuck-jobs began (warning). As seen: {text} has 1 stuck job.",
            "stuck-jobs-1",
            error=text,
        ),
        event(
            5, "finding_began", "x began (warning). As seen: it waits.", "queue-not-draining-1", cause_id="stuck-jobs-1"
        ),
        event(40, "action", f'retry_job by "ana": Retried 1 job in {text}.'),
        event(41, "finding_ended", "stuck-jobs ended. As last seen: one job is stuck.", "stuck-jobs-1", jobs=1),
        event(
            50, "finding_ended", "x ended. As last seen: it waits.", "queue-not-draining-1", jobs=900, wait_seconds=3000
        ),
        event(600, "finding_began", "retry-storm began (warning). As seen: a storm.", "retry-storm-1", jobs=40),
    ]
    return Timeline(checked_at=NOW + timedelta(hours=11), events=events, watched_since=NOW, complete=True, unchecked=[])


def test_a_postmortem_has_each_incidents_start_end_cause_cost_and_actions():
    _, first, second, _ = render_postmortem(timeline()).split("\n## ")
    for fact in (
        "**Began:** 2026-03-01 00:00 UTC",
        "**Ended:** 2026-03-01 00:50 UTC, after 50m",
        "one job is stuck. It led to queue-not-draining in mail.",
        "queue-not-draining in mail: 900 jobs at its worst, with a wait of up to 50m",
        "Retried 1 job in mail",
    ):
        assert fact in first
    assert ("not yet, after 1h" in second, "Nothing through queue-doctor" in second) == (True, True)


def test_markdown_puts_symptoms_under_their_cause():
    written = render_markdown(CHAIN)
    assert re.findall(r"^#+ [\d.]+", written, re.M) == ["## 1.", "### 1.1", "#### 1.1.1", "### 1.2", "## 2."]
    assert STORY in written


def test_nested_evidence_shows_where_each_object_ends():
    evidence = {"holder": {"jobId": "a", "worker": {"pid": 7, "host": None}, "locks": [{"mode": "x"}, {"mode": "y"}]}}
    written = render_markdown(report(finding("blocked-key", evidence=evidence)))
    assert "holder (job id: a, worker (pid: 7), locks: mode: x; mode: y)" in written


def assert_stays_text(text):
    def parsed(words):
        written = render_markdown(report(finding("stuck-jobs", words, story=words, source=words), text=words))
        return PARSER.parse(f"{written}\n\n{render_postmortem(timeline(words))}")

    def shape(tokens):
        parts = [part for token in tokens for part in (token, *(token.children or ()))]
        return [part.type for part in parts if part.type not in ("text", "code_inline")]

    tokens = parsed(text)
    assert shape(tokens) == shape(parsed("Words."))
    # Trackers find links and mentions in whatever is outside code.
    outside = " ".join(part.content for token in tokens for part in token.children or () if part.type == "text")
    assert not re.search(r"[@#$<]|://|\w\.[a-z]|GH-\d|:[a-z]+:|(\d+\.){3}\d", outside)


@pytest.mark.parametrize("text", MARKUP)
def test_markup_in_job_text_stays_text(text):
    assert_stays_text(text)


@given(st.text("`*_[]()<>!@#&~|\\-.:/\"' \n\ra1", min_size=1, max_size=20).filter(str.strip))
def test_any_punctuation_stays_text(text):
    assert_stays_text(text)


def test_ordinary_prose_is_left_alone():
    prose = 'mail/send had 1,460 jobs fail (96%) in 1.5s at 03:12, as "job_id" says. Run `queue-doctor grants`.'
    assert inline(prose) == prose
