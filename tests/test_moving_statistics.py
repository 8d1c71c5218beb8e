"""The NumPy moving statistics equal NetKet's `OnlineStats`, in their state and their results."""

import jax
import netket as nk
import numpy as np
import pytest
from flax import serialization

from netket_otf_sr._netket.internals import HostOnlineStats
from netket_otf_sr._netket.moving_statistics import init_sums, update_sums
from tests.checks import record_compilations

DECAY, MAX_LAG = 0.9, 6


def check_same_values(actual, expected):
    def check_leaf(a, b):
        np.testing.assert_allclose(a, b, 1e-9, 1e-12)
        assert np.asarray(a).dtype == np.asarray(b).dtype

    jax.tree.map(check_leaf, actual, expected)


@pytest.mark.parametrize(
    ("chain_count", "length", "dtype"),
    [(5, 4, complex), pytest.param(1, 9, float, marks=pytest.mark.slow)],
)
def test_state_and_statistics_match_netket(chain_count, length, dtype):
    noise = np.random.default_rng(0).standard_normal((2, chain_count, 4 * length)).cumsum(-1)
    values = noise[0] + 1j * noise[1] if dtype is complex else noise[0]
    sums = init_sums(chain_count, dtype, MAX_LAG)
    expected = nk.stats.OnlineStats(chain_count, dtype, decay=DECAY, max_lag=MAX_LAG)
    for series in np.split(values, 4, 1):
        sums, expected = update_sums(sums, series, DECAY), expected.update(series)
        actual = HostOnlineStats(sums, DECAY)
        check_same_values(*map(serialization.to_state_dict, (actual, expected)))
        check_same_values(actual.to_dict(), expected.to_dict())


def test_logging_compiles_nothing():
    series = np.random.default_rng(0).standard_normal((13, 3))
    with record_compilations() as names:
        sums = update_sums(init_sums(13, float, MAX_LAG), series, DECAY)
        _, entries = HostOnlineStats(sums, DECAY).to_compound()
    assert names == []
    np.testing.assert_allclose(
        [entries["Mean"], entries["Variance"]], [series.mean(), series.var()]
    )
