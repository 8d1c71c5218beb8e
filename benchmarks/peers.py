"""The search for each workload's fastest peers, and its recorded outcome."""

import json
import statistics
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

from benchmarks.contenders import IMPLEMENTATIONS, OURS, is_netket
from benchmarks.record import write_json
from benchmarks.residual import MAX_PEER_RESIDUAL
from benchmarks.sides import Checker, PeerSide
from benchmarks.worker import CallTimeoutError, Worker, WorkerError
from benchmarks.workloads import get_workload

PEERS_PATH = Path(__file__).with_name("peers.json")
ALL_PEERS = tuple(name for name in IMPLEMENTATIONS if name != OURS)
MAX_SLOWDOWN = 1.2
"""A peer within this factor of the fastest is timed in every run."""
TIMEOUT_FACTOR, MIN_TIMEOUT, MAX_TIMEOUT = 3, 3.0, 120.0
"""A peer is stopped at this multiple of the fastest accurate time so far, within these seconds."""
MIN_SLOW_SECONDS = 10.0


@dataclass(frozen=True)
class Peers:
    names: list[str]
    is_slow: bool = False
    """The fastest takes over `MIN_SLOW_SECONDS`, so a run measures only lower bounds."""
    is_default_timed: bool = True
    """False where the update that `VMC_SR` chooses by itself takes too long for a run."""


def read_peers(path: Path = PEERS_PATH) -> dict[str, Peers]:
    return {name: Peers(**x) for name, x in json.loads(path.read_text("utf-8")).items()}


def select_peers(seconds: dict[str, float], residuals: dict[str, float]) -> Peers:
    """Select the fastest accurate peers, and the fastest of NetKet's whatever its residual."""
    ranked = sorted(seconds, key=seconds.get)
    accurate = [name for name in ranked if residuals.get(name, 0) <= MAX_PEER_RESIDUAL] or ranked
    best, netket = seconds[accurate[0]], next(filter(is_netket, ranked))
    names = [
        x for x in ranked if x == netket or (x in accurate and seconds[x] <= MAX_SLOWDOWN * best)
    ]
    return Peers(names, best >= MIN_SLOW_SECONDS, best < MIN_SLOW_SECONDS / 2)


def search_peers(name: str, candidates: tuple[str, ...] = ALL_PEERS) -> dict[str, float]:
    """Time the candidates on a workload, record the selection, and return their seconds."""
    seconds, residuals, timeout, worker = {}, {}, MAX_TIMEOUT, None
    with ExitStack() as stack:

        def start_worker(side: type) -> Worker:
            return stack.enter_context(Worker(partial(side, name), get_workload(name).environment))

        checker = start_worker(Checker)
        for peer in candidates:
            worker = worker or start_worker(PeerSide)
            checker.wait_for_result()
            try:
                update = worker.call_method("bound_update_seconds", peer, timeout)[1]
                seconds[peer] = statistics.median(worker.call_method("time_round", peer))
            except WorkerError as error:
                if isinstance(error, CallTimeoutError):
                    seconds[peer] = timeout
                worker = None
                continue
            residuals[peer] = checker.call_method("compute_residual", update)
            if residuals[peer] <= MAX_PEER_RESIDUAL:
                timeout = min(timeout, max(MIN_TIMEOUT, TIMEOUT_FACTOR * seconds[peer]))
    peers = read_peers() | {name: select_peers(seconds, residuals)}
    write_json(PEERS_PATH, {workload: asdict(x) for workload, x in peers.items()})
    return seconds
