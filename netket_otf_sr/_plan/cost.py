"""Predicts time, and peak memory per device, from the shapes of a Jacobian's blocks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from math import inf
from typing import Any

import jax
import numpy as np

from netket_otf_sr._gram import Cost, Gram, JacobianShapes
from netket_otf_sr._gram.dense import DenseGram
from netket_otf_sr._gram.rows import group_coupled_cotangents
from netket_otf_sr._gram.tiled import TiledGram
from netket_otf_sr._jacobian.blocks.factored import Factored
from netket_otf_sr._jacobian.build import JacobianConfig
from netket_otf_sr._linalg.chunks import Chunks
from netket_otf_sr._plan.analysis import nbytes
from netket_otf_sr._plan.graph_cost import estimate_graph_cost
from netket_otf_sr._plan.request import Request
from netket_otf_sr._plan.sizes import Sizes, count_entries, count_product_fma
from netket_otf_sr._solve.stage import Method, Stage

OPERATIONS_PER_BLOCK = 5
"""The operations that a block adds to one product. Heuristic."""
TYPICAL_ITERATIONS = 300
"""The iteration count of CG without a factor, on the benchmark's trained states."""
PRECONDITIONED_ITERATIONS = 4
"""That count with a float32 factor."""
MIN_CG_BUDGET = 70
"""CG is not worth trying if a factor costs fewer iterations than this."""
MIN_FACTOR_BUDGET = 16
"""A float32 factor may take this many iterations, however cheap a float64 one is."""
REORTHOGONALIZATION_COUNTS = 256, 128
"""How many residuals CG may keep. With fewer it saves no iterations on a wide network."""
MAX_REORTHOGONALIZATION_COST = 0.15
"""As a fraction of a product's time."""
WORK_VECTOR_COUNT = 14
"""The parameter-sized arrays that a solve holds at once."""
MEMORY_SAFETY_FACTOR = 1.1
"""For the arrays that are not counted, and the allocator's own waste."""
RECOMPUTING_PRODUCT_COUNT = 3
"""Of the products in a solve, this many have temporaries that XLA does not overlay."""
GROUP_COPY_COUNT = 3
"""Sample-space vectors per group and cotangent: the null vector, its substitution and the basis."""

FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)


@dataclass(frozen=True)
class Estimate:
    stages: tuple[Stage, ...]
    seconds: float
    stage_bytes: float
    """The largest allocation of any stage."""
    peak_bytes: int
    defers_build: bool
    """Whether the program that solves also builds the Jacobian."""


