"""All of NetKet that is private or undocumented. No other module names any of it."""

import copy
import inspect
from collections.abc import Callable, Iterable
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import jax
import netket as nk
import numpy as np
from flax import serialization
from jax import Array
from netket._src.nn.apply_operator.functional import make_logpsi_op_afun
from netket.optimizer.preconditioner import AbstractLinearPreconditioner
from netket.vqs.mc import kernels, kernels_packed
from netket.vqs.mc.mc_state import state as mc_state

from netket_otf_sr._linalg.types import PyTree, Solver, StateDict

if TYPE_CHECKING:
    from optax import GradientTransformation

from netket_otf_sr._netket.moving_statistics import (
    ChainSums,
    compute_statistics,
    init_sums,
    update_sums,
)

Callbacks: TypeAlias = (
    nk.callbacks.AbstractCallback | Iterable[nk.callbacks.AbstractCallback] | None
)

SAMPLE_AXIS = "S"
"""Of NetKet's mesh."""

MOMENTUM_KEY = "_preconditioner"
"""In a driver's state dict. Without this package, NetKet ignores the entry: it names a field that
NetKet does not serialize."""

timed = nk.utils.timing.timed
"""Lists a function in the report of a driver's `timeit`."""

UPDATE_KEY = "_old_updates"
"""In the state dict of `VMC_SR` and `Infidelity_SR`: the previous update, in real coordinates."""
EMA_KEY = "_loss_stats_online"
"""In the state dict of `VMC_SR`: the statistics that it logs as "Energy_ema"."""
EMA_MAX_LAG = 32
EMA_FIELDS = (
    *("_chain_count", "_chain_mean", "_chain_M2", "_cross_sum", "_m1_sum", "_m2_sum"),
    *("_pair_count", "_chain_buf", "_buf_len", "_n_samples_total"),
)
"""The attributes of `OnlineStats`, in the order of `ChainSums`."""
OPERATOR_KEY = "operator"
"""In the variables of the result of `apply_operator`."""

HAS_PERSISTENT_CALLBACKS = hasattr(nk.driver.AbstractDriver, "callbacks")
"""NetKet 3.24 added them."""

transient_field = partial(nk.utils.struct.field, pytree_node=False, serialize=False, default=None)
"""Declares an attribute of a driver that Flax does not serialize."""

split_complex_leaves = nk.jax.tree_to_real
"""Returns a tree in the layout of `UPDATE_KEY`, and the function that inverts that."""

get_sparse_matrix = nk.operator.to_sparse_cached


def get_apply_function(vstate: nk.vqs.VariationalState) -> Callable[[PyTree, Array], Array]:
    return vstate._apply_fun


def get_all_configurations(vstate: nk.vqs.FullSumState) -> Array:
    return vstate._all_states


def compute_log_values(vstate: nk.vqs.VariationalState, configurations: Array) -> Array:
    """Return log ψ, flat, for shape (..., sites). Unlike `log_value` it follows `chunk_size`."""
    arguments = get_apply_function(vstate), vstate.chunk_size, vstate.variables, configurations
    return _apply_in_chunks(*arguments)


@partial(jax.jit, static_argnums=(0, 1))
def _apply_in_chunks(
    apply_fun: Callable[[PyTree, Array], Array], chunk_size: int | None, variables: PyTree, x: Array
) -> Array:
    x = jax.lax.collapse(x, 0, -1)
    device_count = jax.sharding.get_abstract_mesh().shape.get(SAMPLE_AXIS, 1)
    is_sharded = device_count > 1 and len(x) % device_count == 0
    options = {"in_axes": (None, 0), "chunk_size": chunk_size, "axis_0_is_sharded": is_sharded}
    return nk.jax.apply_chunked(apply_fun, **options)(variables, x).ravel()


def apply_operator(
    operator: nk.operator.AbstractOperator, vstate: nk.vqs.VariationalState
) -> nk.vqs.VariationalState:
    """Return the state operator·|vstate⟩, with the variables and chains of `Infidelity_SR`'s."""
    function, variables = make_logpsi_op_afun(vstate._apply_fun, operator, vstate.variables)
    options = {"apply_fun": function, "variables": variables, "chunk_size": vstate.chunk_size}
    if isinstance(vstate, nk.vqs.FullSumState):
        return nk.vqs.FullSumState(vstate.hilbert, **options)
    result = nk.vqs.MCState(vstate.sampler, n_samples=vstate.n_samples, **options)
    result.sampler_state = vstate.sampler_state
    return result


