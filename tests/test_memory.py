"""`memory_limit` bounds what XLA allocates, and every step down the ladder is exact."""

import re
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import netket_otf_sr as otf
from netket_otf_sr._jacobian.build import build_jacobian
from netket_otf_sr._jacobian.diagonal import compute_diagonal
from netket_otf_sr._linalg.chunks import Chunks
from netket_otf_sr._linalg.hardware import CPU
from netket_otf_sr._netket.lazy_system import Gradient
from netket_otf_sr._netket.solve import solve_for_gradient
from netket_otf_sr._plan.analysis import ModelAnalysis, nbytes
from netket_otf_sr._plan.device import get_available_bytes, read_cgroup_limits
from netket_otf_sr._plan.memory_guard import Budget, MemoryGuard, MemoryOverrun
from netket_otf_sr._solve.stage import Method, Stage
from tests.checks import (
    SHIFT,
    cg,
    check_product,
    check_solve,
    mark_slow_except,
    record_compilations,
)
from tests.internals import (
    create_tiled_stage,
    get_inputs,
    get_memory_limit,
    plan_layers,
    with_jacobian_config,
    with_stages,
)
from tests.models import MODES, Case, L, act, cplx, real
from tests.reference import add_shift, compute_dense_qgt, random_like, relative_error, to_real


def tokens_net(p, x):
    h = jnp.tanh(jnp.stack([jnp.roll(x, k, 1) for k in range(L)], 1) @ p["w"])
    h = jnp.tanh(h @ p["v"] / 3 + p["b"]).mean(1)
    return act(h @ p["c"] / 3)


@pytest.fixture(scope="module")
def large():
    shapes = {"w": real(L, 24), "v": real(24, 40), "b": real(40), "c": cplx(40, 8)}
    state = Case(tokens_net, shapes).state(n_samples=701)
    return state, add_shift(compute_dense_qgt(state), SHIFT)


def measure_peak_bytes(operator, state):
    """XLA's own figure for a step, with the previous operator still alive during construction."""

    def size(lowered):
        analysis = lowered.compile().memory_analysis()
        return analysis.temp_size_in_bytes + analysis.output_size_in_bytes

    building = size(build_jacobian.lower(operator.config.plan.jacobian_config, get_inputs(state)))
    solving = size(jax.jit(lambda s, b: s.solve(cg(), b)).lower(operator, state.parameters))
    return nbytes(operator.materialize().jacobian) + max(building, solving)


@pytest.mark.parametrize("mebibytes", mark_slow_except([1024, 24, 8, 2], 2))
def test_limit_bounds_what_is_allocated(large, mebibytes):
    (state, matrix), limit = large, get_memory_limit(mebibytes)
    operator = otf.QGTOnTheFly(state, diag_shift=SHIFT, memory_limit=limit)
    assert (
        measure_peak_bytes(operator, state)
        <= otf.explain(state, memory_limit=limit).peak_bytes
        <= limit
    )
    check_solve(operator, state, matrix, tol=1e-9)


FREQUENCIES = np.random.default_rng(0).normal(size=(L, 1500))


def compute_features(x, frequencies=FREQUENCIES):
    """Six per sample, from a temporary of 12 kB that the sort keeps XLA from fusing away."""
    return jnp.sort(jnp.sin(x @ frequencies), -1)[..., 100::250]


def apply_wide_layer(w, x):
    return jnp.tanh(jnp.sin(x @ w)[:, :, None] * FREQUENCIES).mean(2)


LARGE_TEMPORARIES = {
    "features": lambda p, x, frozen: act(compute_features(x) @ p["w"]),
    "frozen backbone": lambda p, x, frozen: act(compute_features(x, frozen) @ p["w"]),
    "remat": lambda p, x, frozen: act(jax.checkpoint(apply_wide_layer)(p["w"], x)),
    "lax.map": lambda p, x, frozen: act(jax.lax.map(compute_features, x) @ p["w"]),
    "cond": lambda p, x, frozen: act(
        jax.lax.cond(frozen[0, 0] > 0, compute_features, jnp.sin, x) @ p["w"]
    ),
}


