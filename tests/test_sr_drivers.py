"""`VMC_SR` and `Infidelity_SR` give the updates and the logs of NetKet's drivers."""

from functools import partial

import jax
import jax.numpy as jnp
import netket as nk
import numpy as np
import optax
import pytest

import netket_otf_sr as otf
from tests.checks import SHIFT, cg, record_compilations
from tests.models import MODES
from tests.reference import (
    SITES,
    compute_dense_rows,
    from_real,
    make_state,
    random_like,
    relative_error,
    to_real,
)
from tests.test_natural_gradient import compute_reference

HILBERT = nk.hilbert.Spin(0.5, SITES)
ISING = nk.operator.IsingJax(HILBERT, nk.graph.Chain(SITES), h=1.0)
OPTIMIZER = optax.sgd(0.02)
ACCURATE = cg(tol=1e-12)


def create_state(dtype=float, seed=0, *, is_full_sum=False, n_samples=32, machine_pow=2):
    model = nk.models.RBM(param_dtype=dtype)
    if is_full_sum:
        state = nk.vqs.FullSumState(HILBERT, model, seed=seed)
    else:
        sampler = nk.sampler.MetropolisLocal(HILBERT, n_chains=8, machine_pow=machine_pow)
        state = nk.vqs.MCState(sampler, model, n_samples=n_samples, seed=seed, sampler_seed=seed)
    state.parameters = jax.device_put(random_like(state.parameters, seed, scale=0.1), jax.P())
    return state


def build_vmc(module=otf, state=None, **options):
    options = {"diag_shift": SHIFT} | options
    return module.VMC_SR(ISING, OPTIMIZER, variational_state=state or create_state(), **options)


def build_infidelity(module=otf, state=None, target=None, **options):
    options = {"diag_shift": SHIFT, "variational_state": state or create_state()} | options
    return module.Infidelity_SR(target or create_state(seed=1), OPTIMIZER, **options)


def run_steps(driver, count=3, **options):
    """Return the parameters and the log's arrays."""
    log = nk.logging.RuntimeLog()
    driver.run(count, out=log, show_progress=False, **options)
    histories = jax.tree.map(lambda x: x.to_dict(), log.data.to_dict())
    return to_real(driver.state.parameters), histories


def check_same_run(driver, reference, tolerance=1e-9):
    (actual, log), (expected, expected_log) = run_steps(driver), run_steps(reference)
    assert relative_error(actual, expected) < tolerance
    assert log.pop("wallclock").keys() == expected_log.pop("wallclock").keys()
    jax.tree.map(
        lambda *x: np.testing.assert_allclose(*x, 1e3 * tolerance, 1e-12), log, expected_log
    )
    return log


def test_vmc_matches_netket_and_compiles_once():
    options = {
        "diag_shift": optax.linear_schedule(0.1, 0.01, 3),
        "momentum": optax.linear_schedule(0.9, 0.5, 3),
    }
    driver = build_vmc(**options)
    assert isinstance(driver, nk.driver.VMC_SR)
    log = check_same_run(driver, reference := build_vmc(nk.driver, **options), tolerance=1e-4)
    assert {"Energy", "Energy_ema", "info"} <= log.keys()
    for name in ("mode", "use_ntk", "on_the_fly", "chunk_size_bwd", "proj_reg"):
        assert getattr(driver, name) == getattr(reference, name)
    driver.linear_solver = ACCURATE
    with record_compilations() as names:
        _, log = run_steps(driver, callback=otf.log_solve)
    assert names == []
    assert log["SR"]["residual"]["value"].max() < 1e-12
    assert log["SR"]["seconds"]["value"].min() > 0


@pytest.mark.slow
@pytest.mark.parametrize("build", [build_vmc, partial(build_infidelity, operator=ISING)])
def test_complex_full_sum_matches_netket(build):
    def build_driver(module, solver):
        states = [create_state(complex, seed, is_full_sum=True) for seed in (0, 1)]
        states = states[:1] if build is build_vmc else states
        return build(module, *states, momentum=0.5, linear_solver=solver)

    reference = build_driver(nk.driver, nk.optimizer.solver.cholesky)
    check_same_run(build_driver(otf, ACCURATE), reference)


def test_infidelity_matches_netket():
    driver = build_infidelity(momentum=0.5, linear_solver=ACCURATE)
    check_same_run(driver, build_infidelity(nk.driver, momentum=0.5))


def report_system(matrix, b, dv=None):
    return jnp.linalg.solve(matrix, b), {"A": matrix, "b": b, "dv": dv}