def has_standard_kernel(vstate: nk.vqs.MCState, operator: nk.operator.AbstractOperator) -> bool:
    """Whether NetKet's local values are sums over `get_conn_padded`, with no user's overload."""
    standard = (
        kernels.local_value_kernel_jax,
        kernels.local_value_kernel_jax_chunked,
        kernels_packed.local_value_kernel_jax_packed,
    )
    if nk.vqs.get_local_kernel(vstate, operator, vstate.chunk_size) not in standard:
        return False
    samples, arguments = nk.vqs.get_local_kernel_arguments(vstate, operator)
    return samples is vstate.samples and arguments is operator


class MCStateAdapter(nk.vqs.MCState):
    """The base of a state that draws its own samples, and serializes as NetKet's does."""

    sampler_state: nk.sampler.SamplerState
    options: Any
    """The subclass's settings. States that NetKet derives from this one inherit them."""

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        handlers = mc_state.serialize_MCState, mc_state.deserialize_MCState
        serialization.register_serialization_state(cls, *handlers)

    def _replace_model(self, *arguments: Any, **keywords: Any) -> Any:
        derived = super()._replace_model(*arguments, **keywords)
        derived.options = self.options
        return derived

    def _resolve_chain_length(self, chain_length: int | None, n_samples: int | None) -> int:
        if n_samples is not None:
            return mc_state.compute_chain_length(self.sampler.n_chains, n_samples)
        return self.chain_length if chain_length is None else chain_length

    def _store_samples(self, samples: Array, sampler_state: nk.sampler.SamplerState) -> None:
        self._sampler_state_previous = self.sampler_state
        self._samples, self.sampler_state = samples, sampler_state


class ActiveRun(NamedTuple):
    """The position of a driver in its `run` loop."""

    driver: Any
    hook: str | None = None
    """The function that `run` is calling. None outside `run`."""

    @property
    def is_in_step(self) -> bool:
        """Whether the loop over steps is running."""
        return self.hook not in (None, "on_run_start", "on_run_end", "on_run_error")

    @property
    def is_pending(self) -> bool:
        """Whether the step's update is computed and not yet applied."""
        return self.hook in ("on_compute_update_end", "before_parameter_update")

    @property
    def is_applied(self) -> bool:
        """Whether the step's update is applied and not yet counted in `step_count`."""
        return self.hook == "on_step_end"

    @property
    def is_retry(self) -> bool:
        """Whether the step has been rejected, and its repetition is not yet applied."""
        return self.is_in_step and not self.is_applied and self.driver._step_attempt > 0


def get_active_run(driver: nk.driver.AbstractOptimizationDriver | None = None) -> ActiveRun:
    """Find the innermost `run` of `driver`, or of any driver if that is None, on the call stack.

    A driver does not record its position within a step, nor pass itself to its preconditioner.
    """
    frame = inspect.currentframe()
    while frame and (caller := frame.f_back):
        if caller.f_code is nk.driver.AbstractDriver.run.__code__:
            running = caller.f_locals["self"]
            if driver is None or running is driver:
                return ActiveRun(running, frame.f_code.co_name)
        frame = caller
    return ActiveRun(driver)


def extend_driver_serialization(
    serialize: Callable[[Any], StateDict], restore: Callable[[Any, StateDict], None]
) -> None:
    """Add entries to the Flax state dict of every optimization driver, existing or defined later.

    Args:
        serialize: Maps a driver to the additional entries.
        restore: Takes the restored copy of a driver, which it may modify, and the state dict.
    """
    base = nk.driver.AbstractOptimizationDriver
    serialize_fields = base._to_flax_state_dict.__func__
    restore_fields = base._from_flax_state_dict.__func__

    def to_state_dict(cls: Any, skipped: frozenset[str], driver: Any) -> StateDict:
        return serialize_fields(cls, skipped, driver) | serialize(driver)

    def from_state_dict(cls: Any, skipped: frozenset[str], driver: Any, stored: StateDict) -> Any:
        fields = {key: x for key, x in stored.items() if key != MOMENTUM_KEY}
        restored = restore_fields(cls, skipped, driver, fields)
        restore(restored, stored)
        return restored

    def register_handlers(cls: Any) -> None:
        """Repeat the registration that NetKet makes when a class is defined."""
        handlers = cls._to_flax_state_dict, cls._from_flax_state_dict
        to_dict, from_dict = (partial(x, cls._pytree__noserialize_fields) for x in handlers)
        serialization.register_serialization_state(cls, to_dict, from_dict, override=True)
        for subclass in cls.__subclasses__():
            register_handlers(subclass)

    base._to_flax_state_dict = classmethod(to_state_dict)
    base._from_flax_state_dict = classmethod(from_state_dict)
    register_handlers(base)


