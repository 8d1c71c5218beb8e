"""Incremental evaluation, against the model itself and NetKet's local values."""

from functools import partial
from unittest import mock

import jax
import jax.numpy as jnp
import netket as nk
import numpy as np
import pytest
from netket.nn.activation import log_cosh

import netket_otf_sr as otf
from netket_otf_sr._forward import local_values
from netket_otf_sr._forward.incremental import Candidates, bind_evaluator
from netket_otf_sr._incremental.changes import list_differences, pack_differences
from netket_otf_sr._netket.forward import plan_local_values
from tests.checks import mark_slow_except
from tests.forward import (
    check_local_values,
    compute_p_value,
    create_state,
    force_incremental_passes,
)
from tests.models import cplx, real
from tests.reference import random_like
from tests.test_forward_pass import CASES

pytestmark = pytest.mark.filterwarnings(r"ignore:\s*WARNING. Initializing .netket.operator.Fermion")

N, H = 6, 5
CHAIN = nk.graph.Chain(N)
SPINS, BALANCED = nk.hilbert.Spin(0.5, N), nk.hilbert.Spin(0.5, N, total_sz=0)
SPIN_ONE, BOSONS = nk.hilbert.Spin(1, N), nk.hilbert.Fock(3, N)
SPINLESS = nk.hilbert.SpinOrbitalFermions(N, n_fermions=3)
SPINFUL = nk.hilbert.SpinOrbitalFermions(N, s=0.5, n_fermions_per_spin=(2, 4))
SHIFTS = CHAIN.translation_group().to_array()
LINEAR, QUADRATIC = "a linear map", "a quadratic form"
LOG_COSH, DETERMINANT = "a sum of log cosh", "a determinant"
PARAMETERS = {
    "w": random_like(real(N, H), scale=0.4),
    "z": random_like(cplx(N, H), scale=0.8),
    "j": random_like(real(N, N), scale=0.3),
    "m": random_like(real(2 * N, N), scale=1.0),
    "e": random_like(real(N, 4, H), scale=0.4),
    "k": random_like(real(2, 1, 3), scale=0.4),
}


@pytest.fixture
def force_updates():
    with force_incremental_passes():
        yield


def gather_rows(matrix, is_selected, count=3):
    return jax.vmap(lambda x: matrix[x.nonzero(size=count)[0], :count])(is_selected)


def convolve(p, x):
    padded = jnp.pad(x, ((0, 0), (1, 1)), "wrap")[:, None]
    return jax.lax.conv(padded, p["k"], (1,), "VALID")


def project_slater(p, x):
    occupied = jnp.argsort(-x[:, SHIFTS], -1)[..., :3]
    return jnp.log(jnp.linalg.det(p["m"][occupied, :3]) @ p["j"][0] + 0j)


def combine_factors(p, x):
    slater = nk.jax.logdet_cmplx(gather_rows(p["m"], x))
    deep = jnp.tanh(jnp.tanh(x @ p["w"]) @ p["w"].T).sum(-1)
    return slater + jnp.einsum("bi,ij,bj->b", x, p["j"], x) + deep


