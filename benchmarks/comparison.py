"""One workload's solve, whole step, first calls and memory, beside its fastest peers."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import jax
import numpy as np

from benchmarks.contenders import OURS, is_netket
from benchmarks.measure import alternate_rounds
from benchmarks.peers import Peers
from benchmarks.record import Result, list_violations
from benchmarks.residual import MAX_OWN_RESIDUAL, MAX_PEER_RESIDUAL, compute_distance
from benchmarks.sides import STEP, Checker, OwnSide, PeerSide
from benchmarks.worker import CallTimeoutError, Worker, WorkerError
from benchmarks.workloads import Source, get_workload

MAX_ERROR, MAX_LOCAL_ENERGY_ERROR = 1e-3, 1e-4
SINGLE_PRECISION_FACTOR = 10
"""Multiplies the bounds for a float32 model, whose checks are computed in float32 too."""
MAX_REFERENCE_RESIDUAL = 1e-10
"""A peer's update with a smaller residual is a direct float64 solve."""
SLOW_TIMEOUT = 15.0


def measure_workload(source: Source, peers: Peers, is_step_only: bool = False) -> Result:
    """Measure one workload. The workers start together, and then only one runs at a time.

    Args:
        source: The workload.
        peers: The updates to compare with. NetKet's step uses the fastest of NetKet's.
        is_step_only: Skip the residuals and the first call of `VMC_SR`'s default update.
    """
    with ExitStack() as stack:

        def start_worker(side: type) -> Worker:
            environment = get_workload(source).environment
            return stack.enter_context(Worker(partial(side, source), environment))

        own, other = start_worker(OwnSide), start_worker(PeerSide)
        checker = None if is_step_only else start_worker(Checker)
        outcomes = other.call_method("prepare_updates", [] if peers.is_slow else peers.names)
        for worker in filter(None, (own, checker)):
            worker.wait_for_result()
        failures = {name: x for name, x in outcomes.items() if isinstance(x, str)}
        updates = {name: x for name, x in outcomes.items() if name not in failures}

        first_call, update = own.call_method("time_first_update")
        timers = {name: partial(other.call_method, "time_round", name) for name in updates}
        seconds = alternate_rounds({OURS: partial(own.call_method, "time_round", OURS), **timers})
        result = {"solve": seconds.pop(OURS), "first_call": float(first_call), "peers": seconds}
        result["first_step"] = result["first_call"] + own.call_method("time_first_forward")
        result["chunk_size"] = chunk_size = other.call_method("search_chunk_size")
        timers = {"step": partial(own.call_method, "time_round", STEP)}
        if peers.is_slow:
            result |= _bound_peers(peers.names, chunk_size, other, partial(start_worker, PeerSide))
        else:
            is_default_timed = checker and peers.is_default_timed
            if is_default_timed and (default := other.call_method("time_first_default_update")):
                result["netket_first_call"], updates["default"] = float(default[0]), default[1]
            if not (names := list(filter(is_netket, seconds))):
                raise WorkerError(f"None of NetKet's updates ran: {failures}.")
            result["netket_update"] = fastest = min(names, key=seconds.get)
            result["netket_first_step"] = other.call_method("time_first_step", fastest, chunk_size)
            result["has_packed_kernel"] = other.call_method("has_packed_kernel")
            timers["netket_step"] = partial(other.call_method, "time_round", STEP)
        result |= alternate_rounds(timers) | own.call_method("describe_step")

        own.submit_call("compute_local_energy_error")
        if checker:
            result |= _check_updates(update, updates, result["peers"], checker)
        result["local_energy_error"] = own.wait_for_result()
    is_single = any(np.finfo(x.dtype).bits == 32 for x in jax.tree.leaves(update))
    factor = SINGLE_PRECISION_FACTOR if is_single else 1
    bounds = {"residual": MAX_OWN_RESIDUAL, "local_energy_error": MAX_LOCAL_ENERGY_ERROR}
    bounds = {name: factor * x for name, x in bounds.items()} | {"error": MAX_ERROR}
    result |= {"is_single": is_single, "peer_failures": failures}
    return result | {"violations": list_violations(result, bounds)}


def _bound_peers(
    names: list[str], chunk_size: int, worker: Worker, start_worker: Callable[[], Worker]
) -> Result:
    """Return lower bounds on the peers' times, from one call of each part."""
    forward, seconds, is_alive = worker.call_method("bound_forward_seconds", chunk_size), {}, True
    for name in names:
        worker, is_alive = worker if is_alive else start_worker(), True
        try:
            seconds[name] = float(worker.call_method("bound_update_seconds", name, SLOW_TIMEOUT)[0])
        except CallTimeoutError:
            seconds[name], is_alive = SLOW_TIMEOUT, False
        except WorkerError:
            is_alive = False
    fastest = min(filter(is_netket, seconds), key=seconds.get)
    step = {"netket_update": fastest, "netket_step": forward + seconds[fastest]}
    return {"peers": seconds, "is_lower_bound": True, **step}


def _check_updates(
    update: Any, peer_updates: dict[str, Any], seconds: dict[str, float], checker: Worker
) -> Result:
    """Return the residuals, our error, and the fastest peer that is not known to be inaccurate."""
    compute_residual = partial(checker.call_method, "compute_residual")
    residuals = {name: compute_residual(x) for name, x in peer_updates.items()}
    result = {"residual": compute_residual(update), "peer_residuals": residuals}
    if exact := [name for name, x in residuals.items() if x <= MAX_REFERENCE_RESIDUAL]:
        result["error"] = compute_distance(update, peer_updates[exact[0]])
    accurate = [name for name in seconds if residuals.get(name, 0) <= MAX_PEER_RESIDUAL]
    fastest = min(accurate or seconds, key=seconds.get)
    return result | {"peer": fastest, "peer_solve": seconds[fastest]}
