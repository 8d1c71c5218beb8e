"""The compared implementations. Each maps a problem to a call that returns the SR update."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import netket as nk
import numpy as np
import optax
from netket._src.ngd.sr_srt_common import sr, srt
from netket._src.ngd.srt_onthefly import srt_onthefly

from benchmarks.workloads import Problem, Workload

Update = Callable[[], Any]
OURS = "netket_otf_sr"


def _bind_preconditioner(problem: Problem, qgt: Any, **options: Any) -> Update:
    preconditioner = nk.optimizer.SR(qgt, diag_shift=problem.workload.shift, **options)
    return partial(preconditioner, problem.state, problem.gradient)


def ours(problem: Problem, **options: Any) -> Update:
    """Use this package as a drop-in `qgt`, with nothing declared about the model."""
    import netket_otf_sr as otf

    return _bind_preconditioner(problem, otf.QGTOnTheFly, **options)


def netket_on_the_fly(problem: Problem, **options: Any) -> Update:
    qgt = nk.optimizer.qgt.QGTOnTheFly
    return _bind_preconditioner(problem, qgt, holomorphic=problem.workload.holomorphic, **options)


def netket_dense(problem: Problem, **options: Any) -> Update:
    qgt = nk.optimizer.qgt.QGTJacobianDense
    return _bind_preconditioner(problem, qgt, mode=_get_stored_mode(problem.workload), **options)


def vmc_sr(problem: Problem, update: Callable[..., Any], **options: Any) -> Update:
    """What `nk.driver.VMC_SR` calls once it has the local energies."""
    state = problem.state
    arguments = state._apply_fun, problem.local_energies, state.parameters, {}, problem.samples
    options |= {
        "diag_shift": problem.workload.shift,
        "solver_fn": nk.optimizer.solver.cholesky_with_fallback,
        "mode": _get_mode(problem.workload),
    }
    return lambda: update(*arguments, **options)[0]


def tachys(problem: Problem, dtype: str | None) -> Update:
    from tachys.lattice.spins.spin_state import SpinState
    from tachys.optimizer import SR
    from tachys.parallel import mesh
    from tachys.wavefunction import WaveFunction

    # tachys returns wrong updates for complex parameters, so it gets their real coordinates.
    model = problem.state.model
    parameters, join = nk.jax.tree_to_real(problem.state.parameters)
    arrays = jax.device_get((parameters, problem.samples, problem.local_energies.ravel()))
    jax.set_mesh(mesh)
    parameters, samples, energies = jax.device_put(arrays)
    psi = WaveFunction(parameters, lambda p, state: model.apply({"params": join(p)}, state.spins))
    optimizer = SR(
        problem.workload.shift, mode=_get_mode(problem.workload), nbatches=4, dtype=dtype
    )
    arguments = energies, optimizer.init(parameters), SpinState(samples), psi
    return lambda: join(optimizer(*arguments)[0])


def bind_driver_update(driver: Any, local_values: jax.Array) -> Update:
    """What one of this package's drivers calls once it has the local values."""
    return partial(driver._compute_update, local_values, None)


def create_peer_driver(
    peer: str,
    workload: Workload,
    state: nk.vqs.MCState,
    optimizer: optax.GradientTransformation,
    **options: Any,
) -> nk.driver.AbstractDriver:
    """Return NetKet's driver whose update is `peer`. It chunks the forward passes, not the update.

    `options` are `diag_shift`, and for `VMC_SR` also `momentum`.
    """
    arguments, qgt = (workload.system()[0], optimizer), nk.optimizer.qgt
    if peer.startswith("VMC_SR"):
        options |= {"use_ntk": "minSR" in peer, "on_the_fly": "on the fly" in peer}
        options |= {"sr_dtype": "float32"} if "f32" in peer else {}
        options |= {"mode": _get_mode(workload), "variational_state": state}
        driver = nk.driver.VMC_SR(*arguments, **options)
        driver.chunk_size_bwd = None
        return driver
    if peer == "QGTOnTheFly":
        options |= {"qgt": qgt.QGTOnTheFly, "holomorphic": workload.holomorphic}
    else:
        options |= {"qgt": qgt.QGTJacobianDense, "mode": _get_stored_mode(workload)}
        options |= {"solver": nk.optimizer.solver.cholesky} if "Cholesky" in peer else {}
    preconditioner = nk.optimizer.SR(chunk_size=state.n_samples, **options)
    return nk.driver.VMC(*arguments, variational_state=state, preconditioner=preconditioner)


def is_netket(peer: str) -> bool:
    return peer.startswith(("VMC_SR", "QGT"))


def _get_stored_mode(workload: Workload) -> str:
    return "holomorphic" if workload.holomorphic else _get_mode(workload)


def _get_mode(workload: Workload) -> str:
    return "real" if workload.real else "complex"


IMPLEMENTATIONS: dict[str, Callable[..., Update]] = {
    OURS: ours,
    "tachys f32": partial(tachys, dtype="float32"),
    "QGTOnTheFly": netket_on_the_fly,
    "tachys f64": partial(tachys, dtype=None),
    "VMC_SR minSR on the fly": partial(vmc_sr, update=srt_onthefly),
    "VMC_SR minSR": partial(vmc_sr, update=srt),
    "QGTJacobianDense CG": netket_dense,
    "QGTJacobianDense Cholesky": partial(netket_dense, solver=nk.optimizer.solver.cholesky),
    "VMC_SR SR": partial(vmc_sr, update=sr),
    # NetKet accepts sr_dtype from 3.24 on.
    "VMC_SR minSR f32": partial(vmc_sr, update=srt, sr_dtype=np.dtype("float32")),
    "VMC_SR minSR on the fly f32": partial(
        vmc_sr, update=srt_onthefly, sr_dtype=np.dtype("float32")
    ),
    "VMC_SR SR f32": partial(vmc_sr, update=sr, sr_dtype=np.dtype("float32")),
}
