"""Lives through the events, moving the clock to whatever happens next."""

from collections import deque
from datetime import timedelta

from tests.soak.life import STEP, TICK

A_POLL = timedelta(seconds=15)


def live(world, events, end):
    """Starts at a midnight. Yields each time that the systems have done all that they can do for now."""
    start, events = world.now, deque(events)
    now = start
    while now < end:
        has_sent = False
        while events and events[0][0] <= now:
            _, *command = events.popleft()
            world.do(*command)
            has_sent |= command[0] == "send"
        # pg-boss finds new jobs only at its next poll, and passes a tick on through a queue of its own.
        if has_sent or not (now - start) % TICK:
            world.jump(now + A_POLL)
        yield now
        upcoming = min([now + TICK - (now - start) % TICK, *world.wake_times, events[0][0] if events else end])
        now = max(now + STEP, start - (start - upcoming) // STEP * STEP)
        world.jump(now)
