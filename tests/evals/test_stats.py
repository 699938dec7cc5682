import numpy as np
import pytest
from scipy import stats

from sfumato.evals.stats import auroc, bootstrap, order_tau, tied_share, wilson


@pytest.mark.parametrize(("successes", "count"), [(0, 1), (0, 50), (1, 3), (97, 100), (200, 200)])
def test_wilson(successes, count):
    theirs = stats.binomtest(successes, count).proportion_ci(method="wilson")
    assert wilson(successes, count) == pytest.approx(tuple(theirs), abs=1e-12)


@pytest.mark.parametrize(("size", "steps"), [(2, 1000), (9, 2), (96, 3), (256, 48)])
def test_tau_with_ties(size, steps):
    times = np.random.default_rng(size).integers(steps, size=size) + np.arange(size) // 40
    assert order_tau(times) == pytest.approx(stats.kendalltau(np.arange(size), times, variant="b").statistic)
    assert tied_share(times) == pytest.approx((np.sum(times[:, None] == times) - size) / (size * (size - 1)))


def test_one_step_has_no_order():
    assert [order_tau(times) for times in ([], [3], [3, 3, 3])] == [None] * 3
    assert (tied_share([3]), tied_share([3, 3, 3])) == (None, 1)


@pytest.mark.parametrize("levels", [2, 10, 10**6])
def test_auroc_is_the_mann_whitney_statistic(levels):
    rng = np.random.default_rng(levels)
    positive, negative = rng.integers(levels, size=40) + levels // 4, rng.integers(levels, size=15)
    assert auroc(positive, negative) == pytest.approx(stats.mannwhitneyu(positive, negative).statistic / (40 * 15))


def test_bootstrap():
    rng = np.random.default_rng(1)
    positive, negative = rng.normal(1, size=60), rng.normal(size=30)
    for statistic, samples in ((np.mean, [positive]), (auroc, [positive, negative])):
        theirs = stats.bootstrap(samples, statistic, n_resamples=4000, method="percentile", vectorized=False, rng=rng)
        assert bootstrap(statistic, *samples) == pytest.approx(tuple(theirs.confidence_interval), abs=0.025)
    assert bootstrap(auroc, positive, [0.0]) is None
