"""The time to reach an energy, beside NetKet's drivers."""

from functools import partial

import netket as nk

from benchmarks import models, published
from benchmarks.record import Result
from benchmarks.training import Settings, Task, compute_error_bound, train_state
from benchmarks.worker import run_isolated
from benchmarks.workloads import Workload, heisenberg, hubbard, ising, j1j2

SEEDS = 1, 2, 3
"""Tuning used seed 0."""
MAX_STEP_FACTOR = 3
"""We may take this many times NetKet's steps."""
MAX_DEVIATIONS = 3
"""The energy from fresh samples may exceed the goal by this many standard errors."""
SIDES = "ours", "netket"
SPRING = Settings(0.01, 1e-4, 0.8, decay_steps=400)
create_workload = partial(Workload, shift=0.0, real=True)

# The exact energies are from the VarBench data set, in units of Pauli matrices.
TASKS = {
    "heisenberg": Task(
        "Heisenberg chain, 20 sites",
        "RBM, α = 1",
        create_workload(partial(heisenberg, 20), nk.models.RBM, 2048),
        exact=-35.6175461195,
        step_count=100,
        ours=SPRING,
        netket=SPRING,
        netket_update="VMC_SR SR f32",
    ),
    "ising": Task(
        "Transverse Ising 6×6, h = 3",
        "RBM, α = 1",
        create_workload(partial(ising, 6, 2, 3.0), nk.models.RBM, 2048),
        exact=-115.2327073037,
        step_count=50,
        ours=SPRING,
        netket=SPRING,
        netket_update="VMC_SR SR f32",
    ),
    "j1j2": Task(
        "J1–J2 4×4",
        "dense net, float32",
        create_workload(partial(j1j2, 4), partial(models.InvariantMLP, 4, 256, 4), 2048),
        exact=-33.8316934056,
        step_count=20,
        ours=Settings(0.02, 1e-2, max_norm=20),
        netket=Settings(0.02, 1e-2),
        netket_update="QGTOnTheFly",
    ),
    "hubbard": Task(
        "Hubbard 4×4, 5↑ 5↓, U = 4",
        "backflow",
        create_workload(partial(hubbard, 4, 5), partial(models.Backflow, 32, 10, 64), 2048),
        exact=-19.5809375254,
        step_count=20,
        ours=Settings(0.1, 1e-2, 0.8, max_norm=20),
        netket=Settings(0.1, 1e-1),
        netket_update="QGTOnTheFly",
    ),
    "cnn": Task(
        "J1–J2 6×6",
        "convolutional net, float32",
        create_workload(partial(j1j2, 6), partial(published.SignedCNN, 6, 16, 1), 512),
        exact=-72.5485901603,
        step_count=25,
        ours=Settings(0.0075, 1e-3),
        netket=Settings(0.0075, 1e-3),
        netket_update="VMC_SR minSR",
    ),
    "transformer": Task(
        "J1–J2 6×6",
        "vision transformer",
        create_workload(partial(j1j2, 6), partial(models.ViT, 6, 16, 2, 2), 512, real=False),
        exact=-72.5485901603,
        step_count=40,
        ours=Settings(0.0075, 1e-3),
        netket=Settings(0.0075, 1e-3),
        netket_update="VMC_SR minSR f32",
    ),
}


def measure_race(task: Task, seed: int) -> Result:
    """Train with NetKet, and then to the same energy with this package, each in a new process."""
    netket = run_isolated(train_state, task, seed, True, task.step_count)
    goal = compute_error_bound(netket["errors"])
    own = run_isolated(train_state, task, seed, False, MAX_STEP_FACTOR * task.step_count, goal)
    return evaluate_race({"ours": own, "netket": netket}, goal)


def evaluate_race(runs: dict[str, Result], goal: float) -> Result:
    """Add to each run the first time at which it reaches `goal`, or None, and check its energy."""
    violations = [] if goal < 1 else ["NetKet's run diverged"]
    for side, run in runs.items():
        bounds = (compute_error_bound(run["errors"][: n + 1]) for n in range(len(run["errors"])))
        times = (t for t, bound in zip(run["seconds"], bounds, strict=True) if bound <= goal)
        run["goal_seconds"], (error, deviation) = next(times, None), run["fresh_error"]
        if run["goal_seconds"] is None:
            violations.append(f"{side}: missed the goal")
        elif not -MAX_DEVIATIONS * deviation <= error <= goal + MAX_DEVIATIONS * deviation:
            violations.append(f"{side}: fresh samples have the error {error:.1e}")
    return runs | {"goal": goal, "violations": violations}