# Each entry has a Hilbert space, a model, and the structures that must be found in it.
MODELS = {
    "RBM": (SPINS, nk.models.RBM(alpha=2), {LOG_COSH, LINEAR}),
    "complex RBM": (SPINS, nk.models.RBM(param_dtype=complex), {LOG_COSH, LINEAR}),
    "float32 RBM": (SPINS, nk.models.RBM(param_dtype="float32"), {LOG_COSH, LINEAR}),
    "RBMModPhase": (BALANCED, nk.models.RBMModPhase(), {LOG_COSH}),
    "RBMSymm": (SPINS, nk.models.RBMSymm(CHAIN.space_group(), alpha=4), {LOG_COSH, LINEAR}),
    "RBMMultiVal": (SPIN_ONE, nk.models.RBMMultiVal(3), {LOG_COSH, LINEAR}),
    "Jastrow": (BOSONS, nk.models.Jastrow(), {QUADRATIC}),
    "Slater2nd": (SPINFUL, nk.models.Slater2nd(SPINFUL, restricted=False), {DETERMINANT}),
    "MultiSlater2nd": (
        SPINFUL,
        nk.models.MultiSlater2nd(
            SPINFUL, 3, generalized=True, restricted=False, param_dtype=complex
        ),
        {DETERMINANT},
    ),
    "log of cosh": (BOSONS, lambda p, x: jnp.log(2 * jnp.cosh(x @ p["z"] / 2)).sum(-1), {LOG_COSH}),
    "logaddexp": (SPINS, lambda p, x: jnp.logaddexp(y := x @ p["w"], -y).mean(-1), {LOG_COSH}),
    "softplus": (SPIN_ONE, lambda p, x: jax.nn.softplus(x**2 @ p["w"]).sum(-1), {LOG_COSH}),
    "product of cosh": (SPINS, lambda p, x: jnp.log(jnp.cosh(x @ p["z"]).prod(-1)), {LOG_COSH}),
    "convolution": (SPINS, lambda p, x: log_cosh(convolve(p, x)).sum((1, 2)), {LOG_COSH}),
    "embedding": (
        BOSONS,
        lambda p, x: log_cosh(p["e"][np.arange(N), x.astype(int)].sum(1)).sum(-1),
        {LOG_COSH},
    ),
    "projected RBM": (
        SPINS,
        lambda p, x: nk.jax.logsumexp_cplx(log_cosh(x[:, SHIFTS] @ p["z"]).sum(-1), axis=-1),
        {LOG_COSH},
    ),
    "integer pairs": (
        SPIN_ONE,
        lambda p, x: ((y := x.astype("int8")) * jnp.roll(y, 1, -1)) @ p["j"][0] + x @ p["j"][1],
        {QUADRATIC},
    ),
    "squared map": (SPINS, lambda p, x: ((x @ p["z"] + 1) ** 2).sum(-1), {QUADRATIC}),
    "columns": (
        SPINLESS,
        lambda p, x: nk.jax.logdet_cmplx(gather_rows(p["m"], x)[:, ::-1].mT),
        {DETERMINANT},
    ),
    "projected Slater": (SPINLESS, project_slater, {DETERMINANT}),
    "Gutzwiller": (
        BALANCED,
        lambda p, x: nk.jax.logdet_cmplx(gather_rows(p["m"], jnp.hstack([x > 0, x < 0]), N)),
        {DETERMINANT},
    ),
    "three factors": (SPINLESS, combine_factors, {DETERMINANT, QUADRATIC, LINEAR}),
    # These resemble a structure that they do not have.
    "clipped": (SPINS, lambda p, x: log_cosh(jnp.clip(x @ p["w"], -30, 30)).sum(-1), {LINEAR}),
    "weighted terms": (SPINS, lambda p, x: log_cosh(x @ p["w"]) @ p["w"][0], {LINEAR}),
    "root of a product": (SPINS, lambda p, x: log_cosh(x @ p["z"]).sum(-1) / 2, {LINEAR}),
    "cubic": (SPINS, lambda p, x: ((x @ p["j"]) * x * x[:, ::-1]).sum(-1), {QUADRATIC, LINEAR}),
    "backflow": (
        SPINLESS,
        lambda p, x: nk.jax.logdet_cmplx(gather_rows(p["m"], x) + (x @ p["w"])[:, :3, None]),
        {LINEAR},
    ),
}


def create_model_state(name, chain_count=8, **options):
    hilbert, model, _ = MODELS[name]
    rule = nk.sampler.rules.ExchangeRule(graph=nk.graph.Chain(hilbert.size), d_max=N)
    rule = rule if hilbert.constrained else nk.sampler.rules.LocalRule()
    sampler = nk.sampler.MetropolisSampler(hilbert, rule, n_chains=chain_count, sweep_size=9)
    if not hasattr(model, "init"):
        return create_state(model, PARAMETERS, sampler, **options)
    shapes = jax.eval_shape(model.init, jax.random.key(0), np.zeros((1, hilbert.size), "int8"))
    variables = random_like(shapes, scale=0.4)
    options = {"n_samples": 128, "sampler_seed": 0} | options
    return otf.MCState(sampler, model, variables=variables, **options)


