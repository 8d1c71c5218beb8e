"""A Monte Carlo state that samples and computes local values with the fast forward passes."""

import copy
import time
from typing import Any

import jax
import jax.numpy as jnp
import netket as nk
import numpy as np
from jax import Array

from netket_otf_sr._forward.local_values import compute_local_values
from netket_otf_sr._forward.sampling import Chains, Schedule, sample_chains
from netket_otf_sr._linalg.hardware import HardwareProfile
from netket_otf_sr._linalg.shards import SINGLE
from netket_otf_sr._netket.config import commit_arrays, resolve_request
from netket_otf_sr._netket.estimators import register_estimators
from netket_otf_sr._netket.forward import (
    ForwardOptions,
    plan_local_values,
    plan_sampling,
    summarize_passes,
)
from netket_otf_sr._netket.internals import MCStateAdapter, has_standard_kernel, timed
from netket_otf_sr._plan.request import Request
from netket_otf_sr._tracing.internals import is_concrete


class MCState(MCStateAdapter):
    """An `nk.vqs.MCState` that derives faster forward passes from the model.

    Samples follow the model's own distribution. The estimated root-mean-square error of the local
    values is under 1e-4 of their standard deviation. `log_value`, `to_array`, gradients and the QGT
    use the model as it is, and so does whatever the fast passes do not cover.

    Args:
        *arguments: Those of `nk.vqs.MCState`.
        precision: "auto" uses single precision where checks allow it. "full" keeps the model's.
        memory_limit: Bounds the chunks, in bytes per device. The default is half of its memory.
        hardware: Sets the chunk size and the rewrites. The default suits JAX's backend.
        **keywords: Those of `nk.vqs.MCState`. `chunk_size` is an upper bound here.

    Attributes:
        forward_info: Figures of the latest sampling and local values, as `log_forward` lists them.

    Example:
        >>> import netket as nk
        >>> import netket_otf_sr as otf
        >>> hilbert = nk.hilbert.Spin(0.5, 4)
        >>> vstate = otf.MCState(nk.sampler.MetropolisLocal(hilbert), nk.models.RBM(), n_samples=64)
        >>> vstate.local_estimators(nk.operator.IsingJax(hilbert, nk.graph.Chain(4), h=1.0)).shape
        (16, 4)
    """

    def __init__(
        self,
        *arguments: Any,
        precision: str = "auto",
        memory_limit: float | None = None,
        hardware: HardwareProfile | None = None,
        **keywords: Any,
    ) -> None:
        self._configure(ForwardOptions(precision, memory_limit, hardware))
        super().__init__(*arguments, **keywords)

    @classmethod
    def from_state(
        cls,
        vstate: nk.vqs.MCState,
        *,
        precision: str = "auto",
        memory_limit: float | None = None,
        hardware: HardwareProfile | None = None,
    ) -> "MCState":
        """Return a copy of `vstate` with its model, variables, chains and current samples.

        Args:
            vstate: An `nk.vqs.MCState` or an `otf.MCState`. It is not modified.
            precision: As in the constructor.
            memory_limit: As in the constructor.
            hardware: As in the constructor.

        Example:
            >>> import netket as nk
            >>> import netket_otf_sr as otf
            >>> sampler = nk.sampler.MetropolisLocal(nk.hilbert.Spin(0.5, 4))
            >>> otf.MCState.from_state(nk.vqs.MCState(sampler, nk.models.RBM())).n_parameters
            24
        """
        if type(vstate) not in (nk.vqs.MCState, MCState, cls):
            raise TypeError(
                f"from_state needs an nk.vqs.MCState, and would drop the methods of a subclass. "
                f"Got {type(vstate).__name__}."
            )
        converted = copy.copy(vstate)
        converted.__class__ = cls
        converted._configure(ForwardOptions(precision, memory_limit, hardware))
        return converted

    @timed
    def sample(
        self,
        *,
        chain_length: int | None = None,
        n_samples: int | None = None,
        n_discard_per_chain: int | None = None,
    ) -> Array:
        """Draw and store samples of shape (chains, chain_length, sites), as NetKet's state does."""
        start_time = time.perf_counter()
        is_valid = (chain_length is None or n_samples is None) and chain_length != 0
        if not (is_valid and (sampling := plan_sampling(self))):
            lengths = {"chain_length": chain_length, "n_samples": n_samples}
            samples = super().sample(**lengths, n_discard_per_chain=n_discard_per_chain)
            return self._record("sampling", samples, start_time, **summarize_passes({}))
        (plan, variables, replicated), proposal = sampling
        sampler = self.sampler
        zero = np.zeros((), plan.full.dtype)  # `sample_chains` evaluates the model.
        state = sampler.replace(chunk_size=None).reset(_fill_batch, zero, self.sampler_state)
        count = self.n_discard_per_chain if n_discard_per_chain is None else n_discard_per_chain
        length = self._resolve_chain_length(chain_length, n_samples)
        schedule = Schedule(sampler.sweep_size, max(0, count), length)
        power, key = commit_arrays((sampler.machine_pow, state.rng), replicated)
        chains = Chains(state.σ, state.log_prob, state.n_accepted_proc)
        chains = commit_arrays(chains, plan.request.shards.sharding or replicated)
        samples, chains, key, fractions = sample_chains(
            plan, schedule, variables, proposal, power, key, chains
        )
        step_count = schedule.sweep_count * schedule.sweep_size * sampler.n_chains
        state = state.replace(
            σ=chains.configurations,
            log_prob=chains.log_density,
            rng=key,
            n_accepted_proc=chains.accepted_counts,
            n_steps_proc=state.n_steps_proc + step_count,
        )
        self._store_samples(samples, state)
        return self._record("sampling", samples, start_time, **summarize_passes(fractions))

    def _configure(self, options: ForwardOptions) -> None:
        if options.precision not in ("auto", "full"):
            raise ValueError(f"precision must be 'auto' or 'full', got {options.precision!r}.")
        limit = 1 if options.memory_limit is None else options.memory_limit
        resolve_request(Request(memory_limit=limit, hardware=options.hardware), SINGLE, None)
        self.options = options
        self.forward_info: dict[str, dict[str, float]] = {}

    def _record(self, part: str, result: Array, start_time: float, **figures: float) -> Array:
        """Wait for `result`, and store the time since `start_time` and `figures` under `part`."""
        jax.block_until_ready(result)
        figures["seconds"] = time.perf_counter() - start_time
        self.forward_info = self.forward_info | {part: figures}  # Copies of a state share the old.
        return result

    def _compute_local_values(self, operator: nk.operator.AbstractOperator) -> Array | None:
        """Return None if NetKet must compute the local values."""
        self.forward_info = {k: x for k, x in self.forward_info.items() if k != "local_values"}
        if not (has_standard_kernel(self, operator) and is_concrete(operator)):
            return None
        samples, start_time = self.samples, time.perf_counter()
        connection_count = operator.max_conn_size
        if not connection_count or (model := plan_local_values(self, connection_count)) is None:
            return None
        result = compute_local_values(model.plan, model.variables, operator, samples)
        values = result.values.reshape(samples.shape[:-1])
        if (sharding := model.plan.request.shards.sharding) is None:
            data = jax.device_put(values, model.replicated)
        else:
            data = jax.make_array_from_callback(values.shape, sharding, values.__getitem__)
        figures = summarize_passes(result.fractions) | {"error": result.relative_error}
        return self._record("local_values", data, start_time, **figures)


