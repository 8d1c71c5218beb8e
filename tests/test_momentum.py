"""`SR`'s recurrences against dense ones, and against NetKet's SPRING."""

import re
import warnings

import jax
import netket as nk
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import netket_otf_sr as otf
from tests.checks import cg, get_dtypes, mark_slow_except, record_compilations
from tests.models import MODES, UNUSUAL, Case, rbm, rbm_shapes, real
from tests.reference import (
    compute_dense_qgt,
    compute_dense_rows,
    draw_samples,
    from_real,
    random_like,
    relative_error,
    to_real,
)

SPINS = nk.hilbert.Spin(0.5, 4)
ISING = nk.operator.IsingJax(SPINS, nk.graph.Chain(4), h=1.0)


def compute_march_weights(squares, count, template):
    """Both parts of a complex parameter share an entry."""
    mean = np.concatenate([x.ravel() for x in squares]).mean()
    pairs = zip(squares, jax.tree.leaves(template), strict=True)
    relative = to_real([x * (1 + 1j) if np.iscomplexobj(y) else x for x, y in pairs]) / mean
    return np.sqrt((1 + count * relative) / (1 + count))


def check_recurrence(state, tolerance=1e-6, **options):
    """Three steps, each with new samples."""
    sr, template = otf.SR(solver=cg(tol=1e-9), **options), state.parameters
    previous, squares, count = 0 * to_real(template), [0] * len(jax.tree.leaves(template)), 0
    for step in range(3):
        value = {k: x(step) if callable(x) and k != "qgt" else x for k, x in options.items()}
        if isinstance(state, nk.vqs.MCState):
            draw_samples(state, step)
        matrix, gradient = compute_dense_qgt(state), random_like(template, step)
        weights = (
            compute_march_weights(squares, count, template) if value.get("adaptive") and step else 1
        )
        regularizer = value["diag_shift"] * weights + value.get("diag_scale", 0) * np.diag(matrix)
        b = to_real(gradient) + value.get("momentum", 0) * regularizer * previous
        expected = np.linalg.solve(matrix + np.diag(regularizer), b)
        norm = np.sqrt(expected @ matrix @ expected)
        expected = expected * min(1, value.get("max_norm", np.inf) / norm)

        update = sr(state, gradient, step)
        assert get_dtypes(update) == get_dtypes(template)
        assert relative_error(to_real(update), expected) < tolerance
        assert sr.norm == (pytest.approx(norm, tolerance) if "max_norm" in value else None)

        decay = value.get("decay", 0.995)
        change = jax.tree.leaves(from_real(expected - previous, template))
        squares = [decay * x + abs(y) ** 2 for x, y in zip(squares, change, strict=True)]
        previous, count = expected, decay * count + 1
    return sr


@pytest.mark.parametrize(
    "name", mark_slow_except(["holomorphic", "signed", "mixed", "mixes samples"], "mixed")
)
def test_march(name):
    state = (MODES | UNUSUAL)[name].state()
    check_recurrence(state, diag_shift=1e-2, momentum=0.9, adaptive=True)


@pytest.mark.parametrize(
    "name", mark_slow_except(["holomorphic", "non-holomorphic"], "holomorphic")
)
def test_spring(name):
    check_recurrence(MODES[name].state(n_samples=12), diag_shift=1e-2, momentum=0.9)


def test_any_settings_and_schedules():
    state = MODES["real"].state(n_samples=12)

    def schedules(low, high):
        ends = st.floats(low, high)
        return ends | st.builds(optax.linear_schedule, ends, ends, st.just(2))

    @settings(max_examples=8)
    @given(
        shift=schedules(1e-3, 1.0),
        scale=schedules(0.0, 1.0),
        momentum=schedules(0.0, 1.0),
        decay=st.floats(0.0, 0.999),
        bound=schedules(0.1, 10.0),
    )
    def check(shift, scale, momentum, decay, bound):
        options = {"diag_shift": shift, "diag_scale": scale, "momentum": momentum, "decay": decay}
        check_recurrence(state, adaptive=True, max_norm=bound, **options)

    check()


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"method": "sample_space"},
        {"method": "parameter_space"},
        {"method": "general", "chunk_size": 7},
        {"qgt": otf.QGTJacobian(mode="complex")},
    ],
    ids=["sample space", "parameter space", "general", "stored"],
)
def test_operator_options_pass_through(options):
    state = MODES["mixed"].state()
    sr = check_recurrence(state, diag_shift=1e-2, momentum=0.9, adaptive=True, **options)
    if options.get("method", "").endswith("space"):
        assert options["method"].replace("_", "-") in sr.info.method


@pytest.mark.parametrize("shift", [0.0, 1e-8])
def test_momentum_preserves_the_null_space_component(shift):
    """λμφ is below the tolerance here, and yet most of the update."""
    state = MODES["real"].state(n_samples=12)
    sr, previous = otf.SR(diag_shift=shift, momentum=0.9), 0 * to_real(state.parameters)
    for step in range(3):
        draw_samples(state, step)
        rows, force = compute_dense_rows(state)[0], np.random.default_rng(step).standard_normal(12)
        previous = 0.9 * previous + np.linalg.pinv(rows, 1e-10) @ (force - 0.9 * rows @ previous)
        update = sr(state, from_real(rows.T @ force, state.parameters))
        assert relative_error(to_real(update), previous) < 1e-3


