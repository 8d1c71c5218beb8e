"""The operator's two constructors. They differ only in how the Jacobian is stored."""

from collections.abc import Callable
from functools import partial
from typing import Any

import netket as nk

from netket_otf_sr._linalg.hardware import HardwareProfile
from netket_otf_sr._linalg.types import PyTree
from netket_otf_sr._netket.operator import QGT
from netket_otf_sr._netket.state import PerSample, extract_inputs
from netket_otf_sr._plan.request import Request


def QGTOnTheFly(
    vstate: nk.vqs.VariationalState | None = None,
    *,
    diag_shift: PyTree = 0.0,
    diag_scale: PyTree = None,
    weights: PerSample = None,
    groups: PerSample = None,
    holomorphic: bool | None = None,
    method: str = "auto",
    chunk_size: int | None = None,
    memory_limit: int | None = None,
    centered: bool = True,
    hardware: HardwareProfile | None = None,
) -> Any:
    """The operator S + diag_shift + diag_scale·diag(S), where S is the state's QGT.

    S = ⟨ΔJᴴ ΔJ⟩, with J the derivative of log ψ by the parameters and ΔJ = J − ⟨J⟩. It is exact
    for any model and dtype. Use it as ``nk.optimizer.SR(qgt=QGTOnTheFly, diag_shift=1e-3)``.

    Args:
        vstate: The variational state. Without one, the result is a factory that takes a state.
        diag_shift: A number, or a tree with a number or an array for each parameter.
        diag_scale: The multiple of S's own diagonal to add.
        weights: One non-negative importance weight per sample, with the shape of the samples
            without their last axis, or flat. They are normalized, and multiply the probabilities of
            a `FullSumState`. A function of the state that returns them is accepted too.
        groups: One integer label from 0 per sample, given as `weights` are. ⟨J⟩ is then the mean
            within the sample's group. Defaults to the replicas of a netket-foundation state.
        holomorphic: True selects the complex layout of `to_dense`, and is checked. Products and
            solves are the same without it.
        method: "auto" takes the plan that should be fastest. "cg", "single_cg", "sample_space"
            and "parameter_space" force one way to solve, and "general" forces CG on plain
            autodiff. All give the same result.
        chunk_size: The maximum number of samples per device that are differentiated at once.
            Defaults to the state's.
        memory_limit: The maximum number of bytes that construction and solve allocate per device.
            Defaults to half of the device's or container's memory.
        centered: Whether to subtract the precomputed mean rows ⟨J_u*⟩ and ⟨J_v*⟩, or to average
            inside each product. Either way both sides are centered.
        hardware: The rates and sizes that rank the plans. Defaults to the backend's built-in ones.

    Returns:
        A `nk.optimizer.LinearOperator` with `@`, `solve`, `to_dense`, `diagonal`, `eigenvalues`
        and `rows`.

    Example:
        >>> import netket as nk
        >>> import netket_otf_sr as otf
        >>> sampler = nk.sampler.MetropolisLocal(nk.hilbert.Spin(0.5, 4))
        >>> vstate = nk.vqs.MCState(sampler, nk.models.RBM(), n_samples=64)
        >>> otf.QGTOnTheFly(vstate, diag_shift=1e-3).to_dense().shape
        (24, 24)
    """
    if vstate is None:
        return _create_factory(QGTOnTheFly, locals())
    mode = "holomorphic" if holomorphic else None
    request = Request(mode, method, chunk_size, memory_limit, hardware, centered)
    request = request._replace(needs_diagonal=diag_scale is not None)
    arguments = extract_inputs(vstate, request, weights, groups)
    return QGT.create(*arguments, diag_shift=diag_shift, diag_scale=diag_scale)


def QGTJacobian(
    vstate: nk.vqs.VariationalState | None = None,
    *,
    diag_shift: PyTree = 0.0,
    diag_scale: PyTree = None,
    weights: PerSample = None,
    groups: PerSample = None,
    mode: str | None = None,
    holomorphic: bool | None = None,
    method: str = "auto",
    chunk_size: int | None = None,
    memory_limit: int | None = None,
    hardware: HardwareProfile | None = None,
) -> Any:
    """The operator of `QGTOnTheFly`, with the rows J_u and J_v stored for each sample.

    Args:
        mode: As for NetKet's Jacobian operators. "complex" is exact for any model. "holomorphic"
            means `holomorphic=True`. "real" drops the phase of ψ. "imag" gives the imaginary part
            of the QGT, ⟨ΔJ_uᵀ ΔJ_v − ΔJ_vᵀ ΔJ_u⟩ over real coordinates, plus the shift.

    The other arguments are those of `QGTOnTheFly`.

    Returns:
        The same `nk.optimizer.LinearOperator`, or a factory if `vstate` is None.

    Example:
        >>> import netket as nk
        >>> import netket_otf_sr as otf
        >>> sampler = nk.sampler.MetropolisLocal(nk.hilbert.Spin(0.5, 4))
        >>> vstate = nk.vqs.MCState(sampler, nk.models.RBM(), n_samples=64)
        >>> otf.QGTJacobian(vstate).rows()["Dense"]["kernel"].shape
        (64, 2, 4, 4)
    """
    if vstate is None:
        return _create_factory(QGTJacobian, locals())
    mode = _resolve_mode(mode, holomorphic)
    request = Request(mode, method, chunk_size, memory_limit, hardware, stores_rows=True)
    request = request._replace(needs_diagonal=diag_scale is not None)
    arguments = extract_inputs(vstate, request, weights, groups)
    operator = QGT.create(*arguments, diag_shift=diag_shift, diag_scale=diag_scale)
    return operator.to_imag_part() if mode == "imag" else operator


def _create_factory(constructor: Callable[..., Any], arguments: dict[str, Any]) -> partial:
    """NetKet's SR warns about a factory that holds a shift, so it holds no default."""
    defaults = constructor.__kwdefaults__ or {}
    given = {k: arguments[k] for k, default in defaults.items() if arguments[k] is not default}
    return partial(constructor, **given)


def _resolve_mode(mode: object, holomorphic: bool | None) -> str | None:
    if mode is None or mode == "auto":
        return "holomorphic" if holomorphic else None
    mode = str(mode)  # NetKet's own modes are objects.
    if mode not in ("real", "complex", "holomorphic", "imag"):
        raise ValueError(f"mode must be real, complex, holomorphic or imag, got {mode!r}.")
    if holomorphic is not None and holomorphic != (mode == "holomorphic"):
        raise ValueError(f"mode={mode!r} contradicts holomorphic={holomorphic}. Give only one.")
    return mode
