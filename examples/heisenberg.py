"""The ground state of the periodic Heisenberg chain, with a plot of the convergence."""

import matplotlib.pyplot as plt
import netket as nk
import optax

import netket_otf_sr as otf


def main(sites: int = 20, steps: int = 300, plot: str = "heisenberg.png") -> tuple[float, float]:
    chain = nk.graph.Chain(sites)
    hilbert = nk.hilbert.Spin(0.5, sites, total_sz=0)
    hamiltonian = nk.operator.Heisenberg(hilbert, chain).to_jax_operator()
    sampler = nk.sampler.MetropolisExchange(hilbert, graph=chain, n_chains=64)
    state = otf.MCState(sampler, nk.models.RBM(alpha=1), n_samples=2048, seed=0, sampler_seed=0)
    print(otf.explain(state))

    driver = otf.VMC_SR(hamiltonian, optax.sgd(0.01), variational_state=state, diag_shift=1e-3)
    log = nk.logging.RuntimeLog()
    driver.run(steps, out=log)

    state.n_samples = 32768
    energy = state.expect(hamiltonian)
    exact = nk.exact.lanczos_ed(hamiltonian)[0]
    print(f"VMC energy {energy}\nexact      {exact:.10f}")

    figure, axes = plt.subplots(layout="constrained")
    axes.semilogy(abs(log["Energy"]["Mean"] / exact - 1))
    axes.set(
        xlabel="step", ylabel="relative energy error", title=f"Heisenberg chain, {sites} sites"
    )
    figure.savefig(plot)
    print(f"Saved {plot}")
    return float(energy.mean.real), float(exact)


if __name__ == "__main__":
    main()
