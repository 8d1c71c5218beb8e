"""One timed training run, with `otf.VMC_SR` on `otf.MCState` or with NetKet alone."""

import math
import time
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import netket as nk
import numpy as np
import optax

import netket_otf_sr as otf
from benchmarks.contenders import create_peer_driver
from benchmarks.record import Result
from benchmarks.workloads import Workload

WINDOW = 10
"""The energy during a run is the mean over this many steps."""
CHUNK_SIZE = 1024
FRESH_BATCH_COUNT = 2


class Settings(NamedTuple):
    learning_rate: float
    diag_shift: float
    momentum: float | None = None
    max_norm: float | None = None
    decay_steps: int | None = None
    """Over these the learning rate decays to 0. The shift then starts at `INITIAL_SHIFT`."""


INITIAL_SHIFT = 1e-2


@dataclass(frozen=True)
class Task:
    title: str
    ansatz: str
    workload: Workload
    """Its shift and training steps are not used."""
    exact: float
    step_count: int
    """The length of NetKet's run, whose final energy is the goal."""
    ours: Settings
    netket: Settings
    netket_update: str


def compute_error_bound(errors: list[float]) -> float:
    """Return the mean of the last `WINDOW` errors plus two standard errors, or inf if too few."""
    window = errors[-WINDOW:]
    if len(window) < WINDOW:
        return math.inf
    return float(np.mean(window) + 2 * np.std(window) / WINDOW**0.5)


def create_driver(task: Task, seed: int, use_netket: bool) -> nk.driver.AbstractDriver:
    settings, workload = task.netket if use_netket else task.ours, task.workload
    rate, shift = settings.learning_rate, settings.diag_shift
    if count := settings.decay_steps:
        rate = optax.cosine_decay_schedule(rate, count)
        shift = optax.exponential_decay(INITIAL_SHIFT, count // 10, 0.1, end_value=shift)
    options = {"diag_shift": shift} | ({"momentum": settings.momentum} if settings.momentum else {})
    hamiltonian, sampler = workload.system()
    sampling = {"n_samples": workload.n_samples, "n_discard_per_chain": 0}
    sampling |= {"seed": seed, "sampler_seed": seed}
    if use_netket:
        state = nk.vqs.MCState(sampler, workload.model(), chunk_size=CHUNK_SIZE, **sampling)
        return create_peer_driver(task.netket_update, workload, state, optax.sgd(rate), **options)
    options["variational_state"] = otf.MCState(sampler, workload.model(), **sampling)
    return otf.VMC_SR(hamiltonian, optax.sgd(rate), max_norm=settings.max_norm, **options)


def train_state(
    task: Task, seed: int, use_netket: bool, max_steps: int, goal: float = -math.inf
) -> Result:
    """Train until the error's bound is at most `goal`, or for `max_steps`.

    Returns:
        For each step, the `seconds` since before the state was created and the relative energy
        `errors`. `fresh_error` is the final one from fresh samples, with its standard error.
    """
    nk.config.netket_experimental_packed_kernel = True
    seconds, errors, hamiltonian = [], [], task.workload.system()[0]

    def record_step(step: int, log: dict[str, Any], driver: nk.driver.AbstractDriver) -> bool:
        jax.block_until_ready(driver._dp)
        errors.append(1 - float(log["Energy"].mean.real) / task.exact)
        seconds.append(time.perf_counter() - start)
        return bool(np.isfinite(errors[-1])) and compute_error_bound(errors) > goal

    start = time.perf_counter()
    driver = create_driver(task, seed, use_netket)
    driver.run(max_steps, callback=record_step, show_progress=False)
    energies = []
    for _ in range(FRESH_BATCH_COUNT):
        driver.state.sample()
        energies.append(np.real(driver.state.local_estimators(hamiltonian).data))
    # The chains are independent of each other, however correlated each is.
    by_chain = 1 - np.mean(energies, (0, 2), dtype=float) / task.exact
    error, deviation = float(by_chain.mean()), float(by_chain.std(ddof=1) / len(by_chain) ** 0.5)
    return {"seconds": seconds, "errors": errors, "fresh_error": (error, deviation)}