@dataclass(frozen=True)
class CostModel:
    """Estimates time and memory for one `JacobianConfig`."""

    sizes: Sizes
    config: JacobianConfig
    request: Request
    modulus_model: "CostModel | None" = None
    """The model for the stages before plain CG, if they omit the phase."""

    def list_estimates(self) -> Iterator[Estimate]:
        """Yield an estimate for each sequence of stages that applies."""
        count = self._reorthogonalization_count
        for estimate in self._list_estimates():
            yield estimate
            if count and estimate.stages[0].gram is None:
                # What it saves depends on the spectrum, so it only breaks ties.
                extra = int(MEMORY_SAFETY_FACTOR * self.sizes.itemsize * count * self.column_count)
                stages = (replace(x, reorthogonalization_count=count) for x in estimate.stages)
                seconds, peak_bytes = 0.999 * estimate.seconds, estimate.peak_bytes + extra
                yield replace(
                    estimate, stages=tuple(stages), seconds=seconds, peak_bytes=peak_bytes
                )

    def add_float64_stage(self, estimate: Estimate) -> Estimate:
        """Follow the stage that has a factor by CG with a float64 one, if that fits in memory."""
        if not (any(x.gram for x in estimate.stages) and jax.config.read("jax_enable_x64")):
            return estimate
        *earlier, stage, last = estimate.stages
        inner, template = self.modulus_model or self, Stage(modulus_only=stage.modulus_only)
        product_seconds = self._estimate_product_seconds(self.sizes.itemsize, self.config.held)
        options = []
        for fallback, cost in inner._list_factor_stages(template, FLOAT64, estimate.stage_bytes):
            budget = max(MIN_FACTOR_BUDGET, cost.seconds / product_seconds)
            stages = *earlier, replace(stage, iteration_budget=budget), fallback, last
            extra = MEMORY_SAFETY_FACTOR * max(0, cost.peak_bytes - estimate.stage_bytes)
            if (peak_bytes := estimate.peak_bytes + int(extra)) <= self.request.memory_limit:
                options.append(
                    (cost.seconds, replace(estimate, stages=stages, peak_bytes=peak_bytes))
                )
        return min(options, key=lambda option: option[0], default=(0, estimate))[1]

    def _list_estimates(self) -> Iterator[Estimate]:
        config, sizes, inner = self.config, self.sizes, self.modulus_model or self
        forced = self.request.forced_method
        for copy in (False,) if config.held or sizes.general else (False, True):
            template = Stage(uses_float32_copy=copy, modulus_only=inner is not self)
            cg_stage = replace(template, method=Method.SINGLE_CG)
            held, copy_bytes = config.held or copy, self._float32_bytes if copy else 0
            exact = self._estimate_product_seconds(sizes.itemsize, held)
            single = inner._estimate_product_seconds(4, held)
            cg_bytes = self._float32_bytes if config.held and sizes.itemsize > 4 else copy_bytes
            if forced in (None, Method.CG) and not copy:
                yield self._create_estimate((), TYPICAL_ITERATIONS * exact, 0)
            if forced is Method.SINGLE_CG or (forced is None and (single < exact or copy)):
                yield self._create_estimate((cg_stage,), TYPICAL_ITERATIONS * single, cg_bytes)
            limit = self.request.memory_limit - self.request.hardware.blas_workspace_bytes
            available = limit / MEMORY_SAFETY_FACTOR - self._held_bytes - self._working_bytes
            list_stages = partial(inner._list_factor_stages, template)
            options = [*list_stages(FLOAT32, available - copy_bytes)]
            if jax.config.read("jax_enable_x64") and not copy:
                options += [
                    (replace(stage, is_direct=True), cost)
                    for stage, cost in list_stages(FLOAT64, available)
                    if isinstance(stage.gram, DenseGram)
                ]
            for stage, cost in options:
                iterations = 1 if stage.is_direct else PRECONDITIONED_ITERATIONS
                products = iterations + 1 + (stage.method is Method.SAMPLE_SPACE)
                seconds = cost.seconds + iterations * cost.solve_seconds + products * exact
                yield self._create_estimate((stage,), seconds, copy_bytes + cost.peak_bytes)
                if forced is None and held and (budget := seconds / single) >= MIN_CG_BUDGET:
                    # Rank "float32 CG, then the factor" just ahead of either alone: it normally
                    # costs the cheaper of the two, and bounds the time for an ill-conditioned S.
                    expected = 0.99 * min(seconds, TYPICAL_ITERATIONS * single + 1e-4 * seconds)
                    stages = replace(cg_stage, iteration_budget=budget), stage
                    stage_bytes = max(cg_bytes, copy_bytes + cost.peak_bytes)
                    yield self._create_estimate(stages, expected, stage_bytes)

    def _create_estimate(
        self, stages: tuple[Stage, ...], seconds: float, stage_bytes: float
    ) -> Estimate:
        """Add the Jacobian's cost to that of `stages`, and append plain CG to them."""
        hardware, first = self.request.hardware, (*stages, Stage())[0]
        passes = 1 if self.config.held else 3 + first.uses_float32_copy
        seconds += passes * self._backward_seconds
        seconds += hardware.allocation_seconds_per_byte * self._held_bytes
        defers_build = seconds < hardware.max_fused_seconds and not self.request.stores_rows
        defers_build &= first.method is not Method.SINGLE_CG
        # NetKet keeps the previous operator, and any Jacobian in it, while it builds the next.
        copies = 1 if defers_build and hardware.max_fused_seconds == inf else 2
        diagonal_bytes = self.sizes.itemsize / 2 * self._get_row_scratch_bytes(False)
        build_bytes = max(self._backward_bytes, diagonal_bytes * self.request.needs_diagonal)
        peak = max(copies * self._held_bytes + build_bytes, self._held_bytes + stage_bytes)
        peak_bytes = int(MEMORY_SAFETY_FACTOR * (peak + self._working_bytes))
        peak_bytes += hardware.blas_workspace_bytes
        return Estimate((*stages, Stage()), seconds, stage_bytes, peak_bytes, defers_build)

    def _list_factor_stages(
        self, template: Stage, dtype: np.dtype, available_bytes: float
    ) -> Iterator[tuple[Stage, Cost]]:
        """Yield a stage per space with the dense Gram matrix if it fits, and else tiled ones."""
        if not self.config.separable:
            return
        hardware, is_exact = self.request.hardware, dtype == FLOAT64
        shapes = self._get_shapes(template.uses_float32_copy, dtype.itemsize)
        cotangent_count = len(group_coupled_cotangents(shapes.blocks, shapes.cotangent_indices)[0])
        orders = {
            Method.SAMPLE_SPACE: cotangent_count * shapes.sample_count,
            Method.PARAMETER_SPACE: self.column_count // shapes.plane_count,
        }
        for method, order in orders.items():
            if self.request.forced_method not in (None, method):
                continue
            grams: list[Gram] = [
                TiledGram(hardware, dtype, is_exact, x) for x in hardware.tile_sizes
            ]
            if shapes.shards.count == 1 and order <= hardware.max_dense_order:
                grams.insert(0, DenseGram(hardware, dtype, is_exact))
            for gram in grams:
                if method is Method.SAMPLE_SPACE:
                    gram, cost = gram.plan_sample_matrix(shapes, available_bytes)
                else:
                    cost = gram.estimate_parameter_cost(shapes)
                    product_seconds = self._estimate_product_seconds(
                        self.sizes.itemsize, self.config.held
                    )
                    cost = cost._replace(
                        seconds=cost.seconds + self.request.group_count * product_seconds / 2,
                        peak_bytes=cost.peak_bytes + self._group_mean_bytes,
                    )
                yield replace(template, method=method, gram=gram), cost
                if isinstance(gram, DenseGram) and cost.peak_bytes <= available_bytes:
                    break

    def _get_shapes(self, is_copied: bool, itemsize: int) -> JacobianShapes:
        sizes, sample_count = self.sizes, self.config.n_samples
        return JacobianShapes(
            blocks=sizes.blocks,
            cotangent_indices=sizes.cotangent_indices,
            plane_count=1 + sizes.mode.holomorphic,
            sample_count=sample_count,
            shards=self.config.chunks.shards,
            count_columns=sizes.count_columns,
            estimate_row_seconds=partial(self._estimate_row_seconds, is_copied, itemsize),
            row_chunk_count=self.config.row_chunks.count_chunks(sample_count),
            row_scratch_bytes=self._get_row_scratch_bytes(is_copied),
            block_bytes=sizes.held_bytes,
        )

    def _estimate_row_seconds(self, is_copied: bool, itemsize: int, blocks: Sequence[Any]) -> float:
        """Return the time to form these blocks' rows once."""
        sizes, hardware, chunks = self.sizes, self.request.hardware, self.config.row_chunks
        row_bytes, row_fma = 6 * itemsize * sizes.count_columns(blocks), 0
        for block in blocks:
            if isinstance(block, Factored):
                row_bytes += 2 * sizes.get_weight_bytes(block.leaves)
                row_fma += 2 * count_product_fma(block)
        row_bytes += 8 * sizes.get_weight_bytes(sizes.general)
        per_row = row_bytes * hardware.seconds_per_byte + row_fma * hardware.get_fma_seconds(
            itemsize
        )
        seconds = len(sizes.cotangent_indices) * self._samples_per_device * per_row
        seconds += self._estimate_overhead(chunks, OPERATIONS_PER_BLOCK * len(blocks))
        if sizes.general:
            seconds += 3 * len(sizes.cotangent_indices) * self._estimate_model_seconds(chunks)
        return seconds + (0 if self.config.held or is_copied else self._backward_seconds)

    def _get_row_scratch_bytes(self, is_copied: bool) -> float:
        return self.config.row_chunks.size * self.sizes.get_row_scratch(
            self.config.held or is_copied
        )

    def _estimate_product_seconds(self, itemsize: int, is_held: bool) -> float:
        sizes, hardware, chunks = self.sizes, self.request.hardware, self.config.chunks
        sample_bytes = 2 * itemsize * count_entries([block.data for block in sizes.blocks])
        if not self.config.is_one_chunk:
            sample_bytes *= 2  # Each chunk is copied.
        vector_count = WORK_VECTOR_COUNT + 4 * chunks.count_chunks(self.config.n_samples)
        total_bytes = (
            self._samples_per_device * sample_bytes + vector_count * itemsize * self.column_count
        )
        fma = sum(count_product_fma(x) for x in sizes.blocks if isinstance(x, Factored))
        fma_seconds = hardware.narrow_cost_ratio * hardware.get_fma_seconds(itemsize)
        seconds = total_bytes * hardware.seconds_per_byte
        seconds += 2 * self._samples_per_device * fma * fma_seconds
        seconds += self._estimate_overhead(chunks, OPERATIONS_PER_BLOCK * (1 + len(sizes.blocks)))
        seconds += 3 * OPERATIONS_PER_BLOCK * hardware.operation_seconds
        seconds += hardware.estimate_communication_seconds(
            chunks.shards.count, 1, 2 * itemsize * self.column_count
        )
        if sizes.general:
            passes = 3 * itemsize / sizes.itemsize + (not self.config.is_one_chunk)
            seconds += passes * self._estimate_model_seconds(chunks)
        return seconds + (0 if is_held else self._backward_seconds)

    def _estimate_model_seconds(self, chunks: Chunks) -> float:
        seconds, operations = estimate_graph_cost(
            self.sizes.analysis.forward, self.request.hardware
        )
        return seconds / chunks.shards.count + self._estimate_overhead(chunks, operations)

    def _estimate_overhead(self, chunks: Chunks, operations_per_chunk: float) -> float:
        operations = chunks.count_chunks(self.config.n_samples) * operations_per_chunk
        return operations * self.request.hardware.operation_seconds

    @cached_property
    def _reorthogonalization_count(self) -> int:
        seconds = MAX_REORTHOGONALIZATION_COST * self._estimate_product_seconds(4, True)
        affordable = seconds / (8 * self.request.hardware.seconds_per_byte * self.column_count)
        counts = (min(count, self.column_count) for count in REORTHOGONALIZATION_COUNTS)
        return next((count for count in counts if count <= affordable), 0)

    @cached_property
    def _backward_seconds(self) -> float:
        """The time to compute the fast path's blocks."""
        sizes, cotangent_count = self.sizes, len(self.sizes.cotangent_indices)
        if not sizes.fast:
            return 0
        row_bytes = cotangent_count * sum(
            sizes.get_weight_bytes(x.leaves) for x in sizes.expanded_groups
        )
        seconds = 4 * self.request.hardware.seconds_per_byte * row_bytes * self._samples_per_device
        return seconds + (1 + cotangent_count) * self._estimate_model_seconds(
            self.config.backward_chunks
        )

    @cached_property
    def _activation_bytes(self) -> float:
        """The size per sample of the residuals that the general path stores."""
        is_kept = self.sizes.general and self.config.is_one_chunk
        return self.sizes.analysis.activation_bytes if is_kept else 0

    @cached_property
    def _held_bytes(self) -> float:
        """The size of the arrays that the Jacobian stores."""
        sample_bytes = self.config.held * self.sizes.held_bytes + self._activation_bytes
        fixed_bytes = 2 * self.sizes.itemsize * self.column_count
        if self.sizes.general or not self.config.held:  # It has a copy of the model's inputs.
            inputs = self.sizes.analysis.inputs
            sample_bytes += nbytes(inputs.samples) / self.config.n_samples
            fixed_bytes += nbytes(inputs.state)
        return self._samples_per_device * sample_bytes + fixed_bytes

    @property
    def _float32_bytes(self) -> float:
        sample_bytes = self.sizes.held_bytes + self._activation_bytes
        return self._samples_per_device * sample_bytes * 4 / self.sizes.itemsize

    @property
    def _backward_bytes(self) -> float:
        return (
            self.config.backward_chunks.size * self.sizes.backward_scratch_bytes
            if self.sizes.fast
            else 0
        )

    @cached_property
    def _working_bytes(self) -> float:
        """The vectors of a solve, and the temporaries of one product."""
        sizes, config = self.sizes, self.config
        scratch_bytes = config.chunks.size * sizes.get_product_scratch(config.held)
        if not config.held:
            scratch_bytes *= RECOMPUTING_PRODUCT_COUNT
        elif config.is_one_chunk:
            scratch_bytes = self._samples_per_device * sizes.unchunked_product_scratch
        scratch_bytes += sizes.analysis.fixed_temporary_bytes
        vector_size = self.column_count + 2 * config.n_samples
        null_vector_count = self.request.group_count * len(config.mode.cotangents)
        scratch_bytes += (
            GROUP_COPY_COUNT * sizes.itemsize * null_vector_count * 2 * config.n_samples
        )
        scratch_bytes += self.request.needs_diagonal * self._group_mean_bytes
        return scratch_bytes + sizes.itemsize * WORK_VECTOR_COUNT * vector_size

    @property
    def _group_mean_bytes(self) -> float:
        return 2 * self.sizes.itemsize * self.request.group_count * self.column_count

    @cached_property
    def column_count(self) -> int:
        """The number of real coordinates."""
        return self.sizes.count_columns(self.sizes.blocks)

    @property
    def _samples_per_device(self) -> int:
        return self.config.n_samples // self.config.chunks.shards.count
