"""An object in a process of its own, so that its timings, memory and crashes are isolated."""

import io
import multiprocessing
import os
import resource
import signal
import sys
import traceback
import warnings
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from typing import Any, Self
from unittest import mock

import jax

MAX_BYTES = 14 * 2**30
REPLY_TIMEOUT = 180.0
"""In seconds. It ends a worker that hangs."""
PRELOADED_MODULES = ["jax", "flax.linen", "optax", "numba", "scipy.sparse", "matplotlib.pyplot"]
"""Imported once, before the fork. NetKet is not among them, since it starts JAX's threads."""


class WorkerError(RuntimeError):
    """The worker raised an exception, crashed or did not reply."""


class CallTimeoutError(WorkerError):
    """A call exceeded the `timeout` of `measure.time_execution`, which ended the worker."""


class Worker:
    """Runs `factory()` in a new process, and then the methods of its result.

    Args:
        factory: A picklable function without arguments. The constructor does not wait for it.
        environment: Additional environment variables of the process.
    """

    def __init__(self, factory: Callable[[], Any], environment: Mapping[str, str] = {}) -> None:
        # A fork server keeps the environment that it started with.
        context = multiprocessing.get_context("spawn" if environment else "forkserver")
        context.set_forkserver_preload(PRELOADED_MODULES)
        self._connection, child_connection = context.Pipe()
        self._process = context.Process(
            target=_serve, args=(child_connection, factory), daemon=True
        )
        with mock.patch.dict(os.environ, environment):
            self._process.start()
        child_connection.close()
        self._pending_count = 1

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        self._process.join()
        self._connection.close()

    def submit_call(self, method: str, *arguments: Any) -> None:
        self._connection.send((method, arguments))
        self._pending_count += 1

    def wait_for_result(self) -> Any:
        """Wait for the factory and all submitted calls, and return the last call's result."""
        result = None
        while self._pending_count:
            self._pending_count -= 1
            if not self._connection.poll(REPLY_TIMEOUT):
                raise WorkerError(f"The worker did not reply within {REPLY_TIMEOUT:.0f} s.")
            try:
                result = self._connection.recv()
            except (EOFError, ConnectionError):
                self._process.join()
                code = self._process.exitcode
                error_type = CallTimeoutError if code == -signal.SIGALRM else WorkerError
                raise error_type(f"The worker ended with exit code {code}.") from None
            if isinstance(result, WorkerError):
                raise result
        return result

    def call_method(self, method: str, *arguments: Any) -> Any:
        self.submit_call(method, *arguments)
        return self.wait_for_result()


def run_isolated(function: Callable[..., Any], *arguments: Any) -> Any:
    """Return `function(*arguments)` from a new process."""
    with Worker(_FunctionRunner) as worker:
        return worker.call_method("run_function", function, *arguments)


class _FunctionRunner:
    def run_function(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return function(*arguments)


def _serve(connection: Connection, factory: Callable[[], Any]) -> None:
    if jax.default_backend() == "cpu":  # A GPU's driver maps far more than it uses.
        resource.setrlimit(resource.RLIMIT_DATA, (MAX_BYTES, MAX_BYTES))
    warnings.simplefilter("ignore")
    sys.stdout, target = io.StringIO(), None
    while True:
        try:
            if target is None:
                target, result = factory(), None
            else:
                method, arguments = connection.recv()
                result = getattr(target, method)(*arguments)
        except EOFError:
            return
        except Exception:
            result = WorkerError(traceback.format_exc(limit=-4))
        connection.send(result)
        if target is None:
            return