@pytest.mark.parametrize("method", mark_slow_except(["auto", "general"], "auto"))
@pytest.mark.parametrize("name", mark_slow_except(LARGE_TEMPORARIES, "frozen backbone", "remat"))
def test_estimate_counts_temporaries(name, method):
    case = Case(LARGE_TEMPORARIES[name], {"w": real(L, L)})
    state = case.state(n_samples=600, model_state={"frozen": jnp.asarray(FREQUENCIES)})
    limit = get_memory_limit(4)
    operator = otf.QGTOnTheFly(state, diag_shift=SHIFT, memory_limit=limit, method=method)
    plan = operator.config.plan
    assert measure_peak_bytes(operator, state) <= plan.estimate.peak_bytes <= limit
    assert plan.guard.budget.replan_count == 0


def create_state_with_large_backward_pass():
    """The estimate does not see the temporaries of a custom derivative."""

    @jax.custom_vjp
    def identity(x):
        return x

    identity.defvjp(lambda x: (x, x), lambda x, g: (g * compute_features(x),))
    case = Case(lambda p, x: act(identity(x @ p["w"])), {"w": real(L, L)})
    return case.state(n_samples=600)


@pytest.mark.slow
def test_plan_that_the_compiler_contradicts_is_replaced():
    state, limit = create_state_with_large_backward_pass(), get_memory_limit(4)
    operator = otf.QGTOnTheFly(state, diag_shift=SHIFT, memory_limit=limit)
    check_solve(operator, state, tol=1e-9)
    operator = otf.QGTOnTheFly(state, diag_shift=SHIFT, memory_limit=limit)
    assert operator.config.plan.guard.budget.replan_count > 0
    assert (
        measure_peak_bytes(operator, state)
        <= limit
        == otf.explain(state, memory_limit=limit).memory_limit
    )


@pytest.mark.parametrize("max_fused_seconds", [pytest.param(0, marks=pytest.mark.slow), np.inf])
def test_each_program_is_checked_before_it_runs(monkeypatch, max_fused_seconds):
    """With an estimate that omits the temporaries, and no verifier to meet them first."""
    monkeypatch.setattr(ModelAnalysis, "temporary_bytes", 0)
    case = Case(lambda p, x: act(compute_features(x) @ p["w"]), {"w": real(L, L)})
    state, limit = case.state(n_samples=600), get_memory_limit(4)
    hardware = replace(otf.HardwareProfile.get_default(), max_fused_seconds=max_fused_seconds)
    options = {"diag_shift": SHIFT, "memory_limit": limit, "hardware": hardware}
    check_solve(otf.QGTOnTheFly(state, **options), state, tol=1e-9)
    with record_compilations() as names:
        operator = otf.QGTOnTheFly(state, **options)
        operator.solve(cg(tol=1e-9), random_like(state.parameters))
    assert names == []
    assert operator.config.plan.guard.budget.replan_count > 0
    assert measure_peak_bytes(operator, state) <= limit


@pytest.mark.slow
def test_compiler_contradicts_the_smallest_plan(monkeypatch):
    monkeypatch.setattr(ModelAnalysis, "temporary_bytes", 0)
    frequencies = np.tile(FREQUENCIES, 200)
    case = Case(
        lambda p, x: act(compute_features(x, frequencies)[:, :L] @ p["w"]), {"w": real(L, L)}
    )
    state = case.state()
    with pytest.raises(MemoryError, match=r"the compiler needs [\d,]+ for the smallest"):
        otf.QGTOnTheFly(state, memory_limit=get_memory_limit(1)) @ state.parameters


