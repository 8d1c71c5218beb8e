"""Tests for several devices, in one process or in two. test_sharding.py runs them."""

import itertools
import warnings
from functools import partial
from unittest import mock

import jax
import netket as nk
import numpy as np
import pytest
from jax.experimental.multihost_utils import process_allgather

import netket_otf_sr as otf
from benchmarks.collectives import parse_collectives
from netket_otf_sr._jacobian.build import build_jacobian
from netket_otf_sr._plan import device
from netket_otf_sr._solve.stage import Method
from tests.checks import SHIFT, cg, check_diagonal, check_eigenvalues, check_product, check_solve
from tests.forward import (
    SPINS,
    allow_small_single_passes,
    check_local_values,
    compute_p_value,
    force_incremental_passes,
)
from tests.forward import create_state as create_fast_state
from tests.internals import (
    compile_solve,
    create_tiled_stage,
    get_inputs,
    with_jacobian_config,
    with_stages,
)
from tests.models import MODES, UNUSUAL, Case, act, cplx, real, two_layers, two_shapes
from tests.reference import (
    SITES,
    add_shift,
    compute_dense_qgt,
    random_like,
    relative_error,
    to_real,
)
from tests.test_checkpoints import build_vmc_driver, finish_run
from tests.test_incremental import OPERATORS, create_model_state
from tests.test_momentum import check_recurrence
from tests.test_natural_gradient import compute_reference, draw_batch
from tests.test_sr_drivers import ISING, build_vmc, create_state

DEVICE_COUNT, PROCESS_COUNT = jax.device_count(), jax.process_count()
SAMPLE_COUNT = 23 * DEVICE_COUNT * 2
METHODS = "cg", "single_cg", "sample_space", "parameter_space", "general"
OPTIONS = {"chunk_size": 5}, {"diag_scale": 0.1}, {"momentum": 0.9, "adaptive": True}
requires_processes = pytest.mark.skipif(PROCESS_COUNT == 1, reason="needs several processes")


def create_full_sum_state(case):
    """Of 15 states, which no even number of devices divides."""
    sampled = case.state()
    hilbert = nk.hilbert.Spin(0.5, SITES, total_sz=1)
    return nk.vqs.FullSumState(hilbert, apply_fun=sampled._apply_fun, variables=sampled.variables)


def list_combinations():
    """A sample of the pairs of mode and method, with every method. The bits of a counter switch
    the weights and each option on in about half of them."""
    if PROCESS_COUNT == 1:
        pairs, stride = list(itertools.product(MODES, METHODS))[1::2], 3
    else:
        pairs, stride = zip(MODES, itertools.cycle(METHODS)), 1
    return [(*pair, 7 * (k + DEVICE_COUNT) % 16) for k, pair in enumerate(pairs)][::stride]


@pytest.mark.slow
@pytest.mark.parametrize(("mode", "method", "bits"), list_combinations())
def test_update_matches_dense_reference(mode, method, bits):
    state = (
        create_full_sum_state(MODES[mode])
        if bits & 8
        else MODES[mode].state(n_samples=SAMPLE_COUNT)
    )
    options = {k: x for n, option in enumerate(OPTIONS) if bits >> n & 1 for k, x in option.items()}
    sr = check_recurrence(state, diag_shift=SHIFT, method=method, **options)
    if method != "general":
        assert sr.info.method == Method[method.upper()].value


def test_operator_and_gram_matrix_in_panels():
    state = MODES["mixed"].state(n_samples=SAMPLE_COUNT)
    matrix = add_shift(compute_dense_qgt(state), SHIFT)
    operator = otf.QGTOnTheFly(state, diag_shift=SHIFT, chunk_size=5)
    for factor in jax.tree.leaves(
        [block.data for block in operator.materialize().jacobian.sources]
    ):
        assert factor.sharding.shard_shape(factor.shape)[0] == SAMPLE_COUNT // DEVICE_COUNT
    check_product(operator, state, matrix)
    check_diagonal(operator, matrix)
    np.testing.assert_allclose(operator.to_dense(), matrix, atol=1e-12)

    state = MODES["real"].state(n_samples=SAMPLE_COUNT)
    recomputed = with_jacobian_config(
        otf.QGTOnTheFly(state, diag_shift=SHIFT, chunk_size=5), state, held=False
    )
    recomputed = with_stages(recomputed, create_tiled_stage(Method.SAMPLE_SPACE, 16, 2))
    info = check_solve(recomputed, state)
    assert (info.method, info.iterations <= 6) == (Method.SAMPLE_SPACE.value, True)


