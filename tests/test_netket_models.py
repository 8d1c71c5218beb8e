"""Every class in `nk.models`, and every way that NetKet lets users write a model."""

import inspect

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import netket as nk
import pytest
from flax import nnx

import netket_otf_sr as otf
from tests.checks import SHIFT, check_product, check_solve, get_paths, mark_slow, mark_slow_except
from tests.models import act
from tests.reference import add_shift, compute_dense_qgt, random_like, with_random_samples

M, TN = nk.models, nk.models.tensor_networks
SPINS, CHAIN = nk.hilbert.Spin(0.5, 4), nk.graph.Chain(4)
DOUBLED = nk.hilbert.DoubledHilbert(SPINS)
FERMIONS = nk.hilbert.SpinOrbitalFermions(4, s=0.5, n_fermions_per_spin=(2, 2))
RING = nk.experimental.hilbert.Particle(
    N=3, geometry=nk.experimental.geometry.Cell(d=1, L=5.0, pbc=True)
)
LAYERS = {"hilbert": SPINS, "layers": 2, "features": 2}

CLASSES = {
    "RBM": (SPINS, lambda: M.RBM(param_dtype=complex)),
    "RBMModPhase": (SPINS, M.RBMModPhase),
    "RBMMultiVal": (nk.hilbert.Fock(2, 3), lambda: M.RBMMultiVal(n_classes=3)),
    "RBMSymm": (SPINS, lambda: M.RBMSymm(CHAIN.translation_group(), alpha=2)),
    "GCNN": (SPINS, lambda: M.GCNN(CHAIN, layers=2, features=2, parity=1, mode="irreps")),
    "LogStateVector": (SPINS, lambda: M.LogStateVector(SPINS)),
    "Jastrow": (SPINS, M.Jastrow),
    "MLP": (SPINS, lambda: M.MLP(hidden_dims=(5, 4))),
    "Gaussian": (RING, M.Gaussian),
    "DeepSetMLP": (RING, lambda: nn.Sequential((lambda x: x[..., None], M.DeepSetMLP((3, 3), 3)))),
    "DeepSetRelDistance": (RING, lambda: M.DeepSetRelDistance(RING, 2, 2, (3, 3), (3, 1))),
    "NDM": (DOUBLED, M.NDM),
    "ARNNDense": (SPINS, lambda: M.ARNNDense(**LAYERS)),
    "ARNNConv1D": (SPINS, lambda: M.ARNNConv1D(**LAYERS, kernel_size=2, param_dtype=complex)),
    "ARNNConv2D": (SPINS, lambda: M.ARNNConv2D(**LAYERS, kernel_size=(2, 3))),
    "FastARNNDense": (SPINS, lambda: M.FastARNNDense(**LAYERS, param_dtype=complex)),
    "FastARNNConv1D": (SPINS, lambda: M.FastARNNConv1D(**LAYERS, kernel_size=2)),
    "FastARNNConv2D": (SPINS, lambda: M.FastARNNConv2D(**LAYERS, kernel_size=(2, 3))),
    "Slater2nd": (FERMIONS, lambda: M.Slater2nd(FERMIONS)),
    "MultiSlater2nd": (FERMIONS, lambda: M.MultiSlater2nd(FERMIONS, 2, param_dtype=complex)),
    "MPSPeriodic": (SPINS, lambda: TN.MPSPeriodic(SPINS, 2, param_dtype=complex)),
    "MPSOpen": (SPINS, lambda: TN.MPSOpen(SPINS, 2, param_dtype=complex)),
    "MPDOPeriodic": (DOUBLED, lambda: TN.MPDOPeriodic(SPINS, 2, param_dtype=complex)),
    "MPDOOpen": (DOUBLED, lambda: TN.MPDOOpen(SPINS, 2, param_dtype=complex)),
}
ABSTRACT = {"AbstractARNN", "ARNNSequential", "FastARNNSequential"}


def create_state(hilbert, model):
    sampler = nk.sampler.MetropolisGaussian if hilbert is RING else nk.sampler.MetropolisLocal
    kind = nk.vqs.MCMixedState if hilbert is DOUBLED else nk.vqs.MCState
    state = kind(sampler(hilbert, n_chains=2), model, n_samples=40, seed=0)
    state.parameters = random_like(state.parameters, scale=0.4)
    return with_random_samples(state)


def check_state(state):
    assert "general" not in get_paths(state).values()
    matrix = add_shift(compute_dense_qgt(state), SHIFT)
    operator = state.quantum_geometric_tensor(otf.QGTOnTheFly(diag_shift=SHIFT))
    check_product(operator, state, matrix)
    check_solve(operator, state, matrix, 1e-8)


def test_every_model_class_is_covered():
    actual = {name for module in (M, TN) for name, _ in inspect.getmembers(module, inspect.isclass)}
    assert actual - ABSTRACT <= CLASSES.keys()


@pytest.mark.parametrize("name", mark_slow_except(CLASSES, "Slater2nd"))
def test_class(name):
    hilbert, model = CLASSES[name]
    check_state(create_state(hilbert, model()))


@pytest.mark.parametrize(
    "name", mark_slow_except(["RBM", "RBMModPhase", "RBMMultiVal", "Jastrow", "MLP"], "RBM")
)
def test_dense_layers_are_factored(name):
    actual = get_paths(create_state(nk.hilbert.Fock(2, 8), CLASSES[name][1]()))
    assert {path for name, path in actual.items() if name.endswith("kernel")} == {"factored"}


class WithStatistics(nn.Module):
    @nn.compact
    def __call__(self, x):
        hidden = nn.Dense(3, param_dtype=float)(x)
        return act(nn.BatchNorm(use_running_average=True, param_dtype=float)(hidden))


class InNNX(nnx.Module):
    def __init__(self):
        self.layer = nnx.Linear(4, 3, param_dtype=complex, rngs=nnx.Rngs(0))
        self.gain = nnx.Variable(jnp.asarray(0.7))
        self.dropout = nnx.Dropout(0.5, deterministic=True, rngs=nnx.Rngs(1))

    def __call__(self, x):
        return act(self.gain[...] * self.dropout(self.layer(x)))


class InEquinox(eqx.Module):
    net: eqx.nn.MLP

    def __call__(self, x, **_):
        return jax.vmap(self.net)(x.astype(float))


@pytest.mark.parametrize(
    "model",
    [
        mark_slow(WithStatistics),
        InNNX,
        mark_slow(
            lambda: InEquinox(eqx.nn.MLP(4, "scalar", 3, 1, jnp.tanh, key=jax.random.key(0)))
        ),
    ],
    ids=["linen with model state", "nnx", "equinox"],
)
def test_framework(model):
    check_state(create_state(SPINS, model()))


def test_frozen_parameters():
    state = nk.vqs.freeze_parameters(create_state(SPINS, M.RBM()), lambda path, _: "kernel" in path)
    assert set(get_paths(with_random_samples(state))) == {"Dense/bias", "visible_bias"}
    check_state(state)
