"""When jobs are sent, and what they are like."""

import math

from tests.accuracy.model import END, Arrival

_SHOPS = [f"shop-{number}" for number in (77, 12, 31, 48, 5, 63, 90, 26, 54, 19, 82, 40)]
LARGE_SHOPS = _SHOPS[:3]
# A few tenants send most of the work.
_POOL = [shop for rank, shop in enumerate(_SHOPS, 1) for _ in range(24 // (rank + 1))]


def log_uniform(random, low, high):
    return math.exp(random.uniform(math.log(low), math.log(high)))


def poisson(random, rate, start=0, end=END):
    at = start + random.expovariate(rate)
    while at < end:
        yield at
        at += random.expovariate(rate)


def sender(random, task, mean_seconds, spread=None):
    """Returns a function that makes a job at a time. Run times are log-normal, so a few are many times the mean."""
    sigma = spread or random.uniform(0.25, 0.8)
    mu = math.log(mean_seconds) - sigma**2 / 2

    def send(at, sent_with=None):
        luck = random.getrandbits(48)
        seconds = math.exp(random.gauss(mu, sigma))
        return Arrival(at, task, seconds, _POOL[luck % len(_POOL)], luck, at if sent_with is None else sent_with)

    return send


def clump(random, send, at, count, seconds):
    return [send(at + random.uniform(0, seconds), at) for _ in range(count)]