@pytest.mark.slow
def test_spectrum_and_rows_of_a_padded_full_sum():
    state = create_full_sum_state(MODES["non-holomorphic"])
    operator, matrix = otf.QGTJacobian(state), compute_dense_qgt(state)
    check_eigenvalues(operator, matrix)
    assert operator.rows()["w"].shape[:2] == (15, 2)
    assert "n_samples=15" in repr(operator)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mixes samples", "reads the next sample", "needs a batch"])
def test_batch_spans_all_devices(name):
    state = UNUSUAL[name].state()
    check_solve(otf.QGTOnTheFly(state, diag_shift=SHIFT), state)
    if name == "needs a batch":
        check_solve(otf.QGTOnTheFly(state, diag_shift=SHIFT, chunk_size=3), state)
    else:
        with pytest.raises(ValueError, match="depends on the rest of its batch"):
            otf.QGTOnTheFly(state, chunk_size=3)


@pytest.mark.slow
def test_a_model_that_mixes_samples_sees_no_padding():
    state = create_full_sum_state(UNUSUAL["mixes samples"])
    check_product(otf.QGTOnTheFly(state, diag_shift=SHIFT), state)


def with_expanded_weights(p, x):
    return act(jax.numpy.fft.fft(x @ jax.numpy.kron(p["w"], np.eye(2, 16) + 1) / 9).real)


@pytest.mark.parametrize("chunk_size", [pytest.param(None, marks=pytest.mark.slow), 5])
def test_a_product_is_one_reduction_of_the_parameters(chunk_size):
    state = Case(with_expanded_weights, {"w": real(3, 4)}).state(n_samples=SAMPLE_COUNT)
    operator = otf.QGTOnTheFly(state, chunk_size=chunk_size).materialize()
    product = jax.jit(lambda S, v: S @ v).lower(operator, state.parameters).compile()
    build_program = build_jacobian.lower(
        operator.config.plan.jacobian_config, get_inputs(state)
    ).compile()
    for program in (product, build_program):
        (collective,) = parse_collectives(program).values()
        assert (collective.kind, collective.entries) == ("all-reduce", state.n_parameters)


@pytest.mark.slow
@pytest.mark.parametrize("stores_rows", [False, True])
def test_no_device_holds_the_gram_matrix_or_the_jacobian(stores_rows):
    shapes = two_shapes(real, cplx) | {"w": real(SITES, 512), "b": real(512), "v": cplx(512, 3)}
    state = Case(two_layers(jax.numpy.tanh), shapes).state(n_samples=2048)
    constructor = otf.QGTJacobian if stores_rows else otf.QGTOnTheFly
    operator = constructor(state, method="sample_space")
    program, order = compile_solve(operator, state.parameters), 2 * state.n_samples
    rows = order * (to_real(state.parameters).size if stores_rows else 512)
    assert max(x.entries for x in parse_collectives(program).values()) <= rows / DEVICE_COUNT
    memory = program.memory_analysis()
    peak = memory.argument_size_in_bytes + memory.temp_size_in_bytes
    assert peak <= operator.config.plan.estimate.peak_bytes
    assert f"f32[136,{256 // DEVICE_COUNT},256]" in program.as_text()  # Its share of the triangle.


@pytest.mark.slow
@pytest.mark.parametrize("method", ["auto", "cg"])
def test_the_limit_holds_on_each_device(method):
    shapes = {"w": real(SITES, 256), "b": real(256), "v": cplx(256, 3), "c": cplx(3)}
    state = Case(two_layers(jax.numpy.tanh), shapes).state(n_samples=2048 * DEVICE_COUNT)
    for limit in (32 * 2**20, 4 * 2**20):
        operator = otf.QGTOnTheFly(state, method=method, memory_limit=limit).materialize()
        memory = compile_solve(operator, state.parameters).memory_analysis()
        peak = memory.argument_size_in_bytes + memory.temp_size_in_bytes
        assert peak <= operator.config.plan.estimate.peak_bytes <= limit


@pytest.mark.slow
def test_a_run_resumes_exactly(tmp_path):
    """Each process has its own directory, as on hosts that share no disk."""
    first, second, path = build_vmc_driver(), build_vmc_driver(), tmp_path / "run"
    for action in (otf.save_checkpoint, otf.load_checkpoint):
        with pytest.raises(FileNotFoundError, match="missing"):
            action(tmp_path / "missing/run", first)
    first.run(3, show_progress=False, callback=otf.log_solve)
    otf.save_checkpoint(path, first)
    otf.load_checkpoint(path, second)
    np.testing.assert_array_equal(finish_run(second), finish_run(first))