SYSTEMS = {
    "holomorphic": {"use_ntk": True, "on_the_fly": False, "proj_reg": 0.5},
    "non-holomorphic": {"use_ntk": False},
    "modulus and phase": {"use_ntk": True, "on_the_fly": True, "proj_reg": lambda step: step},
    "real to complex": {"use_ntk": True, "on_the_fly": False, "mode": "real"},
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SYSTEMS)
def test_linear_solver_gets_the_system_of_netket(name):
    results = []
    for module in (otf, nk.driver):
        state, options = MODES[name].state(n_samples=12), {"momentum": 0.7} | SYSTEMS[name]
        driver, samples = build_vmc(module, state, linear_solver=report_system, **options), None
        for _ in range(2):
            state._samples = samples = state.samples if samples is None else samples
            _, update = driver.compute_loss_and_update()
            driver.update_parameters(update)
            driver._step_count += 1
        results.append((update, driver.info))
    jax.tree.map(lambda *x: np.testing.assert_allclose(*x, rtol=1e-7, atol=1e-9), *results)


@pytest.mark.slow
def test_zero_shift_and_sr_dtype_reach_the_solver():
    state = MODES["real"].state(n_samples=12)
    driver = build_vmc(state=state, diag_shift=0.0, linear_solver=nk.optimizer.solver.pinv)
    rows = np.concatenate(compute_dense_rows(state))
    values = np.asarray(state.local_estimators(ISING).data).ravel()
    expected = np.linalg.pinv(rows, 1e-8)[:, :12] @ (2 * (values - values.mean()) / 12**0.5)
    assert relative_error(to_real(driver.compute_loss_and_update()[1]), expected) < 1e-7
    assert driver.solve_info is None
    driver.linear_solver = nk.optimizer.solver.cholesky
    driver.diag_shift = -1.0
    with pytest.raises(FloatingPointError, match="NaN or inf for a finite system"):
        driver.compute_loss_and_update()

    state = make_state(nk.models.RBM(alpha=2, param_dtype=np.float32), n_samples=64)
    for use_ntk in (False, True):
        options = {"linear_solver": report_system, "sr_dtype": "float64", "use_ntk": use_ntk}
        driver = build_vmc(state=state, momentum=0.5, **options)
        assert driver.compute_loss_and_update()[1]["visible_bias"].dtype == np.float32
        assert driver.info["A"].dtype == driver.info["b"].dtype == np.float64


@pytest.mark.slow
@pytest.mark.parametrize("solver", [ACCURATE, report_system], ids=["cg", "dense"])
def test_march_on_mixed_parameters_matches_the_preconditioner(solver):
    """The caller applies the updates, without `update_parameters`."""
    options = {"momentum": 0.8, "adaptive": True, "decay": 0.9, "max_norm": 1.0, "diag_scale": 0.1}
    state = MODES["mixed"].state()
    sr = otf.SR(diag_shift=SHIFT, solver=ACCURATE, **options)
    driver, samples = build_vmc(state=state, linear_solver=solver, **options), state.samples
    for _ in range(3):
        _, update = driver.compute_loss_and_update()
        values = 2 * state.local_estimators(ISING).data.ravel()
        targets = np.stack([values.real, values.imag]) / values.size**0.5
        gradient = np.einsum("cnp,cn->p", compute_dense_rows(state), targets)
        expected = sr(state, from_real(gradient, state.parameters))
        assert relative_error(to_real(update), to_real(expected)) < 1e-8
        assert driver.norm == pytest.approx(sr.norm)
        state.parameters = jax.tree.map(lambda x, y: x - 0.02 * y, state.parameters, update)
        state._samples = samples


def test_reweighting_within_replicas():
    state, replica_count = create_state(machine_pow=1, n_samples=256), 2
    state.n_replicas = replica_count
    driver = build_vmc(state=state, linear_solver=ACCURATE)
    statistics, update = driver.compute_loss_and_update()
    driver._log_additional_data(log := {})

    values = np.asarray(state.local_estimators(ISING).data).reshape(replica_count, -1)
    weights = np.exp(state.log_value(state.samples)).reshape(values.shape)
    weights /= weights.sum(1, keepdims=True)
    labels = np.arange(replica_count).repeat(values.shape[1])
    _, expected = compute_reference(state, values.ravel(), weights.ravel(), labels)
    assert relative_error(to_real(update), expected) < 1e-8
    means = np.sum(weights * values, 1)
    variances = np.sum(weights * (values - means[:, None]) ** 2, 1)
    np.testing.assert_allclose(log["Energy_replicas"]["Mean"], means)
    np.testing.assert_allclose(log["Energy_replicas"]["Variance"], variances)
    np.testing.assert_allclose([statistics.mean, log["Energy_ema"].mean], means.mean())
    np.testing.assert_allclose(statistics.variance, variances.mean())
    independent_error = np.linalg.norm(weights * (values - means[:, None])) / replica_count
    assert 0.5 < statistics.error_of_mean / independent_error < 2
    assert log["effective_sample_size"] == pytest.approx(replica_count**2 / np.sum(weights**2))