def draw_walk(hilbert, rng, step_count, change_size):
    """Return the starts, and `Candidates` of shape (steps, chains) that each follow the last."""
    states = np.asarray(hilbert.all_states())
    configurations, steps = states[rng.choice(len(states), 8)], []
    starts = configurations
    for _ in range(step_count):
        is_near = (configurations[:, None] != states).sum(-1) <= change_size
        moved = states[(rng.random(is_near.shape) * is_near).argmax(1)]
        sites = np.argsort(moved == configurations, -1)[:, :change_size]
        values = (np.take_along_axis(x, sites, 1) for x in (configurations, moved))
        steps.append(Candidates(configurations := moved, None, sites, *values))
    return starts, jax.tree.map(lambda *x: np.stack(x), *steps)


def plan_walk(state):
    samples = jnp.zeros((8, 1, state.hilbert.size), "int8")
    with mock.patch.object(otf.MCState, "samples", samples):
        model = plan_local_values(state)
    return model and model.plan


def check_walk(state, forward, tolerance):
    """Follow a random walk by updates alone, and compare each step with the model."""
    hilbert = state.hilbert
    starts, steps = draw_walk(hilbert, np.random.default_rng(0), 30, 4)

    @jax.jit
    def follow_walk(variables, starts, steps):
        def apply_step(cache, x):
            return evaluator.update_cache(cache, x), evaluator.evaluate(cache, x)

        evaluator = bind_evaluator(forward, variables)
        return jax.lax.scan(apply_step, evaluator.build_cache(starts), steps)[1]

    modulus, phase = map(np.ravel, follow_walk(state.variables, starts, steps))
    expected = np.ravel([state.log_value(x) for x in steps.configurations])
    np.testing.assert_allclose(np.exp(modulus + 1j * phase - expected), 1, tolerance)


@pytest.mark.parametrize("name", mark_slow_except(MODELS, "complex RBM", "columns"))
@pytest.mark.usefixtures("force_updates")
def test_rule(name):
    state = create_model_state(name, precision="full")
    forward = plan_walk(state).incremental
    assert {x.description for x in forward.structures} == MODELS[name][2]
    check_walk(state, forward, 1e-4 if "float32" in name else 1e-8)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
@pytest.mark.usefixtures("force_updates")
def test_unusual_model(name):
    case = CASES[name]
    state = create_state(case.function, random_like(case.shapes, 3, 0.4), precision="full")
    if not ((forward_plan := plan_walk(state)) and forward_plan.incremental):
        pytest.skip("No rule covers a part of this model.")
    check_walk(state, forward_plan.incremental, 1e-4)


@pytest.mark.parametrize("seed", range(2))
def test_differences_are_listed_across_words(seed):
    is_changed = np.random.default_rng(seed).random((40, 75)) < 0.04
    masks = jax.jit(pack_differences)(is_changed, np.zeros(75, bool))
    np.testing.assert_array_equal(np.bitwise_count(masks).sum(1), is_changed.sum(1))
    expected = np.sort(np.where(is_changed, np.arange(75), -1))[:, :-5:-1]
    np.testing.assert_array_equal(jax.jit(partial(list_differences, size=4))(masks), expected)


def get_incremental_fraction(state, part="local_values"):
    return state.forward_info[part]["incremental_fraction"]


def create_hopping(hilbert, *terms):
    """Each term lists the sites that it fills, and then as many that it empties."""
    terms = [tuple((site, int(2 * k < len(x))) for k, site in enumerate(x)) for x in terms]
    return nk.operator.FermionOperator2ndJax(hilbert, terms, 1 + np.arange(len(terms)) / 10)


RING = [(i, (i + step) % N) for i in range(N) for step in (1, -1)]
OPERATORS = {
    "three factors": lambda: create_hopping(SPINLESS, *RING, (0, 3, 5, 1), (2, 4, 3, 0)),
    "RBMModPhase": lambda: nk.operator.Heisenberg(BALANCED, CHAIN).to_jax_operator(),
    "Jastrow": lambda: nk.operator.BoseHubbardJax(BOSONS, CHAIN, U=1.0),
    "Gutzwiller": lambda: nk.operator.Heisenberg(BALANCED, CHAIN).to_jax_operator(),
}


