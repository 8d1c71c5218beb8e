"""Local values of `otf.MCState` against NetKet's."""

import jax
import jax.numpy as jnp
import netket as nk
import numpy as np
import pytest

from netket_otf_sr._forward.connections import compute_local_sums
from netket_otf_sr._netket.forward import plan_local_values
from tests.checks import mark_slow_except
from tests.forward import (
    CHAIN,
    ISING,
    SPINS,
    allow_small_single_passes,
    check_local_values,
    compute_reference_values,
    create_state,
)
from tests.models import UNUSUAL, H, L, act, cplx, rbm, rbm_shapes, real
from tests.reference import draw_samples, random_like
from tests.test_random_graphs import SEED_COUNT, create_random_model

INDEPENDENT = "scan", "convolution", "determinant of chosen rows", "custom_vjp alone", "embedding"
COUPLED = "mixes samples", "depends on the sample index", "cannot be vmapped"
RBM_PARAMETERS = random_like(rbm_shapes(cplx), scale=0.3)


@pytest.fixture(autouse=True)
def use_single_precision():
    with allow_small_single_passes():
        yield


def create_sampled_state(function, parameters, **options):
    draw_samples(state := create_state(function, parameters, **options), 0)
    return state


@pytest.fixture(scope="module")
def rbm_state():
    return create_sampled_state(rbm, RBM_PARAMETERS)


@pytest.mark.parametrize("name", mark_slow_except(INDEPENDENT + COUPLED, "mixes samples"))
def test_unusual_model(name):
    case = UNUSUAL[name]
    state = create_sampled_state(case.function, random_like(case.shapes, 3, 0.4))
    fraction = check_local_values(state)
    assert fraction is None if name in COUPLED else fraction > 0.5


@pytest.mark.parametrize("name", ["branches on the batch size", "needs a batch"])
def test_model_that_depends_on_the_chunk_size_is_not_chunked(name):
    case = UNUSUAL[name]
    state = create_sampled_state(case.function, random_like(case.shapes), chunk_size=1)
    assert plan_local_values(state) is None


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(1, SEED_COUNT, 7))
def test_random_graph(seed):
    case = create_random_model(seed)
    fraction = check_local_values(
        create_sampled_state(case.function, random_like(case.shapes, 3, 0.4))
    )
    assert fraction is None or fraction > 0.5


def test_check_runs_on_every_call():
    """The model's digits cancel only for the second parameters, and overflow for the third."""

    def model(p, x):
        return jnp.log(jnp.cosh(p["scale"] * ((x @ p["w"] + p["shift"]) - p["shift"]))).sum(-1)

    def create_parameters(shift, scale):
        return {"w": random_like(real(L, H), scale=0.3), "shift": shift, "scale": scale}

    state, fractions = create_sampled_state(model, create_parameters(0.0, 1.0)), []
    for shift, scale in (0.0, 1.0), (1e6, 1.0), (0.0, 80.0), (0.0, 1.0):
        state.parameters = create_parameters(shift, scale)
        draw_samples(state, 0)
        fractions.append(check_local_values(state))
    assert min(fractions[::3]) > 0.8
    assert fractions[1:3] == [0, 0]


@pytest.mark.parametrize("distance", [1e-4, 1e-9, 1e-60])
def test_sample_near_a_node(distance, node_state):
    """One sample, which is not among the references, has |ψ| of about `distance`."""
    samples = np.array(node_state.samples)
    samples[..., 0], samples[1, 1] = -1, 1
    node_state.parameters = node_state.parameters | {"distance": distance}
    node_state._samples = jax.device_put(samples, jax.P("S"))
    check_local_values(node_state)
    actual = node_state.local_estimators(ISING).data[1, 1]
    np.testing.assert_allclose(actual, compute_reference_values(node_state, ISING)[1, 1], rtol=1e-4)


@pytest.fixture(scope="module")
def node_state():
    def model(p, x):
        return jnp.log(((x + 3) * p["w"] - 4 * p["w"]) ** 2 @ np.ones(L) + p["distance"] + 0j)

    return create_sampled_state(model, {"w": random_like(real(L)), "distance": 1.0})


def test_eigenstate_has_zero_variance():
    energy, vector = nk.exact.lanczos_ed(ISING, compute_eigenvectors=True)

    def model(p, x):
        return ((x @ SPINS.all_states().T.astype(float) == L) * p["log_psi"]).sum(-1)

    state = create_sampled_state(model, {"log_psi": np.log(abs(vector[:, 0]))})
    np.testing.assert_allclose(state.local_estimators(ISING).data, energy[0], rtol=1e-9)
    assert state.forward_info["local_values"]["single_fraction"] == 0


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sum", "diagonal", "squared"])
def test_operator(name, rbm_state):
    heisenberg = nk.operator.Heisenberg(SPINS, CHAIN).to_jax_operator()
    operator = {
        "sum": heisenberg + 1j * nk.operator.spin.sigmam(SPINS, 0).to_jax_operator(),
        "diagonal": nk.operator.spin.sigmaz(SPINS, 0).to_jax_operator(),
        "squared": nk.operator.Squared(heisenberg),
    }[name]
    check_local_values(rbm_state, operator)


@pytest.mark.parametrize("chunk_size", mark_slow_except([None, 16], None))
def test_gradient_matches_netket(chunk_size):
    state = create_sampled_state(rbm, RBM_PARAMETERS, chunk_size=chunk_size, precision="full")
    model = {"apply_fun": state._apply_fun, "variables": state.variables}
    draw_samples(reference := nk.vqs.MCState(state.sampler, **model, n_samples=128), 0)
    (mean, actual), (expected_mean, expected) = (
        x.expect_and_grad(ISING) for x in (state, reference)
    )
    assert state.forward_info["local_values"]["single_fraction"] == 0
    np.testing.assert_allclose(mean.mean, expected_mean.mean, rtol=1e-12)
    np.testing.assert_allclose(state.expect(ISING).error_of_mean, expected_mean.error_of_mean)
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, atol=1e-12), actual, expected)


def test_overloads_of_users_take_precedence(rbm_state):
    class WithKernel(nk.operator.IsingJax):
        pass

    class WithEstimator(nk.operator.IsingJax):
        pass

    jax.tree_util.register_pytree_node_class(WithKernel)

    @nk.vqs.get_local_kernel.dispatch
    def get_kernel(vstate: nk.vqs.MCState, operator: WithKernel):
        return lambda apply, variables, samples, operator: jnp.full(len(samples), 7.0)

    @nk.vqs.local_estimators.dispatch
    def estimate(vstate: nk.vqs.MCState, operator: WithEstimator, chunk_size: None):
        return "overloaded"

    assert rbm_state.expect(WithKernel(SPINS, CHAIN, h=1.0)).mean == 7
    assert rbm_state.local_estimators(WithEstimator(SPINS, CHAIN, h=1.0)) == "overloaded"


@pytest.mark.slow
def test_memory_limit_bounds_the_temporaries():
    limit, parameters = 2**20, {"w": random_like(real(L, 2048), scale=0.02)}
    state = create_sampled_state(
        lambda p, x: act(x @ p["w"]), parameters, n_samples=1088, memory_limit=limit
    )
    plan, variables, _ = plan_local_values(state)
    arguments = variables, ISING, state.samples, np.arange(1088, dtype=np.int32), np.int32(1)
    compiled = compute_local_sums.lower(plan.full, 0, limit // 2, *arguments).compile()
    if jax.default_backend() == "cpu":  # A GPU's BLAS has a fixed workspace.
        assert compiled.memory_analysis().temp_size_in_bytes < limit
    assert check_local_values(state) > 0.5
