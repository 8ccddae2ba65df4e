"""The commands, and how their answers look in a terminal."""

COULD_NOT_RUN = 3
"""The exit code. Those below it are verdicts."""
