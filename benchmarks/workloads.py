"""The benchmark problems: a Hamiltonian, an ansatz, a sample count and a shift each.

An untrained QGT has an unrealistically easy spectrum, so each state is trained for a few steps.
Its parameters, samples and local energies are stored, so every solver gets the same system.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import netket as nk
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

import netket_otf_sr as otf
from benchmarks import models, published, untuned
from netket_otf_sr._linalg.types import PyTree

STATES = Path(__file__).parent / "states"
CACHE = Path(__file__).parent / "cache"
"""For files that are too large to commit, and are regenerated when missing."""
BATCH_SIZE = 256
System = tuple[nk.operator.AbstractOperator, nk.sampler.Sampler]


def ising(side: int, n_dim: int, h: float) -> System:
    graph = nk.graph.Hypercube(side, n_dim)
    hilbert = nk.hilbert.Spin(0.5, graph.n_nodes)
    hamiltonian = nk.operator.IsingJax(hilbert, graph, h=h, J=-1.0)
    return hamiltonian, nk.sampler.MetropolisLocal(hilbert, n_chains=256)


def heisenberg(sites: int) -> System:
    graph = nk.graph.Chain(sites)
    hilbert = nk.hilbert.Spin(0.5, sites, total_sz=0)
    sampler = nk.sampler.MetropolisExchange(hilbert, graph=graph, n_chains=256)
    return nk.operator.Heisenberg(hilbert, graph).to_jax_operator(), sampler


def j1j2(side: int) -> System:
    graph = nk.graph.Square(side, max_neighbor_order=2)
    hilbert = nk.hilbert.Spin(0.5, graph.n_nodes, total_sz=0)
    hamiltonian = nk.operator.Heisenberg(hilbert, graph, J=[1.0, 0.5], sign_rule=[True, False])
    sampler = nk.sampler.MetropolisExchange(hilbert, graph=graph, n_chains=256)
    return hamiltonian.to_jax_operator(), sampler


def hubbard(side: int, per_spin: int) -> System:
    graph = nk.graph.Square(side)
    hilbert = nk.hilbert.SpinOrbitalFermions(
        graph.n_nodes, s=0.5, n_fermions_per_spin=(per_spin, per_spin)
    )
    hamiltonian = nk.operator.FermiHubbardJax(hilbert, graph, t=1.0, U=4.0)
    return hamiltonian, nk.sampler.MetropolisFermionHop(hilbert, graph=graph, n_chains=256)


def bose_hubbard(sites: int, max_occupation: int) -> System:
    hilbert = nk.hilbert.Fock(max_occupation, sites, n_particles=sites)
    hamiltonian = nk.operator.BoseHubbardJax(hilbert, nk.graph.Chain(sites), U=4.0)
    return hamiltonian, nk.sampler.MetropolisHamiltonian(hilbert, hamiltonian, n_chains=256)


@dataclass(frozen=True)
class Workload:
    system: Callable[[], System]
    model: Callable[[], nn.Module]
    n_samples: int
    shift: float
    holomorphic: bool = False
    real: bool = False
    """ψ is real up to a sign, so the peers may use their cheaper `mode="real"`."""
    environment: Mapping[str, str] = field(default_factory=dict)
    steps: int = 20
    learning_rate: float = 0.005
    discard_count: int = 1
    """The sweeps per chain that each step discards."""


def _create_tutorial(side: int, *sizes: int, n_samples: int, steps: int) -> Workload:
    """NetKet's ViT tutorial: no sign rule, one sample per chain, and no discarded sweeps."""

    def create_system() -> System:
        graph = nk.graph.Square(side, max_neighbor_order=2)
        hilbert = nk.hilbert.Spin(0.5, graph.n_nodes, total_sz=0)
        hamiltonian = nk.operator.Heisenberg(hilbert, graph, J=[1.0, 0.5], sign_rule=[False, False])
        sampler = nk.sampler.MetropolisExchange(hilbert, graph=graph, d_max=2, n_chains=n_samples)
        return hamiltonian.to_jax_operator(), sampler

    model = partial(published.TutorialViT, side, *sizes)
    return Workload(
        create_system, model, n_samples, 1e-4, steps=steps, learning_rate=0.0075, discard_count=0
    )


