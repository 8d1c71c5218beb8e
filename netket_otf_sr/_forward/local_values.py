"""Local values from a cheap pass, checked on every call and recomputed where they are inexact."""

from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from netket_otf_sr._forward.connections import (
    LocalSums,
    Operator,
    compute_local_sums,
)
from netket_otf_sr._forward.incremental import IncrementalPass
from netket_otf_sr._forward.passes import ForwardPass
from netket_otf_sr._forward.plan import ForwardPlan
from netket_otf_sr._forward.references import References, fetch_samples
from netket_otf_sr._linalg.types import PyTree

TOLERANCE = 1e-4
"""The bound on the root-mean-square error of the local values, over their standard deviation."""
ERROR_SAFETY_FACTOR = 2
"""Multiplies the estimated errors. The root mean square of 16 normal errors is under half of its
expectation with probability 1e-3."""
MIN_REFERENCE_COUNT = 16
SAMPLES_PER_REFERENCE = 256
"""One sample in this many, and at least `MIN_REFERENCE_COUNT`, is computed in both precisions."""
OUTLIER_FACTOR = 4
"""A sample whose own ψ has this many times the typical error is an outlier. Heuristic."""
MIN_SINGLE_SECONDS = 2e-4
"""If the model's estimated time on all samples is shorter, the check costs more than single
precision saves. On two AVX2 cores it lost 20% at 7e-5."""
MAX_HOST_FRACTION = 1 / 16
"""Up to this share of the samples is recomputed as the references are, which saves compiling a
program. Heuristic."""
MAX_CHANGE_SIZE = 6
"""The most changed sites of an incremental pass, whose code is unrolled over them. Heuristic."""


class LocalValues(NamedTuple):
    values: np.ndarray
    """Of shape (samples,)."""
    fractions: dict[ForwardPass | IncrementalPass | None, float]
    """The fraction of `values` that come from a cheap pass, by pass."""
    relative_error: float
    """The estimated root-mean-square error of `values`, over their standard deviation."""


def list_checked_passes(plan: ForwardPlan) -> list[ForwardPass | IncrementalPass]:
    """Return the cheap passes, in the order in which they are tried."""
    return plan.cheap_passes if plan.seconds >= MIN_SINGLE_SECONDS else []


