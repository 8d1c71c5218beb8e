"""The natural gradient of a loss that is given by its local values."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from netket_otf_sr._linalg.hardware import HardwareProfile
from netket_otf_sr._linalg.types import PyTree, Solver
from netket_otf_sr._netket.lazy_system import Gradient
from netket_otf_sr._netket.operator import QGT
from netket_otf_sr._netket.samples import create_samples, flatten_per_sample, prepare_inputs
from netket_otf_sr._netket.solve import solve_for_gradient
from netket_otf_sr._plan.request import Request


def compute_natural_gradient(
    apply_fun: Callable[[PyTree, Array], Array],
    variables: Mapping[str, PyTree],
    samples: ArrayLike,
    local_values: ArrayLike,
    *,
    diag_shift: PyTree = 1e-3,
    diag_scale: PyTree = None,
    weights: ArrayLike | None = None,
    groups: ArrayLike | None = None,
    group_count: int | None = None,
    solver: Solver = jax.scipy.sparse.linalg.cg,
    method: str = "auto",
    chunk_size: int | None = None,
    memory_limit: int | None = None,
    hardware: HardwareProfile | None = None,
) -> tuple[PyTree, Any]:
    """Solve (S + diag_shift + diag_scale·diag(S)) x = 2 Re ⟨ΔJᴴ local_values⟩.

    ΔJ is the centered derivative of log ψ by the parameters, and S = ⟨ΔJᴴ ΔJ⟩. With local energies
    the right-hand side is the energy's gradient, and x is the update of NetKet's `VMC_SR`. The
    function can be jitted and differentiated, and runs on the devices that hold `samples`.

    Args:
        apply_fun: Maps `variables` and configurations of shape (batch, sites) to log ψ of shape
            (batch,). Pass the same object at each step, since plans are cached by it.
        variables: Flax variables. The derivatives are by the entry "params".
        samples: Configurations of shape (..., sites).
        local_values: One real or complex number per sample, of shape (...) or flat.
        diag_shift: As for `QGTOnTheFly`, and likewise `diag_scale`, `weights`, `groups`, `method`,
            `chunk_size`, `memory_limit` and `hardware`.
        group_count: An upper bound on the number of groups. It is needed if `groups` is traced.
        solver: As for `nk.optimizer.SR`.

    Returns:
        `(x, info)`. x has the structure and dtypes of the parameters, and `info` is the solver's.
        Under `jit` a failed solve cannot raise or warn, so check `info.converged`.

    Example:
        >>> import netket as nk
        >>> import netket_otf_sr as otf
        >>> graph, hilbert = nk.graph.Chain(4), nk.hilbert.Spin(0.5, 4)
        >>> vstate = nk.vqs.MCState(nk.sampler.MetropolisLocal(hilbert), nk.models.RBM())
        >>> energies = vstate.local_estimators(nk.operator.Ising(hilbert, graph, h=1.0)).data
        >>> update, info = otf.compute_natural_gradient(
        ...     vstate.model.apply, vstate.variables, vstate.samples, energies
        ... )
        >>> bool(info.converged)
        True
    """
    if not (isinstance(variables, Mapping) and "params" in variables):
        raise TypeError(
            "variables must be a mapping with the entry 'params', as Flax's init gives."
        )
    configurations = jnp.asarray(samples)
    if configurations.ndim < 2 or not configurations.size:
        raise ValueError(
            f"samples must be a nonempty array of shape (..., sites), got {configurations.shape}."
        )
    values = flatten_per_sample("local_values", local_values, configurations, "biufc")
    request = Request(
        None, method, chunk_size, memory_limit, hardware, needs_diagonal=diag_scale is not None
    )
    model_state = {name: x for name, x in variables.items() if name != "params"}
    batch = create_samples(configurations, weights, groups, group_count)
    arguments = prepare_inputs(apply_fun, variables["params"], model_state, batch, request)
    operator = QGT.create(*arguments, diag_shift=diag_shift, diag_scale=diag_scale)
    return solve_for_gradient(operator, solver, Gradient(local_values=values))
