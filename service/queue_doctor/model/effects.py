"""The ways in which one fault can bring about another. A rule declares those it causes, and those that explain it."""

from enum import Enum, auto


class Effect(Enum):
    # These link two faults if the cause reaches the symptom's queue, and began first.
    STOPS_WORKERS = auto()
    STOPS_NEW_JOBS = auto()
    STOPS_ONE_QUEUE = auto()
    STOPS_RECOVERY = auto()
    """The jobs of dead workers are no longer taken back."""
    STOPS_CLEAN_UP = auto()
    REFUSES_WRITES = auto()
    SLOWS_DATABASE = auto()
    SLOWS_JOBS = auto()
    TAKES_SLOTS = auto()
    CROWDS_OUT = auto()
    WASTES_RUNS = auto()
    LEAVES_JOBS_UNTAKEN = auto()
    DELAYS_JOBS = auto()

    # These link two faults only if both name the very same job, key, error or backlog.
    TIES_UP_CONNECTIONS = auto()
    REFUSES_CONNECTIONS = auto()
    OVERLOADS_A_WORKER = auto()
    KILLS_WORKERS = auto()
    HOLDS_JOBS = auto()
    HOLDS_A_KEY = auto()
    FAILS_JOBS = auto()
    LACKS_A_HANDLER = auto()
    OUTRUNS_WORKERS = auto()
    LEAVES_MESSAGES_UNREAD = auto()

    @property
    def needs_shared_key(self) -> bool:
        return self.value >= Effect.TIES_UP_CONNECTIONS.value