CORE = {
    "rbm-small": Workload(
        partial(ising, 20, 1, 1.0),
        partial(nk.models.RBM, alpha=1),
        1024,
        1e-2,
        real=True,
        learning_rate=0.02,
    ),
    "jastrow-tall": Workload(
        partial(ising, 6, 2, 3.0),
        partial(nk.models.Jastrow, param_dtype=complex),
        16384,
        1e-4,
        holomorphic=True,
    ),
    "rbm-holo": Workload(
        partial(ising, 10, 2, 3.04),
        partial(nk.models.RBM, alpha=2, param_dtype=complex),
        4096,
        1e-3,
        holomorphic=True,
    ),
    "modphase": Workload(partial(j1j2, 8), partial(nk.models.RBMModPhase, alpha=2), 2048, 1e-3),
    "mlp-nonholo": Workload(partial(j1j2, 6), partial(models.ComplexMLP, 128), 2048, 1e-3),
    "mixed": Workload(partial(j1j2, 6), partial(models.MixedNet, 128), 2048, 1e-3),
    "backflow": Workload(
        partial(hubbard, 4, 5),
        partial(models.Backflow, 32, 10, 64),
        2048,
        1e-3,
        real=True,
        learning_rate=0.02,
    ),
    "resnet": Workload(partial(j1j2, 6), partial(models.ResNet, 6, 16, 2), 1024, 1e-3, steps=8),
    "vit": Workload(partial(j1j2, 6), partial(models.ViT, 6, 32, 4, 2), 1024, 1e-4, steps=10),
    "gcnn": Workload(
        partial(j1j2, 4),
        lambda: nk.models.GCNN(
            nk.graph.Square(4), layers=3, features=4, parity=1, param_dtype=complex
        ),
        1024,
        1e-3,
        # Concurrent FFTs deadlock XLA unless its pool has more threads than there are FFTs.
        environment={"NPROC": "8", "PJRT_NPROC": "8"},
        steps=8,
    ),
}

FURTHER = {
    "rbm-tiny": Workload(partial(ising, 8, 1, 1.0), nk.models.RBM, 256, 1e-2, real=True),
    "slater": Workload(
        partial(hubbard, 4, 5),
        lambda: nk.models.Slater2nd(hubbard(4, 5)[0].hilbert),
        1024,
        1e-3,
        real=True,
    ),
    "rbm-symm": Workload(
        partial(j1j2, 6),
        lambda: nk.models.RBMSymm(
            nk.graph.Square(6).translation_group(), alpha=4, param_dtype=complex
        ),
        8192,
        1e-4,
        holomorphic=True,
    ),
    "rbm-wide": Workload(
        partial(ising, 6, 2, 3.0), partial(nk.models.RBM, alpha=32), 512, 1e-4, real=True
    ),
    "arnn": Workload(
        partial(ising, 16, 1, 1.0),
        lambda: nk.models.ARNNDense(nk.hilbert.Spin(0.5, 16), layers=3, features=6),
        2048,
        1e-3,
        real=True,
    ),
    "gru": Workload(partial(j1j2, 6), partial(models.GRU, 32), 1024, 1e-4, steps=10),
    "transformer": Workload(
        partial(ising, 4, 2, 3.0),
        partial(models.Transformer, 24, 4, 2),
        1024,
        1e-4,
        real=True,
        steps=10,
    ),
    "convnext": Workload(
        partial(ising, 8, 2, 3.0),
        partial(models.ConvNeXt, 8, 16, 2),
        4096,
        1e-3,
        real=True,
        steps=8,
    ),
    "gcnn-irreps": Workload(
        partial(ising, 16, 1, 1.0),
        lambda: nk.models.GCNN(nk.graph.Chain(16), layers=3, features=8, mode="irreps"),
        2048,
        1e-3,
        steps=8,
    ),
    "slater-jastrow": Workload(
        partial(hubbard, 8, 25),
        lambda: models.SlaterJastrow(8, hubbard(8, 25)[0].hilbert),
        1024,
        1e-3,
        real=True,
        steps=4,
        learning_rate=0.02,
    ),
    "mlp-float32": Workload(
        partial(j1j2, 6), partial(models.SingleMLP, 64, 2), 1024, 1e-2, steps=8
    ),
}