def mark_mutable(cls: Any) -> None:
    """Make NetKet's checkpointers, and `update_in_place`, keep the identity of its instances."""
    nk.utils.struct.Pytree.register(cls)
    cls._pytree__class_is_mutable = True


def serialize_driver(
    driver: nk.driver.AbstractOptimizationDriver, *, repeats_samples: bool, uncounted_steps: int
) -> StateDict:
    """Return the driver's state dict, without its preconditioner.

    Args:
        driver: Any driver.
        repeats_samples: Whether to store the sampler as it was before the current samples.
        uncounted_steps: Added to the step count.
    """
    stored = serialization.to_state_dict(driver)
    stored.pop(MOMENTUM_KEY, None)
    stored["_step_count"] += uncounted_steps
    if not repeats_samples:
        skip_current_samples(stored["state"], driver.state)
    return stored


def skip_current_samples(stored: StateDict, vstate: nk.vqs.VariationalState) -> None:
    """Modify the state dict of `vstate`, which would draw its current samples again, not to."""
    if "sampler_state" in stored:
        stored["sampler_state"] = serialization.to_state_dict(vstate.sampler_state)


def deserialize_driver(
    driver: nk.driver.AbstractOptimizationDriver, stored: StateDict
) -> nk.driver.AbstractOptimizationDriver:
    """Return a restored copy of `driver`. NetKet 3.23 has no persistent callbacks to restore."""
    stored = {key: x for key, x in stored.items() if key != "_callbacks" or hasattr(driver, key)}
    return serialization.from_state_dict(driver, stored)


def deserialize_preconditioner(preconditioner: Any, stored: StateDict, parameters: PyTree) -> Any:
    """Return a restored copy. NetKet's own keep their settings, and get their last solution."""
    if isinstance(preconditioner, AbstractLinearPreconditioner):
        preconditioner = copy.copy(preconditioner)
        preconditioner.x0 = None if stored["x0"] is None else parameters
        stored = stored | {"solver_restart": preconditioner.solver_restart}
    return serialization.from_state_dict(preconditioner, stored)


def update_in_place(target: Any, restored: Any) -> Any:
    """Return `restored`, or else `target` with its contents if users may hold `target`.

    That applies to drivers, variational states, preconditioners and persistent callbacks.
    """
    if target is restored or type(target) is not type(restored):
        return restored
    if type(target) is tuple and len(target) == len(restored):
        return tuple(map(update_in_place, target, restored))
    is_mutable = getattr(target, "_pytree__class_is_mutable", False)
    if not (is_mutable or isinstance(target, nk.vqs.VariationalState)):
        return restored
    fields = vars(target)
    fields.update({key: update_in_place(fields.get(key), x) for key, x in vars(restored).items()})
    return target


class DriverAdapter(nk.driver.AbstractOptimizationDriver):
    """A base class that precedes NetKet's `VMC_SR` or `Infidelity_SR`, and replaces its `__init__`.

    Subclasses define `_get_log_entries()`, and `_save_entries(stored)` and `_load_entries(stored)`.
    The first of those two modifies the state dict that NetKet has made. The second returns the
    one that NetKet is to restore, and a function that completes the restored copy of the driver.
    """

    if not HAS_PERSISTENT_CALLBACKS:
        _callbacks: tuple[nk.callbacks.AbstractCallback, ...] = transient_field()

        @property
        def callbacks(self) -> tuple[nk.callbacks.AbstractCallback, ...]:
            """The callbacks that every run calls, and whose state is serialized."""
            return self._callbacks

        def _default_callbacks(self, callbacks: Iterable[Any], **options: Any) -> Any:
            return super()._default_callbacks((*self._callbacks, *callbacks), **options)

    def __init__(
        self,
        vstate: nk.vqs.VariationalState,
        optimizer: "GradientTransformation",
        loss_name: str,
        callbacks: Callbacks,
        use_ntk: bool,
        on_the_fly: bool,
    ) -> None:
        initialize = partial(nk.driver.AbstractOptimizationDriver.__init__, self, vstate, optimizer)
        if HAS_PERSISTENT_CALLBACKS:
            initialize(loss_name, callbacks=callbacks)
        else:
            initialize(loss_name)
            is_single = not isinstance(callbacks, Iterable | None)
            self._callbacks = (callbacks,) if is_single else tuple(callbacks or ())
            _serialize_callbacks(self._callbacks)
        self._use_ntk, self._on_the_fly = use_ntk, on_the_fly

    @property
    def linear_solver(self) -> Solver:
        """The argument of that name."""
        return self._linear_solver

    @linear_solver.setter
    def linear_solver(self, solver: Solver) -> None:
        self._linear_solver = solver

    def _log_additional_data(self, log: dict[str, Any]) -> None:
        nk.driver.AbstractOptimizationDriver._log_additional_data(self, log)
        log.update(self._get_log_entries())

    @classmethod
    def _to_flax_state_dict(cls, skipped: frozenset[str], driver: Any) -> StateDict:
        stored = super()._to_flax_state_dict(skipped, driver)
        if not HAS_PERSISTENT_CALLBACKS and (states := _serialize_callbacks(driver._callbacks)):
            stored["_callbacks"] = states
        driver._save_entries(stored)
        return jax.tree.map(_replicate_across_processes, stored)

    @classmethod
    def _from_flax_state_dict(cls, skipped: frozenset[str], driver: Any, stored: StateDict) -> Any:
        fields, complete = driver._load_entries(stored)
        restored = super()._from_flax_state_dict(skipped, driver, fields)
        if not HAS_PERSISTENT_CALLBACKS:
            states = stored.get("_callbacks", {})
            restored._callbacks = tuple(
                serialization.from_state_dict(x, states.get(type(x).__name__, {}))
                for x in driver._callbacks
            )
        complete(restored)
        return restored