@pytest.mark.slow
def test_natural_gradient_under_jit():
    state = MODES["mixed"].state(n_samples=SAMPLE_COUNT)
    values, weights, labels = draw_batch(count=SAMPLE_COUNT)
    _, expected = compute_reference(state, values, weights, labels)
    options = {"diag_shift": SHIFT, "solver": cg(tol=1e-11), "group_count": 4}
    compute = partial(otf.compute_natural_gradient, state._apply_fun, **options)
    for function in (compute, jax.jit(compute)):
        update, _ = function(state.variables, state.samples, values, weights=weights, groups=labels)
        assert relative_error(to_real(update), expected) < 1e-8


@pytest.mark.slow
def test_driver_reweights_and_resumes(tmp_path):
    def build_driver(**options):
        state = create_state(machine_pow=1)
        state.chunk_size = 4
        return build_vmc(state=state, momentum=0.5, **options)

    first, second = (build_driver(linear_solver=cg(tol=1e-12)) for _ in range(2))
    state, samples = first.state, jax.device_put(first.state.samples, jax.P())
    values = np.ravel(jax.device_put(state.local_estimators(ISING).data, jax.P()))
    _, expected = compute_reference(state, values, np.exp(np.ravel(state.log_value(samples))))
    for driver in (first, build_driver(linear_solver=nk.optimizer.solver.pinv)):
        assert relative_error(to_real(driver.compute_loss_and_update()[1]), expected) < 1e-8
    first.run(3, show_progress=False)
    otf.save_checkpoint(tmp_path / "run", first)
    otf.load_checkpoint(tmp_path / "run", second)
    np.testing.assert_array_equal(finish_run(second), finish_run(first))


@requires_processes
def test_processes_with_different_memory_agree():
    device.get_available_bytes.cache_clear()
    with mock.patch.object(
        device, "read_cgroup_limits", return_value=[2**30 << jax.process_index()]
    ):
        state = MODES["real"].state()
        assert otf.explain(state).memory_limit == 2**30 // DEVICE_COUNT // 2
    device.get_available_bytes.cache_clear()
    update = to_real(otf.SR()(state, random_like(state.parameters)))
    assert relative_error(*process_allgather(update[None], tiled=True)) == 0


@requires_processes
def test_all_processes_raise_and_one_warns():
    state = MODES["real"].state()
    operator, b = (
        otf.QGTOnTheFly(state, diag_shift=1e-3, method="cg"),
        random_like(state.parameters),
    )
    with pytest.raises(RuntimeWarning, match="Raise maxiter"):
        operator.solve(cg(maxiter=1), b)
    with warnings.catch_warnings(record=True, action="always") as caught:
        operator.solve(cg(maxiter=1), b)
    assert len(caught) == (jax.process_index() == 0)

    # Only the last process has a sample on which the derivative is not finite.
    state = Case(lambda p, x: jax.numpy.log(p["w"] * x[:, 0] + p["w"]), {"w": real()}).state()
    spins = np.ones(state.samples.shape, np.int8)
    state._samples = jax.device_put(spins, jax.P("S"))
    otf.QGTOnTheFly(state)
    spins[-1, -1] = -1
    state._samples = jax.device_put(spins.copy(), jax.P("S"))
    with pytest.raises(FloatingPointError, match="derivative of log ψ by w"):
        otf.SR()(state, state.parameters)


@pytest.mark.slow
def test_fast_state_on_devices_and_processes():
    case = MODES["holomorphic"]
    parameters = jax.device_put(random_like(case.shapes, scale=0.1), jax.P())
    sampler = nk.sampler.MetropolisLocal(SPINS, n_chains=2060, sweep_size=9)
    state = create_fast_state(case.function, parameters, sampler, n_samples=4120, chunk_size=64)
    with allow_small_single_passes():
        assert check_local_values(state) > 0.9
        assert state.forward_info["sampling"]["single_fraction"] == 1
        for x in state.samples, state.sampler_state.σ:
            assert x.sharding.shard_shape(x.shape)[0] == 2060 // DEVICE_COUNT
    if PROCESS_COUNT == 1:
        assert compute_p_value(state) > 1e-3


@pytest.mark.slow
def test_incremental_state_on_devices_and_processes():
    state = create_model_state("Gutzwiller", 2060, n_samples=2060, n_discard_per_chain=30)
    with force_incremental_passes():
        check_local_values(state, OPERATORS["Gutzwiller"]())
        assert min(x["incremental_fraction"] for x in state.forward_info.values()) > 0.9
    if PROCESS_COUNT == 1:
        assert compute_p_value(state) > 1e-3
