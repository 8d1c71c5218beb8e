"""The fast path is taken where it applies, and is exact whatever the model does."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import netket_otf_sr as otf
from netket_otf_sr._jacobian.build import build_jacobian
from netket_otf_sr._netket.state import extract_inputs
from netket_otf_sr._plan.request import Request
from netket_otf_sr._tracing.graph import Graph
from tests.checks import (
    SHIFT,
    check_diagonal,
    check_product,
    check_solve,
    get_paths,
    mark_slow,
    mark_slow_except,
)
from tests.models import UNUSUAL, Case, L, act, real
from tests.reference import add_shift, compute_dense_qgt, make_state, random_like, relative_error

QUICK_CASES = [
    *("quadratic form", "masked", "tied", "shared bias", "over positions", "custom_jvp"),
    *("custom_vjp alone", "conjugate inside cond", "parts scaled equally", "scan", "embedding"),
    *("convolution", "determinant", "unused, scalar and empty leaves", "cannot be vmapped"),
    *("needs a batch", "mixes only derivatives"),
]
SOLVED_CASES = [
    *QUICK_CASES,
    *("low rank", "custom_vjp of weights", "convolution inside cond", "only a scalar"),
    *("triangular solves", "attention", "a layer in each branch", "mixes samples"),
]
"""A solve sees only the blocks, of which the other cases add no new kind."""


@pytest.mark.parametrize("name", QUICK_CASES)
def test_unusual_model_product(name):
    state = create_checked_state(name)
    check_product(otf.QGTOnTheFly(state, diag_shift=SHIFT), state)


@pytest.mark.slow
@pytest.mark.parametrize("name", UNUSUAL)
def test_unusual_model_operator(name):
    state = create_checked_state(name)
    matrix = add_shift(compute_dense_qgt(state), SHIFT)
    operator = otf.QGTOnTheFly(state, diag_shift=SHIFT)
    check_product(operator, state, matrix)
    assert relative_error(operator.to_dense(), matrix) < 1e-10
    check_diagonal(operator, matrix)
    if name in SOLVED_CASES:
        check_solve(operator, state, matrix, tol=1e-10)


def create_checked_state(name):
    case = UNUSUAL[name]
    state = case.state()
    assert get_paths(state).items() >= case.paths.items()
    assert case.mode in otf.explain(state).mode
    return state


@pytest.mark.parametrize("transform", ["fft2", mark_slow("ifft2"), mark_slow("rfft2"), "irfft2"])
def test_fourier_transforms_never_reach_xla(transform):
    """Concurrent FFTs can deadlock XLA's CPU backend."""

    def model(p, x):
        hidden = (x @ p["w"]).reshape(-1, 2, 3)
        hidden = hidden * (1 + 2j) if transform == "irfft2" else hidden
        return act(getattr(jnp.fft, transform)(hidden).reshape(len(x), -1) / 4)

    state = Case(model, {"w": real(L, 6)}).state()
    config, inputs, _ = extract_inputs(state, Request())
    assert (
        "stablehlo.fft" not in build_jacobian.lower(config.plan.jacobian_config, inputs).as_text()
    )
    check_product(otf.QGTOnTheFly(state, diag_shift=SHIFT), state)


def test_model_state_at_zero_does_not_hide_sample_mixing():
    def model(p, x, stats):
        hidden = x @ p["w"]
        return act(hidden - stats["gain"] * hidden.mean(0))

    stats = {"stats": {"gain": jnp.zeros(())}}
    state = make_state(model, {"w": random_like(real(L, 3))}, model_state=stats)
    assert get_paths(state) == {"w": "general"}


def test_zero_initialized_layer_does_not_hide_sample_mixing():
    def model(p, x):
        hidden = x @ p["w"]
        mean = hidden.mean(0)
        return jnp.tanh(hidden + mean - jax.lax.stop_gradient(mean)) @ p["v"]

    state = make_state(model, {"w": random_like(real(L, 3)), "v": jnp.zeros(3)})
    assert set(get_paths(state).values()) == {"general"}


def test_equal_masks_make_one_layer():
    def model(p, x):
        def layer(y):
            return y @ jnp.where(np.tri(L, dtype=bool), p["w"], 0)

        return act(layer(jnp.tanh(layer(x))))

    state = Case(model, {"w": real(L, L)}).state()
    (group,) = extract_inputs(state, Request())[0].plan.jacobian_config.fast.backward.groups
    assert [layer.positions for layer in group.layers] == [2]
    check_product(otf.QGTOnTheFly(state, diag_shift=SHIFT), state)


def accumulate(x, y):
    total = jax.new_ref(jnp.zeros(x.shape))
    total[...] += x
    first = total[...]
    jax.jit(lambda ref: jax.ref.addupdate(ref, ..., jnp.sin(y)))(total)
    return first * total[...]


def accumulate_across_steps(x, y):
    total = jax.new_ref(x)
    jax.lax.fori_loop(0, 3, lambda _, carry: jax.ref.addupdate(total, ..., jnp.sin(y)), None)
    return total[...]


def accumulate_in_each_step(x, y):
    def step(carry, _):
        total = jax.new_ref(x)
        total[...] += jnp.sin(carry)
        return total[...], None

    return jax.lax.scan(step, y, length=3)[0]


ACCUMULATORS = accumulate, accumulate_across_steps, accumulate_in_each_step


@pytest.mark.parametrize("function", ACCUMULATORS)
def test_graph_keeps_writes_to_mutable_arrays(function):
    arguments = jnp.arange(3.0), jnp.ones(3)
    graph = Graph.trace(function, *arguments)
    np.testing.assert_allclose(graph.evaluate(arguments, graph.outputs)[0], function(*arguments))
    assert not graph.is_constant(graph.outputs[0])


@pytest.mark.parametrize("function", mark_slow_except(ACCUMULATORS, accumulate))
def test_mutable_array_beside_a_convolution(function):
    def model(p, x):
        hidden = jax.lax.conv(x[:, None].astype(float), p["kernel"], (1,), "SAME")[:, 0]
        return act(function(jnp.tanh(hidden), hidden @ p["w"]))

    state = Case(model, {"kernel": real(1, 1, 3), "w": real(L, L)}).state()
    check_product(otf.QGTOnTheFly(state, diag_shift=SHIFT), state)


def test_custom_rule_can_index_a_constant_operand():
    @jax.custom_vjp
    def scale(x, table):
        return x * table.sum()

    def backward(table, cotangent):
        return cotangent * jax.lax.map(lambda index: table[index], jnp.arange(2)).sum(), None

    scale.defvjp(lambda x, table: (x * table.sum(), table), backward)
    case = Case(lambda p, x: act(scale(x @ p["w"], jnp.array([0.2, 0.5]))), {"w": real(L, 3)})
    state = case.state()
    assert get_paths(state)["w"] != "general"
    check_product(otf.QGTOnTheFly(state, diag_shift=SHIFT), state)


@pytest.mark.parametrize("method", ["sample_space", "parameter_space"])
def test_rank_promotion_may_be_forbidden(method):
    state = Case(
        lambda p, x: act(x @ p["w"] + p["b"][None]), {"w": real(L, 4), "b": real(4)}
    ).state()
    matrix = add_shift(compute_dense_qgt(state), SHIFT)
    with jax.numpy_rank_promotion("raise"):
        operator = otf.QGTOnTheFly(state, diag_shift=SHIFT, method=method)
        check_solve(operator, state, matrix)
        check_diagonal(operator, matrix)
