"""One training run on all devices of all processes.

Two local processes:  djaxrun -np 2 -s python examples/many_hosts.py
Under Slurm:          srun python examples/many_hosts.py
"""

import os

import jax

if "SLURM_NTASKS" in os.environ:  # djaxrun sets it too.
    jax.distributed.initialize()  # Before NetKet is imported, which creates the device mesh.

import netket as nk
import optax

import netket_otf_sr as otf

chain = nk.graph.Chain(12)
hilbert = nk.hilbert.Spin(0.5, chain.n_nodes)
hamiltonian = nk.operator.IsingJax(hilbert, chain, h=1.0)
sampler = nk.sampler.MetropolisLocal(hilbert, n_chains_per_rank=64)
state = otf.MCState(sampler, nk.models.RBM(alpha=2), n_samples=2048, seed=0, sampler_seed=0)

driver = otf.VMC_SR(hamiltonian, optax.sgd(0.03), variational_state=state, diag_shift=1e-3)
driver.run(150, show_progress=False)

# Every process computes these, and one prints them.
plan, energy = otf.explain(state), state.expect(hamiltonian)
error = 1 - float(energy.mean) / nk.exact.lanczos_ed(hamiltonian)[0]
if jax.process_index() == 0:
    print(f"{jax.device_count()} devices in {jax.process_count()} processes\n{plan}")
    print(f"energy {energy}, relative error {error:.1e}")