def _replicate_across_processes(x: Any) -> Any:
    is_readable = not isinstance(x, Array) or x.is_fully_addressable or x.is_fully_replicated
    return x if is_readable else jax.device_put(x, x.sharding.update(spec=jax.P()))


def _serialize_callbacks(callbacks: tuple[nk.callbacks.AbstractCallback, ...]) -> StateDict:
    """Return the states that are not empty, by class name, as NetKet 3.24 stores them."""
    if not all(isinstance(x, nk.callbacks.AbstractCallback) for x in callbacks):
        raise TypeError("callbacks must be instances of AbstractCallback. Pass functions to run.")
    states = [(type(x).__name__, y) for x in callbacks if (y := serialization.to_state_dict(x))]
    if len(dict(states)) < len(states):
        raise ValueError("callbacks that have serialized state must have distinct class names.")
    return dict(states)


def get_hamiltonian(driver: nk.driver.VMC_SR) -> nk.operator.AbstractOperator:
    return driver._ham


def set_hamiltonian(driver: nk.driver.VMC_SR, hamiltonian: nk.operator.AbstractOperator) -> None:
    driver._ham = hamiltonian


class HostOnlineStats(nk.stats.OnlineStats):
    """NetKet's moving statistics, held and evaluated in NumPy."""

    def __init__(self, sums: ChainSums, decay: float) -> None:
        self.max_lag, self._decay = sums.buffer.shape[1], decay
        for name, array in zip(EMA_FIELDS, sums, strict=True):
            setattr(self, name, array)

    def get_stats(self) -> nk.stats.Stats:
        return compute_statistics(_get_chain_sums(self)) or super().get_stats()


def _get_chain_sums(ema: nk.stats.OnlineStats) -> ChainSums:
    return ChainSums._make(np.asarray(getattr(ema, name)) for name in EMA_FIELDS)


def get_ema(driver: nk.driver.VMC_SR) -> nk.stats.OnlineStats | None:
    return getattr(driver, EMA_KEY)


def set_ema(driver: nk.driver.VMC_SR, ema: nk.stats.OnlineStats | None) -> None:
    setattr(driver, EMA_KEY, ema)


def create_ema(driver: nk.driver.VMC_SR) -> nk.stats.OnlineStats | None:
    """Return the moving statistics of no steps, or None if the state needs none."""
    if (decay := driver._mcmc_convergence_diagnostics_ema_decay) is None:
        return None
    vstate = driver.state
    sample = jax.ShapeDtypeStruct((1, vstate.hilbert.size), vstate.sampler.dtype)
    log_psi = jax.eval_shape(get_apply_function(vstate), vstate.variables, sample)
    dtype = jax.numpy.result_type(driver._ham.dtype, log_psi.dtype)
    return HostOnlineStats(init_sums(vstate.sampler.n_chains, dtype, EMA_MAX_LAG), decay)


def advance_ema(driver: nk.driver.VMC_SR, series: Array) -> nk.stats.OnlineStats | None:
    """Return the driver's moving statistics with `series`, of shape (chains, length), added.

    They restart if the number of chains or their length has changed.
    """
    if (decay := driver._mcmc_convergence_diagnostics_ema_decay) is None:
        return None
    ema, values = get_ema(driver), np.atleast_2d(_replicate_across_processes(series))
    if (
        ema is not None
        and ema.n_chains == len(values)
        and abs(float(ema._decay) - decay) < 1e-6
        and ema.n_samples
    ):
        sums = _get_chain_sums(ema)
    else:
        sums = init_sums(len(values), values.dtype, EMA_MAX_LAG)
    return HostOnlineStats(update_sums(sums, values, decay), decay)
