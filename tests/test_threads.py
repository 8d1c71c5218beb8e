"""Chains and local values that several threads share."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import netket as nk
import numpy as np
import pytest

import netket_otf_sr as otf
from netket_otf_sr._netket.forward import plan_sampling
from netket_otf_sr._tracing.internals import BLOCKING_PRIMITIVES
from tests.forward import SPINS, allow_small_single_passes, check_local_values, create_state
from tests.models import H, L, act, real
from tests.reference import random_like

CHAIN_COUNT = 96


@pytest.fixture(autouse=True)
def use_single_precision():
    with allow_small_single_passes():
        yield


def create_threaded_state(function, thread_count, sweep_size=9, **options):
    sampler = nk.sampler.MetropolisLocal(SPINS, n_chains=CHAIN_COUNT, sweep_size=sweep_size)
    hardware = replace(otf.HardwareProfile.get_default(), max_thread_count=thread_count)
    parameters = {"w": random_like(real(L, H), scale=0.3)}
    options |= {"n_samples": 2 * CHAIN_COUNT, "hardware": hardware}
    return create_state(function, parameters, sampler, **options)


def test_samples_do_not_depend_on_the_thread_count():
    alone, shared = (create_threaded_state(lambda p, x: act(x @ p["w"]), k) for k in (1, 4))
    assert plan_sampling(shared)[0].plan.threads.count == 3
    for _ in range(2):
        np.testing.assert_array_equal(shared.sample(), alone.sample())
    assert shared.samples.sharding.is_equivalent_to(alone.samples.sharding, 3)
    assert shared.sampler_state.acceptance == alone.sampler_state.acceptance
    assert check_local_values(shared) > 0.8


def test_only_the_thread_with_an_overflow_leaves_single_precision():
    def model(p, x):
        """The sampler keeps the first spin, and float32 overflows if it is down."""
        is_down = x[:, :1] < 0
        return jnp.log(jnp.exp(jnp.tanh(x @ p["w"]) + 200 * is_down).sum(-1)) - 200 * is_down[:, 0]

    sampler = nk.sampler.MetropolisExchange(
        SPINS, clusters=[(k, k + 1) for k in range(1, L - 1)], n_chains=64, sweep_size=9
    )
    hardware = replace(otf.HardwareProfile.get_default(), max_thread_count=2)
    state = create_state(model, {"w": random_like(real(L, H))}, sampler, hardware=hardware)
    start = np.resize(np.int8([1, -1]), (64, L))
    start[32:, 0] = -1
    state.sampler_state = state.sampler_state.replace(σ=jnp.asarray(start))
    samples = np.asarray(state.sample())
    assert state.forward_info["sampling"]["single_fraction"] == 0.5
    np.testing.assert_array_equal(samples[:, -1], state.sampler_state.σ)
    np.testing.assert_allclose(
        state.sampler_state.log_prob, 2 * state.log_value(samples[:, -1]), atol=1e-10
    )


@pytest.mark.slow
def test_determinants_get_threads_unless_lapack_blocks():
    def model(p, x):
        rows = jax.vmap(lambda y: (y > 0).nonzero(size=H)[0])(x)
        return nk.jax.logdet_cmplx(p["w"][rows] + 2 * np.eye(H))

    state = create_threaded_state(model, 2)
    assert plan_sampling(state)[0].plan.threads.count == (1 if "lu" in BLOCKING_PRIMITIVES else 2)
    check_local_values(state)


def test_fft_that_is_not_rewritten_gets_one_thread():
    state = create_threaded_state(lambda p, x: jnp.fft.fft(x @ p["w"], 2048)[:, 1], 2)
    assert plan_sampling(state)[0].plan.threads.count == 1


def test_sweep_whose_random_numbers_exceed_the_memory_limit_runs_as_in_netket():
    state = create_threaded_state(lambda p, x: act(x @ p["w"]), 1, 10**5, memory_limit=2**28)
    assert plan_sampling(state) is None
