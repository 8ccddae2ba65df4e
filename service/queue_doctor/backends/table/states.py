"""SQL for the states of one mapped table. No row is in two of them."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property

from queue_doctor.backends.table.columns import TableColumns
from queue_doctor.backends.table.mapping import THE_STATE_COLUMN, Column, Comparison, Condition, Value


def any_of(tests: Sequence[str]) -> str:
    return tests[0] if len(tests) == 1 else "(" + " OR ".join(tests) + ")" if tests else "false"


def all_of(tests: Sequence[str]) -> str:
    return " AND ".join(test for test in tests if test != "true") or "true"


class TableStates:
    def __init__(self, columns: TableColumns, states: Mapping[str, Sequence[Condition]]) -> None:
        self._columns, name = columns, columns.part.state
        if not states:
            raise columns.mistake("states", 'it lists none. Say what each value means: states.waiting = ["new"].')
        if name:
            columns.column("state", name)
        elif any(THE_STATE_COLUMN in each for conditions in states.values() for each in conditions):
            raise columns.mistake("states", 'it lists values, but not their column. Name that: state = "status".')
        self.conditions = {
            state: [{column or str(name): test for column, test in each.items()} for each in conditions]
            for state, conditions in states.items()
        }
        self.only = self._sql("only", columns.part.only)

    def where(self, *states: str) -> str:
        """The jobs in any of these states, spelt so that an index on the state's column serves."""
        tests: list[str] = []
        earlier: list[tuple[str, Condition]] = []
        for state, conditions in self.conditions.items():
            for each in conditions if state in states else ():
                others = (self._negated(*other) for other in earlier if not _are_disjoint(each, other[1]))
                tests.append(all_of([self._sql(f"states.{state}", each), *others]))
            earlier += [(state, each) for each in conditions if state not in states]
        return all_of([self.only, any_of(tests)]) if tests else "false"

    @cached_property
    def unmatched(self) -> str | None:
        """The rows that are in no state. None if there can be none."""
        tests = [self._sql(f"states.{state}", each) for state, some in self.conditions.items() for each in some]
        return None if "true" in tests else all_of([self.only, f"({any_of(tests)}) IS NOT TRUE"])

    @property
    def word(self) -> str:
        """What to call a row's state: the table's own word, or else ours."""
        if name := self._columns.part.state:
            return f"coalesce({self._columns.column('state', name)}::text, 'NULL')"
        cases = (
            f"WHEN {self._sql(f'states.{state}', each)} THEN '{state}'"
            for state, conditions in self.conditions.items()
            for each in conditions
        )
        return f"CASE {' '.join(cases)} ELSE 'unknown' END"

    def values(self, *states: str) -> list[Value]:
        """The values of the state column that the block names, for these states or for all."""
        conditions = (each for state, some in self.conditions.items() if state in (states or [state]) for each in some)
        tests = (each.get(self._columns.part.state or "") for each in conditions)
        return list(dict.fromkeys(value for test in tests if test for value in test.is_ or ()))

    def _negated(self, state: str, condition: Condition) -> str:
        key = f"states.{state}"
        match list(condition.items()):
            case [(name, test)] if test.is_null is not None and len(test.model_fields_set) == 1:
                return self._sql(key, {name: Comparison.model_validate({"isNull": not test.is_null})})
        return f"({self._sql(key, condition)}) IS NOT TRUE"

    def _sql(self, key: str, condition: Condition) -> str:
        return all_of([each for name, test in condition.items() for each in self._tests(key, name, test)])

    def _tests(self, key: str, name: str, test: Comparison) -> Iterator[str]:
        columns = self._columns
        column = columns.column(key, name)
        if test.is_:
            values = [columns.value(key, name, value) for value in test.is_]
            yield f"{column} IN ({', '.join(values)})" if values[1:] else f"{column} = {values[0]}"
        yield from (f"{column} IS DISTINCT FROM {columns.value(key, name, value)}" for value in test.is_not or ())
        if test.is_null is not None:
            none = columns.none(key, name)
            yield f"{f'nullif({column}, {none})' if none else column} IS {'' if test.is_null else 'NOT '}NULL"
        for operator, limit in ((">=", test.at_least), ("<", test.below)):
            if limit is not None:
                yield f"{columns.number(key, name)} {operator} {columns.number(key, limit)}"
        if test.in_future is not None:
            given = next((each for each in columns.part.times() if each.column == name), Column(column=name))
            time = columns.time(key, given)
            is_ahead = f"{time.value} > {time.encoded('now()')}"
            yield is_ahead if test.in_future else f"({is_ahead}) IS NOT TRUE"


def _are_disjoint(one: Condition, other: Condition) -> bool:
    """Whether they ask for different values of one column, so that no row can meet both."""
    pairs = ((one[name].is_, other[name].is_) for name in one.keys() & other.keys())
    return any(ours and theirs and {*map(str, ours)}.isdisjoint(map(str, theirs)) for ours, theirs in pairs)