@pytest.mark.slow
def test_single_precision_and_another_solver():
    state = Case(rbm, rbm_shapes(real, dtype=np.float32)).state()
    check_recurrence(state, 1e-3, diag_shift=1e-1, momentum=0.9, adaptive=True, max_norm=1.0)
    state, flatten = MODES["real"].state(), lambda x: jax.flatten_util.ravel_pytree(x)[0]
    iterative = otf.SR(momentum=0.9, adaptive=True, solver=cg(tol=1e-12))
    direct = otf.SR(momentum=0.9, adaptive=True, solver=nk.optimizer.solver.cholesky)
    for step in range(3):
        gradient = random_like(state.parameters, step)
        assert (
            relative_error(direct(state, flatten(gradient)), flatten(iterative(state, gradient)))
            < 1e-8
        )


def create_state(n_samples=32):
    model, sampler = nk.models.RBM(alpha=2), nk.sampler.ExactSampler(SPINS)
    state = nk.vqs.MCState(sampler, model, n_samples=n_samples, seed=0, sampler_seed=1)
    state.parameters = random_like(state.parameters, scale=0.2)
    return state


def build_driver(sr):
    return nk.driver.VMC(
        ISING, optax.sgd(0.02), variational_state=create_state(), preconditioner=sr
    )


@pytest.mark.slow
def test_spring_matches_netket():
    options = {"diag_shift": 1e-2, "momentum": optax.linear_schedule(0.9, 0.5, 5)}
    reference = nk.driver.VMC_SR(
        ISING, optax.sgd(0.02), variational_state=create_state(), **options
    )
    ours = build_driver(otf.SR(solver=cg(tol=1e-12), **options))
    for driver in (ours, reference):
        driver.run(8, show_progress=False)
    assert (
        relative_error(to_real(ours.state.parameters), to_real(reference.state.parameters)) < 1e-9
    )


def test_run_logs_solves_without_warnings_or_recompilation():
    def shift(step):
        return 1e-2 / (1 + step)

    log = nk.logging.RuntimeLog()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        driver = build_driver(
            sr := otf.SR(diag_shift=shift, momentum=0.9, adaptive=True, max_norm=1)
        )
        assert driver.state.n_samples < driver.state.n_parameters
        driver.run(1, out=log, callback=otf.log_solve, show_progress=False)
    with record_compilations() as later:
        driver.run(9, out=log, callback=otf.log_solve, show_progress=False)
    assert not [name for name in later if re.search("solve|momentum|history|clip_update", name)]
    assert len(log["SR"]["seconds"]) == 10
    assert log["SR"]["converged"].values.all()
    logged = {
        name: log["SR"][name].values[-1] for name in ("iterations", "residual", "seconds", "norm")
    }
    assert list(logged.values()) == [sr.info.iterations, sr.info.residual, sr.seconds, sr.norm]
    assert sr.info.iterations > 0 < sr.seconds


@pytest.mark.filterwarnings("ignore::netket.errors.InsufficientSamplesForSRWarning")
def test_log_of_other_preconditioners():
    log, options = nk.logging.RuntimeLog(), {"callback": otf.log_solve, "show_progress": False}
    build_driver(nk.optimizer.SR(qgt=otf.QGTOnTheFly)).run(1, out=log, **options)
    assert log["SR"]["residual"].values[0] <= 1e-5
    with pytest.raises(TypeError, match="log_solve needs"):
        build_driver(None).run(1, **options)


def test_failed_step_preserves_momentum():
    state = MODES["holomorphic"].state(n_samples=12)
    gradient = random_like(state.parameters)
    failed, control = (otf.SR(diag_shift=1e-2, momentum=0.9) for _ in range(2))
    for sr in (failed, control):
        sr(state, gradient)
    with pytest.raises(FloatingPointError, match=r"the gradient\) for b"):
        failed(state, gradient | {"b": np.nan * gradient["b"]})
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(lambda g: failed(state, g))(gradient)
    np.testing.assert_array_equal(
        to_real(failed(state, gradient)), to_real(control(state, gradient))
    )


def test_zero_gradients_give_zero_updates():
    state = MODES["real"].state(n_samples=12)
    sr = otf.SR(diag_scale=0.1, momentum=0.9, adaptive=True, max_norm=1)
    for _ in range(2):
        assert not to_real(sr(state, jax.tree.map(np.zeros_like, state.parameters))).any()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"momentum": 1.5}, ValueError, "momentum must be a number from 0 to 1, got 1.5"),
        ({"momentum": np.nan}, ValueError, "momentum must be"),
        ({"momentum": True}, ValueError, "momentum must be"),
        ({"decay": None}, ValueError, "decay must be"),
        ({"max_norm": 0}, ValueError, "max_norm must be a positive number"),
        ({"adaptive": 0.995}, TypeError, "adaptive must be True or False"),
        ({"momentun": 0.9}, TypeError, "momentun"),
        ({"qgt": nk.optimizer.qgt.QGTOnTheFly}, TypeError, "work with nk.optimizer.SR"),
        ({"qgt": otf.QGTOnTheFly(diag_shift=1.0)}, ValueError, "Give diag_shift to SR"),
    ],
)
def test_constructor_rejects_invalid_settings(options, error, message):
    with pytest.raises(error, match=message):
        otf.SR(**options)


def test_schedules_are_checked():
    sr = otf.SR(momentum=lambda step: step)
    with pytest.raises(TypeError, match="momentum is a schedule"):
        sr(None, None)
    with pytest.raises(ValueError, match="momentum must be"):
        sr(None, None, 2)
