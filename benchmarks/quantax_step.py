"""Times Quantax's step for `benchmarks.scaling`, in an environment that need not have NetKet.

Arguments: the lattice's side, the fermions per spin, the number of samples, and the shift.
"""

import json
import sys
from importlib import metadata

import jax
import jax.numpy as jnp
import quantax as qtx

from benchmarks.measure import time_alternately

CHUNK_SIZE = 1024
"""Without one, Quantax compiles for each new number of connected configurations."""


def main() -> None:
    side, per_spin, sample_count = map(int, sys.argv[1:4])
    jax.config.update("jax_enable_x64", True)
    qtx.set_default_dtype(jnp.float64)
    qtx.sites.Square(side, particle_type="spinful_fermion", Nparticles=(per_spin, per_spin))
    # GeneralDet is the determinant that has low-rank updates.
    model = qtx.model.GeneralJastrow(qtx.model.Jastrow(dtype=jnp.float64), qtx.model.GeneralDet())
    state = qtx.state.Variational(model, max_parallel=CHUNK_SIZE)
    sweep = {"thermal_steps": 2 * side**2, "sweep_steps": 2 * side**2}
    sampler = qtx.sampler.ParticleHop(state, sample_count, **sweep)
    solver = qtx.optimizer.auto_shift_eig(0.0, float(sys.argv[4]))
    optimizer = qtx.optimizer.SR(state, qtx.operator.Hubbard(U=4.0), solver=solver)

    def run_step() -> jax.Array:
        update = optimizer.get_step(sampler.sweep())
        state.update(0 * update)
        return update

    checks = {"the update is not finite": jnp.isfinite(run_step()).all()}
    checks["low-rank updates are off"] = sampler.use_ref
    result = time_alternately({"step": run_step}) | {"version": metadata.version("quantax")}
    print(json.dumps(result | {"violations": [x for x, passed in checks.items() if not passed]}))


if __name__ == "__main__":
    main()