@pytest.mark.slow
@pytest.mark.parametrize("target_sample_count", [2**14, 2**15])
def test_reweighted_infidelity_approaches_the_full_sum(target_sample_count):
    """The target's norm would overflow a ratio of amplitudes."""

    def log_target(variables, x):
        return x @ variables["params"]["field"] + 1000.0

    def create_sampled(machine_pow, **options):
        sampler = nk.sampler.MetropolisLocal(HILBERT, n_chains=1024, machine_pow=machine_pow)
        return nk.vqs.MCState(sampler, sampler_seed=machine_pow, **options)

    exact = create_state(is_full_sum=True)
    target = {"apply_fun": log_target, "variables": {"params": {"field": jnp.full(SITES, 0.15)}}}
    reference = build_infidelity(otf, exact, nk.vqs.FullSumState(HILBERT, **target), diag_shift=1.0)
    state = create_sampled(1, model=exact.model, variables=exact.variables, n_samples=2**14)
    sampled_target = create_sampled(3, n_samples=target_sample_count, chunk_size=1024, **target)
    driver = build_infidelity(otf, state, sampled_target, diag_shift=1.0)
    (actual, update), (expected, expected_update) = (
        x.compute_loss_and_update() for x in (driver, reference)
    )
    assert abs(actual.mean - expected.mean) < 0.02 < expected.mean / 5
    assert relative_error(to_real(update), to_real(expected_update)) < 0.1


@pytest.mark.slow
@pytest.mark.parametrize("n_samples", [64, 256], ids=["wide", "tall"])
def test_float32_update_is_as_accurate_as_netkets(n_samples):
    single = make_state(nk.models.RBM(alpha=2, param_dtype=np.float32), n_samples=n_samples)
    double = make_state(nk.models.RBM(alpha=2), n_samples=n_samples)
    double.parameters = jax.tree.map(lambda x: x.astype(float), single.parameters)
    double._samples = single.samples
    values = np.asarray(single.local_estimators(ISING).data, float).ravel()
    _, expected = compute_reference(double, values, shift=1e-6)
    actual, reference = (
        build_vmc(module, single, diag_shift=1e-6).compute_loss_and_update()[1]
        for module in (otf, nk.driver)
    )
    errors = [relative_error(to_real(x), expected) for x in (actual, reference)]
    assert errors[0] <= errors[1]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"momentum": 1.5}, ValueError, "momentum must be a number from 0 to 1"),
        ({"adaptive": 1}, TypeError, "adaptive must be True or False"),
        ({"mode": "holomorphic"}, ValueError, "mode"),
        ({"sr_dtype": int}, ValueError, "sr_dtype must be float32, float64 or None, got int64"),
        ({"linear_solver": "cholesky"}, TypeError, "linear_solver must be a function"),
        ({"linear_solver": lambda A, b: A}, ValueError, r"where x has the shape \(32,\)"),
        ({"callbacks": [otf.log_solve]}, TypeError, "AbstractCallback"),
        ({"method": "fast"}, ValueError, "method must be one of"),
        ({"memory_limit": 1}, MemoryError, "No plan fits"),
        ({"state": nk.models.RBM()}, TypeError, "must be a NetKet variational state, got RBM"),
    ],
)
def test_invalid_arguments_raise(options, error, message):
    with pytest.raises(error, match=message):
        build_vmc(**options).compute_loss_and_update()


def test_invalid_target_raises():
    (target := create_state()).n_replicas = 2
    with pytest.raises(TypeError, match="one has several replicas"):
        build_infidelity(target=target)
    target = nk.vqs.FullSumState(nk.hilbert.Spin(0.5, SITES, total_sz=0), nk.models.RBM())
    with pytest.raises(ValueError, match="They need the same Hilbert space"):
        build_infidelity(target=target)


def test_deprecated_solver_argument_warns():
    with pytest.warns(FutureWarning, match="linear_solver_fn") as caught:
        assert build_vmc(linear_solver_fn=report_system).linear_solver is report_system
    assert caught[0].filename == __file__
