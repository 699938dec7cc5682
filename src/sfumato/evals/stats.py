"""The statistics behind scores and commit order. SciPy checks each of them in the tests, and is not needed to run."""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike, NDArray

Interval = tuple[float, float]
Z = 1.959963984540054  # all intervals are at 95%
_RESAMPLES = 2000


def wilson(successes: int, count: int) -> Interval:
    """Unlike the normal approximation, it keeps a width at 0% and 100%."""
    centre = (successes + Z**2 / 2) / (count + Z**2)
    half = Z * math.sqrt(successes * (count - successes) / count + Z**2 / 4) / (count + Z**2)
    return (centre - half if successes else 0.0, centre + half if successes < count else 1.0)


def order_tau(times: ArrayLike) -> float | None:
    """Kendall's tau-b between position and time. None if all times are the same."""
    times = np.asarray(times, dtype=float)
    signs = np.triu(np.sign(times[None, :] - times[:, None]))
    pairs, untied = math.comb(len(times), 2), np.count_nonzero(signs)
    return float(signs.sum() / math.sqrt(pairs * int(untied))) if untied else None


def tied_share(times: ArrayLike) -> float | None:
    """The share of pairs with the same time."""
    counts = np.unique(times, return_counts=True)[1].tolist()
    pairs = math.comb(sum(counts), 2)
    return sum(math.comb(count, 2) for count in counts) / pairs if pairs else None


def auroc(positive: ArrayLike, negative: ArrayLike) -> float:
    """The chance that a positive scores above a negative. A tie counts half."""
    positive, negative = np.asarray(positive), np.sort(negative)
    below, not_above = np.searchsorted(negative, positive, "left"), np.searchsorted(negative, positive, "right")
    return float((below + not_above).mean() / (2 * len(negative)))


def bootstrap(statistic: Callable[..., float | np.floating], *samples: ArrayLike) -> Interval | None:
    """A percentile interval, the same on every run. Each sample is redrawn on its own, and needs two members."""
    rng, arrays = np.random.default_rng(0), list[NDArray[np.float64]](map(np.asarray, samples))
    if min(map(len, arrays)) < 2:
        return None
    values = [statistic(*(one[rng.integers(len(one), size=len(one))] for one in arrays)) for _ in range(_RESAMPLES)]
    low, high = np.quantile(np.array(values), (0.025, 0.975))
    return float(low), float(high)