def test_each_signature_of_a_program_is_checked():
    program, small = jax.jit(lambda tree: jax.tree.map(jnp.negative, tree)), np.ones(10, "f4")
    guard = MemoryGuard(1000, Budget(1000), estimated_bytes=1000)
    guard.run(program, [small], copies=1)
    guard.run(program, [small[:5]], copies=1)
    assert guard.peak_bytes == small.nbytes  # The second result replaces the first.
    for larger in ([np.ones(300, "f4")], 30 * [small]):
        with pytest.raises(MemoryOverrun):
            guard.run(program, larger)


def test_each_variant_of_a_stage_is_checked_and_compiled_once():
    state = MODES["real"].state(n_samples=44)
    hardware = replace(otf.HardwareProfile.get_default(), max_fused_seconds=0)
    spy = mock.patch.object(MemoryGuard, "_check", autospec=True, side_effect=MemoryGuard._check)
    with record_compilations() as names, spy as check:
        for gradient in 2 * [Gradient(state.parameters), Gradient(local_values=np.arange(44.0))]:
            operator = otf.QGTOnTheFly(state, diag_shift=1.0, hardware=hardware, method="cg")
            solve_for_gradient(operator, cg(), gradient)
    checked = [call.args[1].__name__ for call in check.call_args_list]
    assert checked == ["build_jacobian", "_solve_stage", "_solve_stage"]
    assert (names.count("jit(build_jacobian)"), names.count("jit(_solve_stage)")) == (1, 2)
    assert 0 < operator.config.plan.guard.peak_bytes <= operator.config.plan.estimate.peak_bytes


def test_stored_rows_are_split_into_blocks_of_a_bounded_size():
    shapes = {"w": real(L, 3), "v": real(3, 4), "b": real(4), "c": cplx(4, 2)}
    state = Case(tokens_net, shapes).state(n_samples=53)
    plan_layers(state, factored=False)
    whole = otf.QGTOnTheFly(state, diag_shift=SHIFT)
    assert len(whole.materialize().jacobian.blocks) == 2
    fast = whole.config.plan.jacobian_config.fast
    fast = replace(fast, hardware=replace(CPU, scratch_bytes=(1,)))
    split = with_jacobian_config(whole, state, fast=fast, chunks=Chunks(20))
    assert len(split.jacobian.blocks) == len(shapes)
    check_solve(split, state, add_shift(compute_dense_qgt(state), SHIFT), tol=1e-9)


@pytest.mark.slow
def test_memory_error_names_the_minimum_limit(large):
    state, matrix = large
    with pytest.raises(MemoryError, match="memory_limit=1,000 bytes") as error:
        otf.QGTOnTheFly(state, memory_limit=1000)
    minimum = int(re.search(r"the minimum is ([\d,]+)", str(error.value))[1].replace(",", ""))
    with pytest.raises(MemoryError, match=f"the minimum is {minimum:,}"):
        otf.QGTOnTheFly(state, memory_limit=minimum - 1)
    operator = otf.QGTOnTheFly(state, diag_shift=SHIFT, memory_limit=minimum)
    assert measure_peak_bytes(operator, state) <= minimum
    check_product(operator, state, matrix)
    with pytest.raises(MemoryError, match="dense QGT is 1,784 × 1,784"):
        operator.to_dense()


@pytest.mark.parametrize(
    "stage",
    [
        Stage(Method.SINGLE_CG, uses_float32_copy=True),
        create_tiled_stage(Method.SAMPLE_SPACE, 64, 2, uses_float32_copy=True),
        create_tiled_stage(Method.SAMPLE_SPACE, 64, 1),
        create_tiled_stage(Method.PARAMETER_SPACE, 16),
    ],
    ids=["copy", "copy and panels", "panels", "parameter space"],
)
@pytest.mark.parametrize("name", ["holomorphic", pytest.param("mixed", marks=pytest.mark.slow)])
def test_recomputed_factors(name, stage):
    state = MODES[name].state(n_samples=151)
    shift = np.trace(compute_dense_qgt(state)) * (1e-4 if stage.gram else 1e-2)
    chunks = {"chunks": Chunks(23), "backward_chunks": Chunks(10), "row_chunks": Chunks(7)}
    operator = with_jacobian_config(
        otf.QGTOnTheFly(state, diag_shift=shift), state, held=False, **chunks
    )
    assert nbytes(operator.materialize().jacobian) < 4000
    matrix = add_shift(compute_dense_qgt(state), shift)
    info = check_solve(with_stages(operator, stage), state, matrix, tol=1e-9)
    assert info.method == stage.method.value
    assert info.iterations <= (10 if stage.gram else 100)


