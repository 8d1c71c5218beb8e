"""What the workers of a comparison run: this package, its peers, and the checks."""

import copy
from functools import partial
from typing import Any

import jax
import netket as nk
import numpy as np
import optax

import netket_otf_sr as otf
from benchmarks.contenders import IMPLEMENTATIONS, OURS, bind_driver_update, create_peer_driver
from benchmarks.measure import (
    describe_failure,
    read_memory_gib,
    time_call,
    time_execution,
    time_round,
)
from benchmarks.residual import create_residual_fn
from benchmarks.workloads import Problem, Source, load
from netket_otf_sr._linalg.types import PyTree

STEP = "step"
"""The name of the whole step among a side's calls. The others are names of updates."""
CPU_CHUNK_SIZES, GPU_CHUNK_SIZES = (256, 1024, 4096), (4096, 16384, 65536)
CHUNK_SECONDS = 0.1


class Side:
    """A problem and calls on it. The learning rate is 0, so all steps see the same parameters."""

    def __init__(self, source: Source) -> None:
        nk.config.netket_experimental_packed_kernel = True
        self.problem: Problem = load(source)
        self.calls: dict[str, Any] = {}
        state = self.problem.state
        state.sampler_state = state.sampler_state.replace(σ=state.samples[:, -1])

    def time_round(self, name: str) -> list[float]:
        return time_round(self.calls[name])


class OwnSide(Side):
    """`otf.VMC_SR` on `otf.MCState`, with nothing declared about the model."""

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        workload, self.state = self.problem.workload, otf.MCState.from_state(self.problem.state)
        self.hamiltonian = workload.system()[0]
        options = {"variational_state": self.state, "diag_shift": workload.shift}
        self.driver = otf.VMC_SR(self.hamiltonian, optax.sgd(0.0), **options)
        self.calls[OURS] = bind_driver_update(self.driver, self.problem.local_energies)
        self.calls[STEP] = partial(run_step, self.driver)

    def time_first_update(self) -> tuple[float, PyTree]:
        return jax.device_get(time_call(self.calls[OURS]))

    def time_first_forward(self) -> float:
        """Return the seconds of the first step, without those of its update."""
        return time_call(self.calls[STEP])[0] - self.driver.seconds

    def describe_step(self) -> dict[str, Any]:
        """Return the parts of the latest step, and the peak memory so far."""
        on_device, info = jax.devices()[0].memory_stats(), self.state.forward_info
        peak = on_device["peak_bytes_in_use"] / 2**30 if on_device else read_memory_gib("VmHWM")
        return {
            "parameter_count": int(self.state.n_parameters),
            "peak_gib": peak,
            "step_parts": {"update": self.driver.seconds}
            | {k: x["seconds"] for k, x in info.items()},
            "incremental": [part for part, x in info.items() if x["incremental_fraction"]],
        }

    def compute_local_energy_error(self) -> float:
        """Return the RMS difference from NetKet's stored values, over their standard deviation."""
        self.state._samples, expected = self.problem.state.samples, self.problem.local_energies
        difference = np.asarray(self.state.local_estimators(self.hamiltonian).data) - expected
        return float(np.sqrt(np.mean(abs(difference) ** 2)) / np.std(expected))


class PeerSide(Side):
    """The peers' updates, and NetKet's whole step."""

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self.mesh = jax.sharding.get_mesh()

    def prepare_updates(self, peers: list[str]) -> dict[str, PyTree | str]:
        """Compile each peer. Return its update, or a description of its failure."""
        outcomes = {}
        for peer in peers:
            try:
                self.calls[peer] = self._bind_update(peer)
                outcomes[peer] = jax.device_get(self.calls[peer]())
            except Exception as error:
                outcomes[peer] = describe_failure(error)
        return outcomes

    def bound_update_seconds(self, peer: str, timeout: float) -> tuple[float, PyTree]:
        self.calls[peer] = self._bind_update(peer)
        return jax.device_get(time_execution(self.calls[peer], timeout))

    def time_first_default_update(self) -> tuple[float, PyTree] | None:
        """Time the update that `VMC_SR` chooses by itself. Return None if it fails."""
        is_wide = self.problem.state.n_parameters > self.problem.state.n_samples
        jax.clear_caches()
        try:
            call = self._bind_update("VMC_SR minSR on the fly" if is_wide else "VMC_SR SR")
            return jax.device_get(time_call(call))
        except Exception:
            return None

    def search_chunk_size(self) -> int:
        """Return the batch size at which the model's forward pass has the highest throughput."""
        state = self.problem.state
        apply, samples = jax.jit(state.model.apply), np.asarray(self.problem.samples)

        def measure_row_seconds(size: int) -> float:
            batch = jax.device_put(np.resize(samples, (size, samples.shape[1])))
            call = partial(apply, state.variables, batch)
            times = [time_execution(call)[0]]
            while len(times) < 2 or sum(times[1:]) < CHUNK_SECONDS:
                times.append(time_call(call)[0])
            return np.median(times[1:]) / size

        is_cpu = jax.default_backend() == "cpu"
        return min(CPU_CHUNK_SIZES if is_cpu else GPU_CHUNK_SIZES, key=measure_row_seconds)

    def time_first_step(self, peer: str, chunk_size: int) -> float:
        """The packed kernel rejects some recurrent models, which then run without it."""
        workload, state = self.problem.workload, self._copy_state(chunk_size)
        driver = create_peer_driver(
            peer, workload, state, optax.sgd(0.0), diag_shift=workload.shift
        )
        self.calls[STEP] = partial(run_step, driver)
        jax.clear_caches()
        try:
            return time_call(self.calls[STEP])[0]
        except Exception:
            if not self.has_packed_kernel():
                raise
        nk.config.netket_experimental_packed_kernel = False
        return self.time_first_step(peer, chunk_size)

    def has_packed_kernel(self) -> bool:
        return nk.config.netket_experimental_packed_kernel

    def bound_forward_seconds(self, chunk_size: int) -> float:
        """Return a lower bound on the seconds of NetKet's sampling and local energies."""
        state, hamiltonian = self._copy_state(chunk_size), self.problem.workload.system()[0]
        calls = state.sample, lambda: state.local_estimators(hamiltonian).data
        return sum(time_execution(call)[0] for call in calls)

    def _copy_state(self, chunk_size: int) -> nk.vqs.MCState:
        state = copy.copy(self.problem.state)
        state.chunk_size = chunk_size
        return state

    def _bind_update(self, peer: str) -> Any:
        try:
            call, mesh = IMPLEMENTATIONS[peer](self.problem), jax.sharding.get_mesh()
        finally:
            jax.set_mesh(self.mesh)  # tachys sets its own.
        return call if mesh == self.mesh else partial(_call_in_mesh, mesh, call)


class Checker:
    """Computes true residuals, by code that shares nothing with the implementations."""

    def __init__(self, source: Source) -> None:
        problem = load(source)
        self.compute_residual = create_residual_fn(problem)
        self.compute_residual(problem.gradient)


def run_step(driver: Any) -> PyTree:
    driver.run(1, show_progress=False)
    return driver.state.parameters


def _call_in_mesh(mesh: Any, call: Any) -> Any:
    with jax.set_mesh(mesh):
        return call()