@np.errstate(all="ignore")  # Values that are not finite get an infinite error estimate.
def compute_local_values(
    plan: ForwardPlan, variables: PyTree, operator: Operator, samples: Array
) -> LocalValues:
    """Return Σ_x' O(x, x') ψ(x') / ψ(x) for each x in `samples`, of shape (..., sites)."""
    sample_count, request = samples.size // samples.shape[-1], plan.request
    all_indices, part_size = np.arange(sample_count), sample_count // plan.threads.count

    def compute_sums(
        forward: ForwardPass | IncrementalPass, indices: np.ndarray, change_size: int = 0
    ) -> LocalSums:
        block_bytes = request.memory_limit // 2
        if change_size:  # Listing the configurations then takes most of the time.
            block_bytes = min(block_bytes, max(request.hardware.scratch_bytes))
        parts = np.array_split(indices.astype(np.int32), plan.threads.count)
        calls = [
            (variables, operator, samples, np.resize(x, part_size), np.int32(len(x))) for x in parts
        ]
        results = plan.threads.map(compute_local_sums, (forward, change_size, block_bytes), calls)

        def join_parts(*arrays: Array) -> np.ndarray:
            return np.concatenate(
                [np.asarray(y)[: len(x)] for x, y in zip(parts, arrays, strict=True)]
            )

        return jax.tree.map(join_parts, *results)

    def compute_exact(indices: np.ndarray) -> np.ndarray:
        sums = compute_sums(plan.full, indices)
        return np.asarray(sums.diagonal + sums.off_diagonal)

    def is_promising(values: np.ndarray) -> bool:
        """Whether a pass with these `values` at the references will meet the tolerance."""
        errors = np.nan_to_num(abs(values - exact), nan=np.inf)
        return ERROR_SAFETY_FACTOR * np.median(errors) <= TOLERANCE * exact.std()

    reference_count = max(MIN_REFERENCE_COUNT, sample_count // SAMPLES_PER_REFERENCE)
    if not (passes := list_checked_passes(plan)) or sample_count <= 2 * reference_count:
        return LocalValues(compute_exact(all_indices), {}, 0.0)
    references = np.linspace(0, sample_count - 1, reference_count).astype(int)
    rows = fetch_samples(request.shards, samples)
    model = References(plan, variables, operator, rows, reference_count)
    log_psi = model.compute_log_psi(rows)
    exact, sizes = model.compute_values(references, log_psi)
    for forward in passes:
        if isinstance(forward, IncrementalPass):
            if np.median(sizes) > MAX_CHANGE_SIZE:
                continue
            sums = compute_sums(
                forward, all_indices, int(sizes[sizes <= MAX_CHANGE_SIZE].max(initial=1))
            )
        # This pass costs enough to try it on the references first.
        elif is_promising(_correct_sums(compute_sums(forward, references), log_psi[references])[0]):
            sums = compute_sums(forward, all_indices)
        else:
            continue
        values, psi_errors = _correct_sums(sums, log_psi)
        if is_promising(values[references]):
            break
    else:
        return LocalValues(compute_exact(all_indices), {}, 0.0)

    errors = _estimate_errors(sums, psi_errors, references, abs(values[references] - exact))
    is_cheap = np.ones(sample_count, bool)
    indices = references
    while len(indices):  # A corrected value changes the standard deviation, so check again.
        values[indices], errors[indices], is_cheap[indices] = exact, 0, False
        indices = _select_inexact(values, errors)
        if len(indices) > MAX_HOST_FRACTION * sample_count:
            exact = compute_exact(indices)
        elif len(indices):
            exact, _ = model.compute_values(indices, log_psi)
    relative_error = _compute_rms(errors) / values.std() if errors.any() else 0
    return LocalValues(values, {forward: float(is_cheap.mean())}, float(relative_error))


def _correct_sums(sums: LocalSums, log_psi: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Divide by the exact ψ(x) in place of the rounded one, whose error all terms would share.

    Returns:
        The local values, and the relative errors of the rounded ψ(x) up to a common factor.
    """
    factors = np.exp(sums.log_psi - log_psi)
    # The common factor, from rounded constants, is in each ψ(x') too.
    finite = factors[np.isfinite(factors)]
    if len(finite):
        imag = 1j * np.median(finite.imag) if np.iscomplexobj(finite) else 0
        factors /= np.median(finite.real) + imag
    return np.asarray(sums.diagonal + sums.off_diagonal * factors), abs(factors - 1)


def _estimate_errors(
    sums: LocalSums, psi_errors: np.ndarray, references: np.ndarray, reference_errors: np.ndarray
) -> np.ndarray:
    """Estimate each local value's absolute error, as a relative error per term times `term_norm`.

    The relative error is the larger of two measurements: on the references' local values, and on
    ψ at all samples. An outlier's terms are assumed to share the error of its ψ.
    """
    norms = sums.term_norm[references]
    is_usable = np.isfinite(norms) & (norms > 0)
    measured = _compute_rms(reference_errors[is_usable] / norms[is_usable])
    term_error = np.maximum(measured, _compute_rms(psi_errors))
    shared_errors = np.where(psi_errors <= OUTLIER_FACTOR * term_error, 0, psi_errors)
    errors = term_error * sums.term_norm + shared_errors * abs(sums.off_diagonal)
    return np.where(np.isnan(errors), np.inf, ERROR_SAFETY_FACTOR * errors)


def _select_inexact(values: np.ndarray, errors: np.ndarray) -> np.ndarray:
    """Return the fewest indices without which `errors` meet `TOLERANCE`."""
    if np.isinf(errors).any():
        return np.flatnonzero(np.isinf(errors))
    budget = len(values) * TOLERANCE**2 * np.nan_to_num(values.var(), nan=0, posinf=0)
    order = np.argsort(errors, kind="stable")
    return order[np.cumsum(errors[order] ** 2) > budget]


def _compute_rms(x: np.ndarray) -> float:
    return np.sqrt(np.sum(x**2) / max(1, len(x)))
