"""Each layer rule is the path taken, in every mode and for any parameters of its primitive."""

from functools import partial
from itertools import cycle

import jax
import jax.numpy as jnp
import netket as nk
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import netket_otf_sr as otf
from tests.checks import SHIFT, check_product, check_solve, mark_slow
from tests.internals import TILED, plan_layers
from tests.models import Case, L, act, cplx, real, reim_tanh
from tests.reference import add_shift, compute_dense_qgt, make_state, relative_error

CHAIN = nk.graph.Chain(L)
TRANSLATIONS = np.asarray(CHAIN.translation_group())

MODES = {
    "ℝ → ℝ, one row": (real, real, jnp.tanh),
    "ℂ → ℂ, holomorphic": (cplx, cplx, jnp.tanh),
    "ℂ → ℂ, two rows": (cplx, cplx, reim_tanh),
    "ℝ → ℂ, two rows": (real, real, lambda y: jnp.exp(1j * y)),
    "ℂ → ℝ, one row": (cplx, cplx, abs),
    "mixed → ℂ, two rows": (real, cplx, jnp.tanh),
}


def create_state(layer, shape, mode):
    """A scale, then `layer(w, x)`, then an activation."""
    kind, scale_kind, activation = MODES[mode]

    def model(p, x):
        y = activation(layer(p["w"], x * p["scale"]) / 3).reshape(len(x), -1)
        return act(y * np.linspace(0.2, 0.9, y.shape[1]))

    return Case(model, {"w": kind(*shape), "scale": scale_kind(L)}).state()


def check_rule(state, phrase, factored):
    actual = plan_layers(state, factored=factored)["w"]
    assert actual.path == ("factored" if factored else "stored")
    assert phrase in actual.reason
    check_product(otf.QGTOnTheFly(state, diag_shift=SHIFT), state)


def convolve(w, x):
    x = x.reshape(-1, 2, 3)
    return jax.lax.conv_general_dilated(x, w.astype(x.dtype), (1,), "SAME", feature_group_count=2)


def convolve_transposed(w, x):
    return jax.lax.conv_transpose(x.reshape(-1, 3, 2), w.astype(x.dtype), (2,), "VALID")


def recurrent_layer(w, x):
    start = jnp.ones((len(x), len(w)), jnp.result_type(w, x))
    return jax.lax.scan(lambda h, s: (jnp.tanh(h @ w + s[:, None]), None), start, x.T)[0]


def stack_of_layers(w, x):
    start = x.astype(jnp.result_type(w, x))
    return jax.lax.scan(jax.checkpoint(lambda h, m: (jnp.tanh(h @ m / 2), None)), start, w)[0]


def look_up(w, x):
    return w[(x.real > 0) + 2 * (jnp.arange(L) % 2)] * x[..., None]


def fourier(w, x):
    y = jnp.fft.ifft(jnp.einsum("bk,ko->bok", jnp.fft.fft(x), jnp.fft.fft(w, axis=0)))
    return y if jnp.iscomplexobj(x) else y.real


LAYERS = {
    "heads": (
        lambda w, x: jnp.einsum("bhi,hio->bho", x.reshape(-1, 2, 3), w),
        (2, 3, 4),
        "2 heads",
    ),
    "convolution": (convolve, (4, 1, 2), "2 heads, 3 positions"),
    "transposed convolution": (convolve_transposed, (3, 2, 2), "7 positions"),
    "embedding": (look_up, (4, 3), "embedding, 6 positions"),
    "recurrence": (recurrent_layer, (3, 3), "in a scan, 6 positions"),
    "scanned layers": (stack_of_layers, (2, L, L), "in a scan, 2 heads"),
    "tied": (lambda w, x: jnp.sin(x @ w) * (x[:, ::-1] @ w + 1), (L, 3), "tied in 2 places"),
    "masked": (lambda w, x: x @ jnp.triu(w), (L, L), "transformed before use"),
    "symmetrized": (lambda w, x: x @ w[TRANSLATIONS], (L,), "transformed before use"),
    "Fourier": (fourier, (L, 2), "6 heads, transformed before use"),
}