PUBLISHED = {
    "vit-tutorial": _create_tutorial(6, 24, 4, 2, n_samples=512, steps=5),
    "signed-cnn": Workload(
        partial(j1j2, 6), partial(published.SignedCNN, 6, 16, 2), 1024, 1e-3, real=True, steps=8
    ),
    "mixer": Workload(
        partial(j1j2, 6), partial(published.GatedMixer, 6, 16, 2), 1024, 1e-3, steps=10
    ),
    "hidden-fermions": Workload(
        partial(hubbard, 4, 5), partial(published.HiddenFermions, 10, 4, 48), 2048, 1e-3, real=True
    ),
    "pair-product": Workload(
        partial(j1j2, 4), partial(published.PairProduct, 4, 8), 4096, 1e-3, real=True
    ),
    "mps": Workload(
        partial(heisenberg, 32), partial(published.MatrixProduct, 6), 1024, 1e-3, real=True, steps=8
    ),
    "decoder": Workload(
        partial(j1j2, 6), partial(published.PatchedDecoder, 32, 4, 1), 1024, 1e-2, steps=10
    ),
}

SMALL_DEEP = {
    "made": Workload(partial(j1j2, 6), partial(models.MaskedNet, 3), 1024, 1e-3, steps=10),
    "gru-small": Workload(partial(j1j2, 4), partial(models.StackedGRU, 12), 1024, 1e-3, steps=10),
    "attention": Workload(
        partial(heisenberg, 20), partial(models.PairAttention, 16, 2), 1024, 1e-3, steps=10
    ),
    "graph-net": Workload(
        partial(j1j2, 4), partial(published.GraphNet, 4, 16, 2), 1024, 1e-3, steps=8
    ),
    "dilated": Workload(
        partial(ising, 24, 1, 1.0),
        partial(published.DilatedNet, 12, 3),
        1024,
        1e-3,
        real=True,
        steps=8,
    ),
}

UNTUNED = {
    "bosons": Workload(
        partial(bose_hubbard, 16, 4),
        partial(untuned.BosonNet, 4, 48),
        1024,
        1e-3,
        real=True,
        steps=8,
    ),
    "conv-backflow": Workload(
        partial(hubbard, 4, 5),
        partial(untuned.ConvolutionalBackflow, 4, 5, 16),
        1024,
        1e-3,
        real=True,
        steps=8,
    ),
    "u-net": Workload(
        partial(ising, 4, 2, 3.0), partial(untuned.UNet, 4, 12), 1024, 1e-3, real=True, steps=8
    ),
    "projected": Workload(
        partial(j1j2, 6), partial(untuned.ProjectedMLP, 6, 48), 1024, 1e-3, steps=8
    ),
    "experts": Workload(
        partial(j1j2, 6), partial(untuned.ExpertMixture, 4, 32), 1024, 1e-3, steps=8
    ),
}

WORKLOADS = CORE | FURTHER | PUBLISHED | SMALL_DEEP | UNTUNED


@dataclass(frozen=True)
class Problem:
    """One linear system (S + shift) x = gradient."""

    workload: Workload
    state: nk.vqs.MCState
    local_energies: jax.Array

    @property
    def samples(self) -> jax.Array:
        return self.state.samples.reshape(-1, self.state.hilbert.size)

    def log_psi(self, parameters: PyTree, samples: jax.Array) -> jax.Array:
        """In batches, so that checking a large problem takes little memory."""
        apply = jax.checkpoint(partial(self.state.model.apply, {"params": parameters}))
        return jax.lax.map(apply, samples.reshape(-1, BATCH_SIZE, samples.shape[-1])).ravel()

    @cached_property
    def gradient(self) -> PyTree:
        return self.compute_gradient(self.local_energies)

    def compute_gradient(self, energies: jax.Array) -> PyTree:
        force = 2 * (energies.ravel() - energies.mean()) / energies.size
        gradient = self._vjp(self.state.parameters, self.samples, force)
        return jax.block_until_ready(jax.tree.map(jnp.conj, gradient))

    @cached_property
    def _vjp(self) -> Callable[..., PyTree]:
        return jax.jit(jax.grad(lambda p, x, force: jnp.vdot(force, self.log_psi(p, x)).real))