def test_recomputed_factors_serve_the_whole_operator():
    state = MODES["non-holomorphic"].state(n_samples=41)
    operator = otf.QGTOnTheFly(state, diag_shift=SHIFT)
    operator = with_jacobian_config(
        operator, state, held=False, chunks=Chunks(9), row_chunks=Chunks(5)
    )
    matrix, b = add_shift(compute_dense_qgt(state), SHIFT), random_like(state.parameters)
    assert relative_error(operator.to_dense(), matrix) < 1e-10
    x, _ = operator.solve(jax.tree_util.Partial(jax.scipy.sparse.linalg.bicgstab, tol=1e-12), b)
    assert relative_error(matrix @ to_real(x), to_real(b)) < 1e-9


@pytest.mark.parametrize(
    ("listing", "files"),
    [
        ("0::/job/step", {"job/step/memory.max": "max", "job/memory.max": "4096"}),
        ("0::/", {"memory.max": "4096"}),
        ("4:memory:/host/name\n0::/", {"memory/memory.limit_in_bytes": "4096"}),
    ],
    ids=["batch job", "container", "older container"],
)
def test_container_limits_are_found(tmp_path, listing, files):
    assert read_cgroup_limits(tmp_path) == []
    texts = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (texts | {"proc/self/cgroup": listing}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert min(read_cgroup_limits(tmp_path)) == 4096


def mock_gpu(monkeypatch, statistics, **attributes):
    device = SimpleNamespace(
        platform="gpu", device_kind="mock", memory_stats=lambda: statistics, **attributes
    )
    monkeypatch.setattr(jax, "local_devices", lambda: [device])


@pytest.mark.parametrize(
    "statistics", [None, {}, {"bytes_in_use": 1}, {"bytes_limit": 0}, {"bytes_limit": -1}]
)
def test_gpu_allocator_without_a_limit(monkeypatch, statistics):
    mock_gpu(monkeypatch, statistics, device_memory_bytes_limit=2**33)
    assert get_available_bytes.__wrapped__(False) == 2**33
    mock_gpu(monkeypatch, statistics)
    with pytest.raises(ValueError, match="Pass memory_limit"):
        get_available_bytes.__wrapped__(False)


def test_gpu_allocator_limit_takes_precedence(monkeypatch):
    mock_gpu(monkeypatch, {"bytes_limit": 2**32}, device_memory_bytes_limit=2**33)
    assert get_available_bytes.__wrapped__(False) == 2**32


def test_limit_covers_the_diagonal(large):
    (state, _), limit = large, get_memory_limit(4)
    operator = otf.QGTOnTheFly(state, diag_scale=0.1, memory_limit=limit)
    analysis = compute_diagonal.lower(operator.materialize().jacobian).compile().memory_analysis()
    assert 2 * nbytes(operator.materialize().jacobian) + analysis.temp_size_in_bytes <= limit


@pytest.mark.slow
def test_a_model_that_needs_its_whole_batch_is_never_chunked():
    def model(p, x):
        hidden = jnp.tanh(x @ p["w"] * (2 if len(x) > 300 else 1))
        return act(hidden[:, :, None] * np.linspace(0, 1, 4000)).sum(1) / 4000

    state = Case(model, {"w": real(L, 4)}).state(n_samples=304)
    check_product(otf.QGTOnTheFly(state, diag_shift=SHIFT), state)