VARIANTS = "transposed convolution", "scanned layers", "tied", "masked", "symmetrized"
"""They add no rule to the other layers, so they run in two modes only."""
VARIANT_MODES = "ℂ → ℂ, holomorphic", "ℝ → ℂ, two rows"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "mode"),
    [(name, mode) for name in LAYERS for mode in (VARIANT_MODES if name in VARIANTS else MODES)],
)
def test_rule_in_every_mode(name, mode):
    layer, shape, phrase = LAYERS[name]
    state = create_state(layer, shape, mode)
    check_rule(state, phrase, factored=True)
    assert mode in otf.explain(state).mode
    dense = otf.QGTOnTheFly(state).to_dense()
    assert relative_error(dense, compute_dense_qgt(state)) < 1e-10


@pytest.mark.parametrize(
    ("name", "mode"), [mark_slow(*x) if x[0] in VARIANTS else x for x in zip(LAYERS, cycle(MODES))]
)
def test_sample_space_preconditioner_for_each_rule(name, mode):
    layer, shape, _ = LAYERS[name]
    state = create_state(layer, shape, mode)
    assert plan_layers(state, factored=True, method="sample_space")["w"].path == "factored"
    operator = otf.QGTOnTheFly(state, diag_shift=SHIFT, method="sample_space")
    info = check_solve(operator, state, tol=1e-8)
    assert "sample-space" in info.method
    assert info.iterations <= 8


ANY_MODE = st.sampled_from(list(MODES))


@pytest.mark.slow
@settings(max_examples=8)
@given(st.data(), ANY_MODE, st.booleans())
def test_any_einsum(data, mode, factored):
    """i and j are each contracted, shared, or the data's own. Axes and operands in any order."""
    roles = {axis: data.draw(st.sampled_from(["summed", "head", "position"])) for axis in "ij"}
    in_weight = [axis for axis, role in roles.items() if role != "position"]
    data_axes = "".join(data.draw(st.permutations("bij")))
    weight_axes = "".join(data.draw(st.permutations([*in_weight, "o", "p"])))
    kept = "".join(axis for axis, role in roles.items() if role != "summed")
    order = data.draw(st.sampled_from([1, -1]))

    def layer(w, x):
        x = jnp.einsum(f"bij->{data_axes}", x.reshape(-1, 2, 3))
        (a, left), (b, right) = [(x, data_axes), (w, weight_axes)][::order]
        return jnp.einsum(f"{left},{right}->b{kept}op", a, b)

    shape = [{"i": 2, "j": 3, "o": 4, "p": 2}[axis] for axis in weight_axes]
    check_rule(create_state(layer, shape, mode), "dense layer", factored)


@pytest.mark.slow
@settings(max_examples=8)
@given(st.data(), ANY_MODE, st.booleans())
def test_any_convolution(data, mode, factored):
    rank, groups = data.draw(st.integers(1, 3)), data.draw(st.integers(1, 2))

    def draw_per_axis(strategy):
        return tuple(data.draw(strategy) for _ in range(rank))

    space = "XYZ"[:rank]
    layouts = ["".join(data.draw(st.permutations(a + space))) for a in ("NC", "IO", "NC")]
    convolution = partial(
        jax.lax.conv_general_dilated,
        window_strides=draw_per_axis(st.integers(1, 2)),
        padding=draw_per_axis(st.tuples(st.integers(-1, 2), st.integers(1, 2))),
        lhs_dilation=draw_per_axis(st.integers(1, 2)),
        rhs_dilation=draw_per_axis(st.integers(1, 2)),
        feature_group_count=groups,
        dimension_numbers=tuple(layouts),
    )
    window = {"I": 2, "O": 2 * groups} | dict(
        zip(space, draw_per_axis(st.integers(1, 2)), strict=True)
    )
    projection = np.random.default_rng(0).standard_normal((L, 2 * groups, *(4, 3, 3)[:rank]))

    def layer(w, x):
        x = jnp.einsum(f"Ns,sC{space}->{layouts[0]}", x, projection / 2)
        return jnp.moveaxis(convolution(x, w.astype(x.dtype)), layouts[2].index("N"), 0)

    check_rule(create_state(layer, [window[a] for a in layouts[1]], mode), "dense layer", factored)