@pytest.mark.parametrize("name", mark_slow_except(OPERATORS, "Jastrow"))
@pytest.mark.usefixtures("force_updates")
def test_samples_and_local_values(name):
    hilbert = MODELS[name][0]
    state = create_model_state(name, 2048, n_samples=2048, n_discard_per_chain=30)
    check_local_values(state, OPERATORS[name]())
    assert get_incremental_fraction(state) > 0.95
    assert get_incremental_fraction(state, "sampling") == 1
    assert hilbert is BOSONS or compute_p_value(state) > 1e-3  # Most boson states are too rare.


@pytest.mark.slow
@pytest.mark.usefixtures("force_updates")
def test_changes_that_no_formula_covers_take_the_full_pass():
    """One term changes four sites, and another adds a row to the determinant."""
    state = create_model_state("columns", 64)
    operator = create_hopping(SPINLESS, *RING, (0, 1, 2, 3), (2, 3, 4))
    with mock.patch.object(local_values, "MAX_CHANGE_SIZE", 3):
        check_local_values(state, operator)
    assert 0.3 < get_incremental_fraction(state) < 0.87  # The references are 1/8.


@pytest.mark.slow
@pytest.mark.usefixtures("force_updates")
def test_nearly_singular_orbitals():
    def model(p, x):
        return nk.jax.logdet_cmplx(gather_rows(p["m"], x))

    sampler = nk.sampler.MetropolisFermionHop(SPINLESS, graph=CHAIN, n_chains=2048, sweep_size=9)
    state = create_state(model, PARAMETERS, sampler, n_samples=2048, n_discard_per_chain=30)
    for distance in (1e-3, 1e-13, 0):
        orbitals = np.array(PARAMETERS["m"])
        orbitals[1] = orbitals[0] + distance * orbitals[1]
        state.parameters = PARAMETERS | {"m": orbitals}
        check_local_values(state, create_hopping(SPINLESS, *RING))
        assert distance > 1e-6 or not (state.samples[..., :2] == 1).all(-1).any()
        assert get_incremental_fraction(state) > 0.95


@pytest.mark.slow
def test_large_weights_and_many_sites():
    """The cost model chooses updates here, and weights beyond their range take the full pass."""
    graph, hilbert = nk.graph.Chain(200), nk.hilbert.Spin(0.5, 200)
    sampler, model = nk.sampler.MetropolisLocal(hilbert, n_chains=64), nk.models.RBM(alpha=2)
    state = otf.MCState(sampler, model, n_samples=256, n_discard_per_chain=30, sampler_seed=0)
    assert "incremental" in otf.explain(state).forward["sampling"]
    for scale, expected_fraction in ((0.02, 1), (1.0, 1), (50.0, 0)):
        state.parameters = random_like(state.parameters, scale=scale)
        check_local_values(state, nk.operator.IsingJax(hilbert, graph, h=1.0))
        assert get_incremental_fraction(state, "sampling") == expected_fraction
        np.testing.assert_allclose(
            state.sampler_state.log_prob, 2 * state.log_value(state.sampler_state.σ)
        )


@pytest.mark.slow
@pytest.mark.usefixtures("force_updates")
def test_each_step_checks_the_updates():
    """The term is log cosh at every point of the fit, and differs beyond them."""

    def model(p, x):
        angles = x @ p["w"] + p["bias"]
        return (log_cosh(angles) + (angles > 2000)).sum(-1)

    sampler = nk.sampler.MetropolisLocal(SPINS, n_chains=2048, sweep_size=9)
    parameters = {"w": PARAMETERS["w"] / 4, "bias": np.zeros(H)}
    state = create_state(model, parameters, sampler, n_samples=2048, n_discard_per_chain=30)
    for bias, is_incremental in ((0, True), (2000, False)):
        state.parameters = parameters | {"bias": np.eye(H)[0] * bias}
        check_local_values(state, nk.operator.IsingJax(SPINS, CHAIN, h=1.0))
        assert compute_p_value(state) > 1e-3
        assert (get_incremental_fraction(state) > 0) == is_incremental
        assert get_incremental_fraction(state, "sampling") == is_incremental


def test_explain_gives_the_reason():
    state = create_model_state("weighted terms", memory_limit=2**30)
    assert plan_walk(state).incremental_reason.startswith("no rule")