@dataclass(frozen=True)
class Synthetic:
    """A problem too large to train or store: random spins, and random local energies."""

    model: Callable[[], nn.Module]
    side: int
    n_samples: int
    shift: float
    parameters_of: str | None = None
    """The workload whose trained parameters to use in place of initial ones."""

    def load(self) -> Problem:
        workload = Workload(partial(j1j2, self.side), self.model, self.n_samples, self.shift)
        state = _create_initial_state(workload, workload.system()[1])
        if self.parameters_of:
            state.parameters = load(self.parameters_of).state.parameters
        state.n_samples, random = self.n_samples, np.random.default_rng(0)
        spins = np.resize(np.int8([1, -1]), (256, self.n_samples // 256, self.side**2))
        state._samples = jax.device_put(random.permuted(spins, axis=-1), jax.P("S"))
        re, im = random.standard_normal((2, *spins.shape[:2]))
        return Problem(workload, state, jnp.asarray(re + 1j * im))


RESEARCH_MODELS = {
    "vit-150k": partial(models.ViT, 10, 64, 8, 3),
    "vit-1m": partial(models.ViT, 10, 128, 8, 6),
    "resnet-150k": partial(models.ResNet, 10, 48, 4),
    "resnet-1m": partial(models.ResNet, 10, 96, 6),
}
RESEARCH = {
    f"{name}-{n_samples}": Workload(partial(j1j2, 10), model, n_samples, 1e-4)
    for name, model in RESEARCH_MODELS.items()
    for n_samples in (4096, 16384)
}
"""Sizes for a GPU. `benchmarks.research` trains and samples their states."""

LARGE = RESEARCH | {
    "vit-tutorial-full": _create_tutorial(10, 60, 10, 4, n_samples=4096, steps=5),
}
"""The workloads whose states are not committed."""


Source = str | Workload
"""The name of a workload with a stored state, or a workload that is sampled without training."""


def get_workload(source: Source) -> Workload:
    return (WORKLOADS | LARGE)[source] if isinstance(source, str) else source


def prepare_state(name: str) -> Path:
    """Return the path of a workload's stored state, after training it if there is none."""
    if name in RESEARCH and (shared := CACHE / f"{name.rpartition('-')[0]}.npz").exists():
        return shared
    path = (CACHE if name in LARGE else STATES) / f"{name}.npz"
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        np.savez_compressed(path, **_train(get_workload(name)))
    return path


def load(name: Source | Synthetic) -> Problem:
    if isinstance(name, Synthetic):
        return name.load()
    workload = get_workload(name)
    hamiltonian, sampler = workload.system()
    state = _create_initial_state(workload, sampler)
    if isinstance(name, Workload):
        state.n_samples, state.chunk_size = workload.n_samples, BATCH_SIZE
        energies = jax.block_until_ready(state.local_estimators(hamiltonian).data)
        state.chunk_size = None
        return Problem(workload, state, energies)
    with np.load(prepare_state(name)) as stored:
        arrays = unflatten_dict({key: jnp.asarray(stored[key]) for key in stored}, sep="/")
    parameters = jax.tree.map(lambda x, y: x.astype(y.dtype), arrays["params"], state.parameters)
    state.n_samples, state.parameters = workload.n_samples, parameters
    samples, energies = (arrays[k][:, : state.chain_length] for k in ("samples", "local_energies"))
    state._samples = jax.device_put(samples, jax.P("S"))
    return Problem(workload, state, energies.astype(complex) if name in RESEARCH else energies)


def _create_initial_state(workload: Workload, sampler: nk.sampler.Sampler) -> nk.vqs.MCState:
    options = {"n_samples": sampler.n_chains, "n_discard_per_chain": workload.discard_count}
    return nk.vqs.MCState(sampler, workload.model(), seed=1, sampler_seed=2, **options)


def _train(workload: Workload) -> dict[str, jax.Array]:
    """The state is NetKet's, so that its local energies are a reference for ours."""
    nk.config.netket_experimental_packed_kernel = True
    hamiltonian, sampler = workload.system()
    state = _create_initial_state(workload, sampler)
    state.chunk_size, optimizer = sampler.n_chains, nk.optimizer.Sgd(workload.learning_rate)
    driver = otf.VMC_SR(hamiltonian, optimizer, variational_state=state, diag_shift=1e-2)
    driver.run(workload.steps, show_progress=False)
    state.n_samples = workload.n_samples
    energies = state.local_estimators(hamiltonian).data
    state.chunk_size = None
    arrays = {"params": state.parameters, "samples": state.samples, "local_energies": energies}
    return flatten_dict(arrays, sep="/")
