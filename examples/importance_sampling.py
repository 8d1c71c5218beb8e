"""A ground state from samples of |ψ| in place of |ψ|², which visit small amplitudes more often.

`otf.VMC_SR` reweights by itself. The last lines compute the same update from explicit weights.
"""

import jax.numpy as jnp
import netket as nk
import numpy as np
import optax
from jax.flatten_util import ravel_pytree

import netket_otf_sr as otf


def main(sites: int = 16, steps: int = 200) -> tuple[float, float]:
    hilbert = nk.hilbert.Spin(0.5, sites)
    hamiltonian = nk.operator.IsingJax(hilbert, nk.graph.Chain(sites), h=1.0)
    sampler = nk.sampler.MetropolisLocal(hilbert, n_chains=64, machine_pow=1)
    state = otf.MCState(sampler, nk.models.RBM(), n_samples=1024, seed=0, sampler_seed=0)
    driver = otf.VMC_SR(hamiltonian, optax.sgd(0.02), variational_state=state, diag_shift=1e-3)
    log = nk.logging.RuntimeLog()
    driver.run(steps, out=log, show_progress=False)

    energy, expected = driver.compute_loss_and_update()  # state.expect would not reweight.
    exact = nk.exact.lanczos_ed(hamiltonian)[0]
    print(f"VMC energy {energy}\nexact      {exact:.6f}")
    print(f"effective sample size {log['effective_sample_size'].values[-1]:.0f} of 1024")

    log_moduli = state.log_value(state.samples).real
    update, _ = otf.compute_natural_gradient(
        state.model.apply,
        state.variables,
        state.samples,
        state.local_estimators(hamiltonian).data,
        weights=jnp.exp(log_moduli - log_moduli.max()),
    )
    np.testing.assert_allclose(ravel_pytree(update)[0], ravel_pytree(expected)[0], atol=1e-5)
    return float(energy.mean.real), float(exact)


if __name__ == "__main__":
    main()
