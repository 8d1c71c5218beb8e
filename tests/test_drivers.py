"""NetKet's drivers, against exact diagonalization, exact evolution and the dense reference."""

import gc
import os
import subprocess
import sys
from pathlib import Path

import flax.serialization
import jax
import netket as nk
import netket.experimental as nkx
import numpy as np
import optax
import psutil
import pytest
import scipy.linalg

import netket_otf_sr as otf
from examples import real_time
from tests.checks import cg, record_compilations
from tests.reference import (
    add_shift,
    compute_dense_qgt,
    random_like,
    relative_error,
    to_real,
)

SPINS = nk.hilbert.Spin(0.5, 3)
ISING = nk.operator.Ising(SPINS, nk.graph.Chain(3), h=1.0)
DECAY = nk.operator.LocalLiouvillian(
    0.5 * nk.operator.spin.sigmax(nk.hilbert.Spin(0.5, 1), 0),
    [nk.operator.spin.sigmam(nk.hilbert.Spin(0.5, 1), 0)],
)


def create_sampled_state(model, n_samples=256):
    return nk.vqs.MCState(
        nk.sampler.ExactSampler(SPINS), model, n_samples=n_samples, seed=0, sampler_seed=1
    )


def build_vmc_driver(optimizer, **options):
    sr = nk.optimizer.SR(qgt=otf.QGTOnTheFly, **options)
    state = create_sampled_state(nk.models.RBM(alpha=2))
    return nk.driver.VMC(ISING, optimizer, variational_state=state, preconditioner=sr)


def compute_energy_error(state):
    psi = state.to_array()
    return abs(np.vdot(psi, ISING.to_dense() @ psi) / nk.exact.full_ed(ISING)[0] - 1)


@pytest.mark.slow
def test_vmc_with_schedules_warm_starts_and_a_checkpoint():
    def build_driver():
        optimizer = optax.chain(optax.clip_by_global_norm(5), optax.sgd(0.05, momentum=0.3))
        shift, scale = optax.linear_schedule(1e-1, 1e-4, 30), optax.linear_schedule(0.1, 0, 10)
        return build_vmc_driver(
            optimizer, diag_shift=shift, diag_scale=scale, solver_restart=True, solver=cg(tol=1e-11)
        )

    first = build_driver()
    first.run(20, show_progress=False)
    first.state.reset()
    resumed = flax.serialization.from_bytes(build_driver(), flax.serialization.to_bytes(first))
    for run in (first, resumed):
        run.run(80, show_progress=False)
    assert compute_energy_error(first.state) < 1e-4
    assert relative_error(to_real(resumed.state.parameters), to_real(first.state.parameters)) < 1e-6


@pytest.mark.slow
def test_vmc_on_a_full_sum():
    state = nk.vqs.FullSumState(SPINS, nk.models.RBMModPhase(alpha=2), seed=0)
    sr = nk.optimizer.SR(qgt=otf.QGTJacobian, diag_shift=1e-4)
    nk.driver.VMC(ISING, optax.sgd(0.05), variational_state=state, preconditioner=sr).run(
        200, show_progress=False
    )
    assert compute_energy_error(state) < 1e-5


@pytest.mark.slow
def test_long_run_does_not_recompile_or_leak():
    driver = build_vmc_driver(
        optax.sgd(0.01), diag_shift=optax.linear_schedule(1e-2, 1e-3, 999), solver_restart=True
    )

    def measure_memory_after(steps):
        driver.run(steps, show_progress=False)
        gc.collect()
        return len(jax.live_arrays()), psutil.Process().memory_info().rss

    with record_compilations() as first:
        driver.run(1, show_progress=False)
    with record_compilations() as later:
        arrays, resident = measure_memory_after(199)
        arrays_later, resident_later = measure_memory_after(1800)
    assert any("_solve" in name for name in first)
    assert not later
    assert arrays_later <= arrays
    assert resident_later - resident < 2**23
    state = driver.state
    state.sample()
    with jax.checking_leaks():  # NetKet's sampler does not pass this check.
        otf.QGTOnTheFly(state, diag_scale=0.1, chunk_size=99).solve(
            cg(), otf.QGTOnTheFly(state) @ state.parameters
        )


