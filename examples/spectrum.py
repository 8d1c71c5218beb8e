"""The QGT's spectrum during training, and how to choose a shift from it.

A shift λ lets the update follow each eigenvector of S with the weight s / (s + λ). These add up
to the effective number of directions that a step fits. As that approaches the sample count, the
step fits the sampling noise, so choose the shift at which it is a fixed fraction of the count.
"""

from typing import Any

import matplotlib.pyplot as plt
import netket as nk
import numpy as np
import optax

import netket_otf_sr as otf

DIRECTIONS_PER_SAMPLE = 0.25
SHIFTS = np.logspace(-1, -6, 101)


def choose_shift(eigenvalues: np.ndarray, n_samples: int) -> float:
    """The smallest of `SHIFTS` that fits few enough directions."""
    directions = np.array([np.sum(eigenvalues / (eigenvalues + shift)) for shift in SHIFTS])
    return float(SHIFTS[directions <= DIRECTIONS_PER_SAMPLE * n_samples].min(initial=SHIFTS[0]))


def main(sites: int = 16, steps: int = 300, plot: str = "spectrum.png") -> tuple[float, float]:
    chain = nk.graph.Chain(sites)
    hilbert = nk.hilbert.Spin(0.5, sites, total_sz=0)
    hamiltonian = nk.operator.Heisenberg(hilbert, chain).to_jax_operator()
    sampler = nk.sampler.MetropolisExchange(hilbert, graph=chain, n_chains=64)
    state = otf.MCState(sampler, nk.models.RBM(alpha=8), n_samples=1024, seed=0, sampler_seed=0)
    options = {"diag_shift": 1e-3, "momentum": 0.5, "max_norm": 20}
    driver = otf.VMC_SR(hamiltonian, optax.sgd(0.01), variational_state=state, **options)
    figure, (spectra, progress) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")

    def update_shift(step: int, log: dict[str, Any], driver: otf.VMC_SR) -> bool:
        if step % (steps // 5) == steps // 30:
            eigenvalues = otf.QGTOnTheFly(driver.state).eigenvalues()[::-1]
            driver.diag_shift = choose_shift(eigenvalues, state.n_samples)
            ranks = np.arange(1, len(eigenvalues) + 1)
            (line,) = spectra.loglog(ranks, eigenvalues, label=f"step {step}")
            spectra.axhline(driver.diag_shift, color=line.get_color(), linestyle=":")
        return True

    log = nk.logging.RuntimeLog()
    driver.run(steps, out=log, callback=[update_shift, otf.log_solve])

    state.n_samples = 32768
    energy, exact = state.expect(hamiltonian), nk.exact.lanczos_ed(hamiltonian)[0]
    print(f"VMC energy {energy}\nexact      {exact:.10f}\nlast shift {driver.diag_shift:.1e}")
    print(f"A solve took {1e3 * np.median(log['SR']['seconds'].values):.1f} ms")

    spectra.set(xlabel="rank", ylabel="eigenvalue of S", title="Dotted: the chosen shift")
    spectra.set_ylim(1e-9, None)
    spectra.legend()
    progress.semilogy(abs(log["Energy"]["Mean"] / exact - 1))
    progress.set(xlabel="step", ylabel="relative energy error", title=f"Chain of {sites} spins")
    figure.savefig(plot)
    print(f"Saved {plot}")
    return float(energy.mean.real), float(exact)


if __name__ == "__main__":
    main()
