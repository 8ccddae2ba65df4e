"""Says how to pick out the jobs that have one error, in a way that a person can check before running it."""

from collections.abc import Sequence

from queue_doctor.model.failures import ErrorGroup, RawError
from queue_doctor.model.remedies import ErrorSelector, ShownError
from queue_doctor.text.untrusted import printable
from queue_doctor.triage.fingerprint import fixed_phrases, has_field_values

_SHORTEST_PHRASE = 8
_LONGEST_PHRASE = 60


def select_errors(wanted: Sequence[ErrorGroup], in_queue: Sequence[ErrorGroup]) -> ErrorSelector:
    keys = sorted({group.key for group in wanted if group.key})
    others = [group for group in in_queue if group.key not in keys]
    for phrase in phrases_of(wanted[0].sample):
        if all(any(phrase in part for part in fixed_phrases(group.sample)) for group in wanted) and all(
            group.key and phrase.lower() not in group.sample.message.lower() for group in others
        ):
            return ErrorSelector(keys, phrase)
    has_fields = any(has_field_values(group.sample) for group in wanted)
    return ErrorSelector(keys, None, has_fields)


def phrases_of(error: RawError) -> list[str]:
    """Text to search for that is safe to show, the longest first."""
    phrases = (part.strip(" :,()")[:_LONGEST_PHRASE] for part in fixed_phrases(error))
    return sorted((phrase for phrase in phrases if len(phrase) >= _SHORTEST_PHRASE), key=len, reverse=True)


def shown_phrase(error: RawError | None) -> ShownError | None:
    """For an error that is known by one sample. Other errors may have the phrase too, so only that is claimed."""
    phrases = phrases_of(error) if error else []
    return ShownError(ErrorSelector([], phrases[0]), f"has: {printable(phrases[0])}") if phrases else None
