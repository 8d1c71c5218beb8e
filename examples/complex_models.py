"""Three kinds of complex wave function, each compared with exact diagonalization.

A Dzyaloshinskii–Moriya term gives the ground state a phase that no real ansatz can follow.
Nothing is declared about any model: the same state and driver serve all three.
"""

import flax.linen as nn
import jax
import netket as nk
import optax
from netket.nn.activation import log_cosh, reim
from netket.operator.spin import sigmay, sigmaz

import netket_otf_sr as otf

small_init = nn.initializers.normal(0.1)


class NonHolomorphic(nn.Module):
    """Complex weights, with tanh applied to real and imaginary parts separately."""

    @nn.compact
    def __call__(self, spins: jax.Array) -> jax.Array:
        x = reim(nn.tanh)(nn.Dense(16, param_dtype=complex, kernel_init=small_init)(spins))
        return log_cosh(nn.Dense(16, param_dtype=complex, kernel_init=small_init)(x)).sum(-1)


class RealToComplex(nn.Module):
    """Real weights, whose outputs are paired into complex numbers."""

    @nn.compact
    def __call__(self, spins: jax.Array) -> jax.Array:
        x = nn.Dense(32, param_dtype=float, kernel_init=small_init)(spins)
        return log_cosh(x[..., :16] + 1j * x[..., 16:]).sum(-1)


class Mixed(nn.Module):
    """A real layer feeding a complex one."""

    @nn.compact
    def __call__(self, spins: jax.Array) -> jax.Array:
        x = nn.tanh(nn.Dense(16, param_dtype=float)(spins))
        return log_cosh(nn.Dense(16, param_dtype=complex, kernel_init=small_init)(x)).sum(-1)


MODELS = [NonHolomorphic, RealToComplex, Mixed]


def main(model: nn.Module, sites: int = 10, steps: int = 300) -> tuple[float, float]:
    chain = nk.graph.Chain(sites)
    hilbert = nk.hilbert.Spin(0.5, sites)
    hamiltonian = nk.operator.Ising(hilbert, chain, h=1.5, J=-1.0).to_local_operator()
    for i in range(sites):
        j = (i + 1) % sites
        twist = sigmay(hilbert, i) @ sigmaz(hilbert, j) - sigmaz(hilbert, i) @ sigmay(hilbert, j)
        hamiltonian = hamiltonian + 0.6 * twist + 0.3 * sigmay(hilbert, i)
    hamiltonian = hamiltonian.to_jax_operator()
    sampler = nk.sampler.MetropolisLocal(hilbert, n_chains=64)
    state = otf.MCState(sampler, model, n_samples=1024, seed=0, sampler_seed=0)

    driver = otf.VMC_SR(hamiltonian, optax.sgd(0.02), variational_state=state, diag_shift=1e-3)
    driver.run(steps)

    state.n_samples = 16384
    energy = state.expect(hamiltonian)
    exact = nk.exact.lanczos_ed(hamiltonian)[0]
    print(f"{type(model).__name__} ({otf.explain(state).mode})")
    print(f"VMC energy {energy}\nexact      {exact:.6f}")
    return float(energy.mean.real), float(exact)


if __name__ == "__main__":
    for make_model in MODELS:
        main(make_model())