@pytest.mark.slow
@settings(max_examples=8)
@given(st.data(), ANY_MODE, st.booleans())
def test_any_lookup(data, mode, factored):
    """One or two indexed axes anywhere in the table, with indices negative and out of bounds."""
    axes = data.draw(st.lists(st.integers(0, 2), min_size=1, max_size=2, unique=True))
    options = data.draw(st.sampled_from([{"mode": "clip"}, {"mode": "fill", "fill_value": 1}]))
    step = data.draw(st.sampled_from([1, -1, 2]))

    def apply_to_sample(w, x):
        tokens = step * ((x.real > 0) + jnp.arange(L) % 2)
        index = tuple(jnp.roll(tokens, axis) if axis in axes else slice(None) for axis in range(3))
        return w.at[index].get(**options) * x[0]

    layer = jax.vmap(apply_to_sample, (None, 0))
    check_rule(create_state(layer, (3, 2, 4), mode), "embedding", factored)


@pytest.mark.slow
@settings(max_examples=8)
@given(st.data(), ANY_MODE, st.booleans())
def test_any_scan(data, mode, factored):
    length, unroll = data.draw(st.integers(1, 3)), data.draw(st.integers(1, 2))
    reverse, per_step, nested, fixed_input, transform = (data.draw(st.booleans()) for _ in range(5))

    def layer(w, x):
        def step(h, step_weight):
            matrix = step_weight if per_step else w
            matrix = jnp.sin(matrix.T) if transform else matrix

            def cell(h, _):
                return jnp.tanh((x if fixed_input else h) @ matrix / 2 + h), None

            h = jax.lax.scan(cell, h, length=2)[0] if nested else cell(h, None)[0]
            return h, h[:, 0]

        start, weights = x.astype(jnp.result_type(w, x)), w if per_step else None
        last, firsts = jax.lax.scan(step, start, weights, length, reverse, unroll)
        return jnp.concatenate([last, firsts.T], 1)

    shape = (length, L, L) if per_step else (L, L)
    check_rule(create_state(layer, shape, mode), "dense layer", factored)


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [
        nk.models.GCNN(CHAIN, layers=2, features=2, mode="fft", param_dtype=complex),
        nk.models.GCNN(CHAIN, layers=2, features=2, mode="fft", parity=1),
        nk.models.GCNN(CHAIN, layers=2, features=2, mode="irreps"),
        nk.models.RBMSymm(CHAIN.space_group(), alpha=2),
        nk.models.ARNNDense(nk.hilbert.Spin(0.5, L), layers=2, features=2),
        nk.models.ARNNConv1D(nk.hilbert.Spin(0.5, L), layers=2, features=2, kernel_size=2),
    ],
    ids=["GCNN fft", "GCNN parity", "GCNN irreps", "RBMSymm", "ARNNDense", "ARNNConv1D"],
)
def test_structured_netket_models_go_through_rules(model):
    state = make_state(model)
    kernels = [p for p in otf.explain(state).parameters if p.name.endswith("kernel")]
    assert all(p.path != "general" and "dense layer" in p.reason for p in kernels)
    check_solve(otf.QGTOnTheFly(state, diag_shift=SHIFT), state, tol=1e-10)


def test_gram_matrix_of_a_wide_layer_at_two_positions():
    projection = np.random.default_rng(0).standard_normal((L, 2, 40)) / 3

    def model(p, x):
        return act(jnp.tanh(jnp.tensordot(x, projection, 1) @ p["w"] / 3).prod(1) * (1 + 1j))

    state = Case(model, {"w": real(40, 24)}).state()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("netket_otf_sr._gram.outer.ELEMENTWISE_COST_IN_FMA", 0)
        operator = otf.QGTOnTheFly(state, diag_shift=SHIFT, method="sample_space", hardware=TILED)
        info = check_solve(operator, state, add_shift(compute_dense_qgt(state), SHIFT), tol=1e-8)
    assert info.iterations <= 4
