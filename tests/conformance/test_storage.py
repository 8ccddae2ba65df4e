"""What piles up in a job table, or is missing from it, in every system that claims the rule."""

from collections import Counter

from tests.conformance.checks import evidence, proof, seen, systems, texts


@systems(rule="retention-window")
def test_old_failures_are_noted_and_only_they_are_deleted(system):
    system.fail("mail", 2)
    system.shift(system.fail("mail", 6), "3 days")
    system.shift(system.complete("mail", 1) + system.fail("few", 4), "3 days")
    [note] = seen(system, "retention-window mail")
    assert evidence(note, "failedBeforeWindow", "failedInWindow") == (6, 2)
    assert proof(note, "failed", "before_window") == [(8, 6)]
    system.paste(note)
    system.paste(note)
    assert system.states("mail") == Counter(failed=2, completed=int("completions" in system.abilities))


@systems(rule="table-growth")
def test_jobs_that_finished_long_ago_are_counted_and_only_they_are_deleted(system):
    finish, state = (system.complete, "completed") if "completions" in system.abilities else (system.fail, "failed")
    finish("log", 3)
    system.shift(finish("log", 6), "40 days")
    system.shift(system.add("log", delay=90 * 86_400), "40 days")
    system.shift(system.add("waited-long", 6), "40 days")
    system.work("waited-long")
    [growth] = seen(system, "table-growth log", thresholds={"tableGrowthMinRows": 5})
    assert (growth["evidence"]["jobs"], proof(growth, "jobs")) == (6, [(6,)])
    system.paste(growth)
    system.paste(growth)
    assert system.states("log") == {state: 3, "waiting": 1}


@systems(rule="oversized-payload")
def test_large_payloads_are_found_unless_they_are_rare(system):
    ids, _ = system.add("pdf", 3), system.add("rare", 2)
    for queue in ("pdf", "rare"):
        system.set_payloads(queue, "jsonb_build_object('pdf', repeat(md5('text'), 20000))")
    [large] = seen(system, "oversized-payload pdf")
    assert evidence(large, "jobs", "largestBytes") == (3, 640_011)
    assert (texts(row["id"] for row in large["proof"]), proof(large, "unpacked_bytes")) == (
        texts(ids),
        [(640_011,)] * 3,
    )


@systems(rule="schema-drift", but=["cortex"])
def test_a_dropped_index_is_built_again_as_the_library_made_it(system):
    ids, indexes = system.add("mail"), "SELECT indexdef FROM pg_indexes WHERE schemaname = %s ORDER BY 1"
    before = system.sql(indexes, system.schema)
    system.sql(f"DROP INDEX {system.index}")
    [drift] = seen(system, "schema-drift")
    assert (system.index in drift["summary"], system.index in str(drift["proof"])) == (True, False)
    system.paste(drift)
    system.paste(drift)
    assert (system.sql(indexes, system.schema), system.work("mail"), seen(system)) == (before, ids, [])
