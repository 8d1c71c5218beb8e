"""Trains and samples a research-size model on a GPU: `python -m benchmarks.research vit-150k`.

It runs in float32, which is ten times faster. The benchmark solves for these parameters, samples
and local energies in float64.
"""

import os
import sys

os.environ["NETKET_ENABLE_X64"] = "0"

import netket as nk
import numpy as np
import optax
from flax.traverse_util import flatten_dict

import netket_otf_sr as otf
from benchmarks.workloads import CACHE, RESEARCH

STEP_COUNT, TRAINING_SAMPLE_COUNT = 10, 1024
CHUNK_SIZE = 8192


def main() -> None:
    name = sys.argv[1]
    workload = RESEARCH[f"{name}-16384"]
    hamiltonian, sampler = workload.system()
    sampler = nk.sampler.MetropolisSampler(
        sampler.hilbert, sampler.rule, n_chains=TRAINING_SAMPLE_COUNT
    )
    options = {"n_discard_per_chain": 0, "chunk_size": CHUNK_SIZE, "seed": 1, "sampler_seed": 2}
    state = nk.vqs.MCState(sampler, workload.model(), n_samples=TRAINING_SAMPLE_COUNT, **options)
    sr, optimizer = otf.SR(diag_shift=1e-2, memory_limit=2**33), optax.sgd(workload.learning_rate)
    driver = nk.driver.VMC(hamiltonian, optimizer, variational_state=state, preconditioner=sr)
    driver.run(STEP_COUNT, show_progress=False)
    samples, energies = [], []
    for _ in range(workload.n_samples // TRAINING_SAMPLE_COUNT):
        samples.append(state.sample())
        energies.append(state.local_estimators(hamiltonian).data)
    arrays = {
        "params": state.parameters,
        # As 256 chains, whose first columns have one sample of each chain above.
        "samples": np.reshape(samples, (-1, 256, state.hilbert.size)).swapaxes(0, 1),
        "local_energies": np.reshape(energies, (-1, 256)).T,
    }
    CACHE.mkdir(exist_ok=True)
    np.savez_compressed(CACHE / f"{name}.npz", **flatten_dict(arrays, sep="/"))
    print(f"{name}: {state.n_parameters:,} parameters, energy {np.mean(energies).real:.2f}")


if __name__ == "__main__":
    main()
