"""Ways to force choices that the planner would not make on problems this small."""

from dataclasses import replace
from math import inf
from unittest import mock

import jax
import numpy as np

import netket_otf_sr as otf
from netket_otf_sr._gram.tiled import TiledGram
from netket_otf_sr._jacobian.build import build_jacobian
from netket_otf_sr._netket.state import extract_inputs
from netket_otf_sr._plan.candidates import Planner
from netket_otf_sr._plan.request import Request
from netket_otf_sr._solve.stage import Stage

DENSE = replace(otf.HardwareProfile.get_default(), max_dense_order=inf)
TILED = replace(DENSE, max_dense_order=0)


def create_tiled_stage(method, tile_size=1024, panel_size=2**20, **options):
    return Stage(
        method, TiledGram(TILED, np.dtype("float32"), False, tile_size, panel_size), **options
    )


def with_stages(operator, *stages):
    """Plain CG follows them."""
    plan = operator.config.plan
    plan = replace(plan, estimate=replace(plan.estimate, stages=(*stages, Stage())))
    return operator.replace(config=replace(operator.config, plan=plan))


def with_jacobian_config(operator, state, **changes):
    jacobian_config = replace(operator.config.plan.jacobian_config, **changes)
    return operator.replace(jacobian=build_jacobian(jacobian_config, get_inputs(state)))


def with_general_path(operator, state, names):
    """Move the named parameters to the general path."""
    general = {k for k, name in enumerate(operator.config.parameter_spec.names) if name in names}
    fast = operator.config.plan.jacobian_config.fast
    groups = [group for group in fast.backward.groups if general.isdisjoint(group.leaves)]
    stored = [k for k in fast.backward.stored if k not in general]
    fast = replace(fast, backward=replace(fast.backward, groups=groups, stored=stored))
    return with_jacobian_config(operator, state, fast=fast, general=tuple(sorted(general)))


def get_inputs(state):
    return extract_inputs(state, Request())[1]


def plan_layers(state, *, factored, **options):
    """Make the state's plan with all its layers factored, or all stored, and explain it."""
    candidates = Planner.list_candidates

    def list_fast_candidates(planner, parameter_uses):
        return (
            plan for plan in candidates(planner, parameter_uses) if not plan.jacobian_config.general
        )

    with (
        mock.patch.object(Planner, "_is_worth_factoring", return_value=factored),
        mock.patch.object(Planner, "list_candidates", list_fast_candidates),
    ):
        return {p.name: p for p in otf.explain(state, **options).parameters}


def get_memory_limit(mebibytes):
    """A `memory_limit` that leaves this much for arrays, on any device."""
    return mebibytes * 2**20 + DENSE.blas_workspace_bytes


def compile_solve(operator, b):
    return jax.jit(lambda S, b: S.solve(jax.scipy.sparse.linalg.cg, b)).lower(operator, b).compile()