@pytest.mark.parametrize(
    ("time", "options"),
    [
        pytest.param("real", {"error_norm": "qgt"}, marks=pytest.mark.slow),
        ("imag", {"linear_solver": cg(tol=1e-9)}),
    ],
    ids=["real", "imag with CG"],
)
def test_tdvp_follows_the_exact_evolution(time, options):
    state = nk.vqs.FullSumState(SPINS, nk.models.RBM(alpha=3, param_dtype=complex), seed=0)
    state.parameters = random_like(state.parameters, scale=0.2)
    factor = -1j if time == "real" else -1
    start = state.to_array()
    integrator = nkx.dynamics.RK45(dt=0.01, adaptive=True, rtol=1e-7)
    options = options | {"propagation_type": time, "qgt": otf.QGTOnTheFly}
    driver = nkx.TDVP(ISING, state, integrator, **options)
    driver.run(0.2, show_progress=False)
    exact = scipy.linalg.expm(float(driver.t) * factor * ISING.to_dense()) @ start
    assert real_time.compute_infidelity(state.to_array(), exact) < 1e-9


@pytest.mark.slow
def test_real_time_without_holomorphy():
    """NetKet's force is wrong there with any QGT. The example's workaround is exact."""
    assert real_time.main(sites=2) < 1e-8
    qgt = nk.optimizer.qgt.QGTJacobianDense(mode="complex")
    assert real_time.evolve(2, 1, propagation_type="real", qgt=qgt) > 1e-3


def create_mixed_state(model, n_samples):
    sampler = nk.sampler.ExactSampler(DECAY.hilbert)
    return nk.vqs.MCMixedState(sampler, model, n_samples=n_samples, seed=0, sampler_seed=1)


@pytest.mark.slow
def test_lindblad_dynamics():
    state = create_mixed_state(nk.models.LogStateVector(DECAY.hilbert), 2**14)
    start = np.array([[0.5, 0.3], [0.3, 0.5]])
    state.parameters = {"logstate": np.log(start.ravel() + 0j)}
    exact = scipy.linalg.expm(0.3 * DECAY.to_dense()) @ state.to_matrix().ravel()
    driver = nkx.TDVP(DECAY, state, nkx.dynamics.RK4(dt=0.05), qgt=otf.QGTOnTheFly)
    driver.run(0.3, show_progress=False)
    assert relative_error(state.to_matrix().ravel(), exact) < 1e-5


@pytest.mark.slow
def test_steady_state():
    state = create_mixed_state(nk.models.NDM(alpha=2, beta=2), 1024)
    state.parameters = random_like(state.parameters, scale=0.2)
    sr = nk.optimizer.SR(qgt=otf.QGTOnTheFly, diag_shift=1e-3)
    driver = nk.driver.SteadyState(
        DECAY, optax.sgd(0.05), variational_state=state, preconditioner=sr
    )
    driver.run(200, show_progress=False)
    exact = scipy.linalg.null_space(DECAY.to_dense()).reshape(2, 2)
    assert relative_error(state.to_matrix(), exact / np.trace(exact)) < 1e-2


@pytest.mark.slow
def test_state_reconstruction_takes_the_dense_step():
    state, expected = create_sampled_state(nk.models.RBM(param_dtype=complex)), []
    state.parameters = random_like(state.parameters, scale=0.3)
    sr = nk.optimizer.SR(otf.QGTOnTheFly, cg(tol=1e-10), diag_shift=1e-2)

    def preconditioner(state, gradient, step):
        change = np.linalg.solve(add_shift(compute_dense_qgt(state), 1e-2), to_real(gradient))
        expected.append(to_real(state.parameters) - 0.1 * change)
        return sr(state, gradient, step)

    rotations = np.array([[[1, 1], [1, -1]], [[1, -1j], [1, 1j]]]) / 2**0.5
    bases = [nk.operator.LocalOperator(SPINS, x, [site]) for site, x in enumerate(rotations)]
    data = np.asarray(SPINS.all_states()), np.empty(8, object)
    data[1][:] = 4 * bases
    options = {"variational_state": state, "preconditioner": preconditioner, "seed": 0}
    nkx.QSR(data, 4, optax.sgd(0.1), **options).run(2, show_progress=False)
    assert relative_error(to_real(state.parameters), expected[1]) < 1e-8


@pytest.mark.slow
@pytest.mark.parametrize("x64", ["0", "1"])
def test_float32_training_emits_no_warnings(x64):
    result = subprocess.run(
        [sys.executable, "-W", "error::RuntimeWarning", "-m", "tests.single_precision_run"],
        env=os.environ | {"NETKET_ENABLE_X64": x64, "JAX_ENABLE_X64": x64},
        cwd=Path(__file__).parents[1],
        capture_output=True,
        text=True,
        timeout=500,
    )
    assert result.returncode == 0, result.stderr
