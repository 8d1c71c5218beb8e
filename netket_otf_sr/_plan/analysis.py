"""What tracing a model reveals, before anything is computed."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cached_property
from math import prod

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from netket_otf_sr._jacobian.complex_analysis import find_nonzero_parts, is_complex_linear
from netket_otf_sr._jacobian.layers import ParameterUseAnalysis
from netket_otf_sr._jacobian.model import Inputs, Model, OutputStructure, U, V
from netket_otf_sr._linalg.vector import Vector, cast
from netket_otf_sr._plan.liveness import Temporaries, estimate_temporaries
from netket_otf_sr._tracing.graph import Graph
from netket_otf_sr._tracing.internals import Jaxpr, has_remat
from netket_otf_sr._tracing.separability import compute_sample_signature

TWO_ROWS = OutputStructure((U, V))
HOLOMORPHIC = OutputStructure((U,), holomorphic=True)

REMAT_PASS_COUNT = 1.5
"""The peak of a backward pass that recomputes the whole model, as a multiple of its residuals."""


@dataclass(eq=False)
class ModelAnalysis:
    """Properties of a model on inputs of given shapes. Each is traced when it is first read."""

    model: Model
    inputs: Inputs
    """Shapes and dtypes only, with one sample axis."""

    @property
    def n_samples(self) -> int:
        return self.inputs.samples.shape[0]

    @cached_property
    def forward(self) -> Graph:
        """The model on all samples. Its inputs are the parameters, the state and the samples."""
        return Graph.from_jaxpr(self._jaxpr)

    @cached_property
    def output_dtype(self) -> np.dtype:
        return self.forward.types[self.forward.outputs[0]].dtype

    @cached_property
    def mode(self) -> OutputStructure:
        """The fewest Jacobian rows per sample that provably suffice."""
        if not jnp.issubdtype(self.output_dtype, jnp.complexfloating):
            return OutputStructure((U,))

        def run_backward(inputs: Inputs, cotangent: Array) -> Vector:
            log_psi, pullback = _compute_vjp(self.model, inputs)
            return pullback(cast(cotangent, log_psi.dtype))[0]

        cotangent = jax.ShapeDtypeStruct((self.n_samples,), self.output_dtype)
        graph = Graph.trace(run_backward, self.inputs, cotangent)
        if all(map(jnp.iscomplexobj, self.inputs.parameters)) and is_complex_linear(graph):
            return HOLOMORPHIC
        return OutputStructure(
            tuple(c for c in (U, V) if any(find_nonzero_parts(graph, c))) or (U,)
        )

    @cached_property
    def activation_bytes(self) -> float:
        """The size per sample of the residuals that `jax.vjp` of the model saves."""
        return self._compute_residual_bytes(self.model)

    @cached_property
    def inlined_activation_bytes(self) -> float:
        """The same with `jax.checkpoint` ignored, as it is on the fast path."""
        if not has_remat(self._jaxpr):
            return self.activation_bytes

        def evaluate(*arguments: object) -> Array:
            return self.forward.evaluate(jax.tree.leaves(arguments), self.forward.outputs)[0]

        return self._compute_residual_bytes(evaluate)

    @cached_property
    def temporary_bytes(self) -> float:
        """The peak size per sample of the values that a vjp computes and does not save."""
        sizes = [self._temporaries.batch_bytes / self.n_samples]
        if self.parameter_uses:  # Under vmap, a loop over the samples runs all its steps at once.
            sizes.append(estimate_temporaries(self.parameter_uses.graph).batch_bytes)
        if has_remat(self._jaxpr):
            sizes.append(REMAT_PASS_COUNT * self.inlined_activation_bytes)
        return max(sizes)

    def get_vjp_bytes(self, activation_copies: float = 1) -> float:
        """Return the peak bytes per sample of a vjp that holds its residuals this many times."""
        return max(activation_copies * self.activation_bytes, self.temporary_bytes)

    @property
    def fixed_temporary_bytes(self) -> int:
        """The peak size of the values that the model computes without reading the samples."""
        return self._temporaries.fixed_bytes

    @cached_property
    def parameter_uses(self) -> ParameterUseAnalysis | None:
        """None if the model cannot be traced on a single sample."""
        graph = self._trace(1)
        return None if graph is None else ParameterUseAnalysis(graph, len(self.inputs.parameters))

    def is_separable(self, batch_size: int) -> bool:
        """Whether each sample's result and derivatives are provably the same in such a batch."""
        if self._sample_signature is None:
            return False
        graph = (
            self.parameter_uses.graph
            if batch_size == 1 and self.parameter_uses
            else self._trace(batch_size)
        )
        return graph is not None and compute_sample_signature(graph) == self._sample_signature

    def may_sum_signed_terms(self) -> bool:
        """Whether real parameters reach a complex logarithm, whose phase may be only a sign."""
        return not any(map(jnp.iscomplexobj, self.inputs.parameters)) and any(
            node.name == "log" and jnp.iscomplexobj(self.forward.types[node.outputs[0]])
            for node in self.forward.walk()
        )

    def has_same_jaxpr_structure(self, batch_size: int) -> bool:
        """Whether a batch of this size has the same primitives and scalars as the whole one."""

        def get_structure(graph: Graph) -> tuple[list[str], list[str]]:
            scalars = [str(x) for v, x in graph.constants.items() if not graph.types[v].shape]
            return [node.name for node in graph.walk()], scalars

        graph = self.forward if batch_size == self.n_samples else self._trace(batch_size)
        return graph is not None and get_structure(graph) == get_structure(self.forward)

    @cached_property
    def _jaxpr(self) -> Jaxpr:
        return jax.make_jaxpr(self.model)(*self.inputs[:3])

    @cached_property
    def _temporaries(self) -> Temporaries:
        return estimate_temporaries(self.forward)

    @cached_property
    def _sample_signature(self) -> Hashable | None:
        return compute_sample_signature(self.forward)

    def _compute_residual_bytes(self, model: Callable[..., Array]) -> float:
        """Per sample, and at least 1."""
        residuals = jax.eval_shape(lambda x: _compute_vjp(model, x)[1], self.inputs)
        return max(nbytes(residuals) - nbytes(self.inputs.parameters), 0) / self.n_samples + 1

    def _trace(self, batch_size: int) -> Graph | None:
        parameters, state, samples, _ = self.inputs
        chunk = jax.ShapeDtypeStruct((batch_size, samples.shape[1]), samples.dtype)
        try:
            return Graph.trace(self.model, parameters, state, chunk)
        except Exception:  # A model that needs a larger batch may raise anything.
            return None


def nbytes(tree: object) -> int:
    """Return the total size in bytes of a pytree of arrays or abstract values."""
    return sum(prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(tree))


def _compute_vjp(
    model: Callable[..., Array], inputs: Inputs
) -> tuple[Array, Callable[[Array], tuple[Vector]]]:
    return jax.vjp(lambda p: model(p, inputs.state, inputs.samples), inputs.parameters)