register_estimators(MCState, MCState._compute_local_values)


def _fill_batch(value: Array, configurations: Array) -> Array:
    return jnp.full(len(configurations), value)


def log_forward(step: int, log: dict[str, Any], driver: nk.driver.AbstractDriver) -> bool:
    """A callback for a driver's `run`. It logs the step's forward passes under "Forward".

    "sampling" and "local_values" each have `seconds`, `single_fraction` and `incremental_fraction`:
    the shares of the sweeps or samples that used single precision and incremental evaluation.
    "local_values" adds `error`, the estimated root-mean-square error over the standard deviation,
    and is absent if NetKet computed them.

    Example:
        >>> import netket as nk
        >>> import netket_otf_sr as otf
        >>> hilbert, log = nk.hilbert.Spin(0.5, 4), nk.logging.RuntimeLog()
        >>> vstate = otf.MCState(nk.sampler.MetropolisLocal(hilbert), nk.models.RBM(), n_samples=64)
        >>> hamiltonian = nk.operator.IsingJax(hilbert, nk.graph.Chain(4), h=1.0)
        >>> driver = nk.driver.VMC(hamiltonian, nk.optimizer.Sgd(0.01), variational_state=vstate)
        >>> _ = driver.run(1, out=log, callback=otf.log_forward, show_progress=False)
        >>> sorted(log.data["Forward"]["sampling"])
        ['incremental_fraction', 'seconds', 'single_fraction']
    """
    if not isinstance(driver.state, MCState):
        raise TypeError(
            f"log_forward needs a driver with an otf.MCState, got {type(driver.state).__name__}."
        )
    log["Forward"] = copy.deepcopy(driver.state.forward_info)
    return True
