"""The quantum geometric tensor as a NetKet linear operator."""

from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import netket as nk
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from netket_otf_sr._jacobian.groups import Groups
from netket_otf_sr._jacobian.model import Inputs
from netket_otf_sr._linalg.types import PyTree, Solver
from netket_otf_sr._netket import failures, shift
from netket_otf_sr._netket.config import QGTConfig
from netket_otf_sr._netket.dense_solve import check_gram_size
from netket_otf_sr._netket.external_solve import flatten_operator
from netket_otf_sr._netket.lazy_system import Gradient, LazySystem
from netket_otf_sr._netket.solve import solve_for_gradient
from netket_otf_sr._solve import spectrum
from netket_otf_sr._tracing.cache import releasable_jit
from netket_otf_sr._tracing.internals import is_concrete


@jax.tree_util.register_dataclass
@dataclass(frozen=True, repr=False, eq=False)
class QGT(LazySystem, nk.optimizer.LinearOperator):
    """The operator S, shifts included.

    `S @ v` and `S.solve(solver, v, x0=None)` take a pytree like the parameters, or that pytree
    flattened. The latter returns `(x, info)`. `S + eps` adds to `diag_shift`.
    """

    @staticmethod
    def create(
        config: QGTConfig,
        inputs: Inputs,
        groups: Groups | None,
        *,
        diag_shift: PyTree,
        diag_scale: PyTree,
    ) -> "QGT":
        """Validate the shifts, and build the Jacobian unless the plan leaves that to the solve."""
        shifts = {"diag_shift": diag_shift, "diag_scale": diag_scale}
        shifts = shift.normalize_shifts(config.parameter_spec, **shifts)
        operator = QGT(**shifts, config=config, inputs=inputs, groups=groups)
        return operator if config.plan.estimate.defers_build else operator.build()

    @property
    def mode(self) -> str:
        """As for NetKet's Jacobian operators. Unless declared, it follows the dtype of log ψ."""
        return "imag" if self.is_imaginary else self.config.mode

    def __matmul__(self, v: PyTree) -> PyTree:
        self.parameter_spec.check_values(v)

        def multiply(operator: QGT) -> PyTree:
            operator = operator.materialize()
            return operator.config.plan.guard.run(_multiply, operator, v)

        return self.run_within_limit(multiply)

    def __add__(self, eps: PyTree) -> "QGT":
        return self.replace(diag_shift=shift.add_shifts(self.diag_shift, eps, self.parameter_spec))

    __radd__ = __add__
    __array_ufunc__ = None  # Or a NumPy number on the left of + would form the dense matrix.

    def replace(self, **changes: Any) -> "QGT":
        """Return a copy with another `diag_shift` or `diag_scale`."""
        shifts = {k: changes[k] for k in changes.keys() & {"diag_shift", "diag_scale"}}
        return replace(self, **changes | shift.normalize_shifts(self.parameter_spec, **shifts))

    def to_dense(self) -> Array:
        """Return the matrix, shift included, in the layout of NetKet's `QGTJacobianDense`."""
        return _compute_dense(self.materialize())

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.to_dense(), dtype)

    def diagonal(self) -> Array:
        """Return the real diagonal of `to_dense()`, without forming the matrix."""
        return _compute_dense_diagonal(self.materialize())

    def eigenvalues(self) -> np.ndarray:
        """Return those of `to_dense()` in ascending order, from the smaller Gram matrix."""
        self._require_mode("eigenvalues", "real", "complex", "holomorphic")
        if not is_concrete(self):
            raise TypeError("eigenvalues must be called outside jit.")
        operator, request = self.materialize(), self.config.plan.request
        operator.require_finite()
        shifts, jacobian = np.ravel(operator.to_system().shift), operator.jacobian
        if np.ptp(shifts) > 0:  # Only a uniform shift commutes with S.
            shape, remedy = 2 * shifts.shape, "Use one number as diag_shift and no diag_scale"
            failures.check_memory_limit("The shifted QGT", shape, shifts.dtype, request, remedy)
            return np.linalg.eigvalsh(operator.to_dense())
        orders = spectrum.get_parameter_order(jacobian), spectrum.get_sample_order(jacobian)
        check_gram_size(operator, min(orders))
        values = spectrum.compute_eigenvalues(jacobian, request.hardware, request.memory_limit)
        return values[:: 2 if self.mode == "holomorphic" else 1] + shifts[0]

    def rows(self) -> PyTree:
        """Return √p·ΔJ_u and √p·ΔJ_v, like the parameters with leading axes (samples, 2)."""
        return _compute_rows(self.materialize())

    def to_real_part(self) -> "QGT":
        """Return the real part of the QGT over real coordinates, which SR and TDVP use."""
        self._require_mode("to_real_part", "real", "complex", "imag")
        return replace(self, is_imaginary=False)

    def to_imag_part(self) -> "QGT":
        """Return the imaginary part of the QGT over real coordinates. It is antisymmetric."""
        self._require_mode("to_imag_part", "complex", "imag")
        return replace(self, is_imaginary=True)

    def __deepcopy__(self, memo: object) -> "QGT":
        """It is immutable, and its plan holds jaxprs, which cannot be copied."""
        return self

    def __repr__(self) -> str:
        plan = self.config.plan
        return (
            f"{'QGTJacobian' if plan.request.stores_rows else 'QGTOnTheFly'}(mode={self.mode!r}, "
            f"n_parameters={self.parameter_spec.size}, "
            f"n_samples={plan.jacobian_config.n_samples - self.config.padding}, "
            f"diag_shift={shift.format_shift(self.diag_shift)}, "
            f"diag_scale={shift.format_shift(self.diag_scale)})"
        )

    def _solve(
        self, solve_fun: Solver, y: PyTree, *, x0: PyTree = None, **options: Any
    ) -> tuple[PyTree, Any]:
        solver = jax.tree_util.Partial(solve_fun, **options) if options else solve_fun
        return solve_for_gradient(self, solver, Gradient(y), x0)

    def _require_mode(self, name: str, *modes: str) -> None:
        if self.mode not in modes:
            raise ValueError(
                f"{name} does not apply in mode {self.mode!r}. Use QGTJacobian(mode='complex')."
            )


@releasable_jit
def _multiply(operator: QGT, v: PyTree) -> PyTree:
    return operator.from_coordinates(operator.to_system()(operator.to_coordinates(v)), v)


@releasable_jit
def _compute_dense(operator: QGT) -> Array:
    return flatten_operator(operator, operator.to_system()).to_dense()


@releasable_jit
def _compute_dense_diagonal(operator: QGT) -> Array:
    return flatten_operator(operator, operator.to_system()).diagonal()


@releasable_jit
def _compute_rows(operator: QGT) -> PyTree:
    jacobian, config = operator.jacobian.with_group_means(), operator.config
    shape = len(jacobian.weights), 2, jacobian.coordinates.size
    failures.check_memory_limit("The Jacobian", shape, jacobian.weights.dtype, config.plan.request)
    rows = jacobian.map(lambda chunk: jnp.stack(chunk.compute_real_rows(), 1), jacobian.row_chunks)
    leaves = jax.vmap(jax.vmap(jacobian.coordinates.unflatten))(rows[: len(rows) - config.padding])
    return config.parameter_spec.structure.unflatten(leaves)
