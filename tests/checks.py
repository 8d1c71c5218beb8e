"""Comparisons of an operator with the dense reference."""

import itertools
from contextlib import contextmanager
from functools import partial

import jax
import numpy as np
import pytest

import netket_otf_sr as otf
from tests.reference import add_shift, compute_dense_qgt, random_like, relative_error, to_real

SHIFT = 1e-2


def cg(**options):
    return partial(jax.scipy.sparse.linalg.cg, **options)


def mark_slow_except(names, *quick):
    """Return `names` as parameters, all marked slow except those in `quick`."""
    return [name if name in quick else mark_slow(name) for name in names]


def mark_slow(*values, **options):
    return pytest.param(*values, marks=pytest.mark.slow, **options)


def mark_slow_pairs_except(firsts, seconds, *quick):
    """Return all pairs as parameters, marked slow except those in `quick`."""
    return [x if x in quick else mark_slow(*x) for x in itertools.product(firsts, seconds)]


@contextmanager
def record_compilations():
    """Yield a list that collects the names of the functions compiled inside the context."""
    names = []

    def record_event(event, *_, fun_name="", **__):
        if event.endswith("backend_compile_duration"):
            names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(record_event)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(record_event)


def get_dtypes(tree):
    return jax.tree.map(lambda x: x.dtype, tree)


def get_paths(state, **options):
    return {p.name: p.path for p in otf.explain(state, **options).parameters}


def check_product(operator, state, matrix=None, tolerance=1e-10):
    matrix = add_shift(compute_dense_qgt(state), SHIFT) if matrix is None else matrix
    v = random_like(state.parameters)
    result = operator @ v
    assert get_dtypes(result) == get_dtypes(v)
    assert relative_error(to_real(result), matrix @ to_real(v)) < tolerance


def check_diagonal(operator, matrix):
    np.testing.assert_allclose(operator.diagonal(), np.diag(matrix).real, rtol=1e-9, atol=1e-20)


def check_eigenvalues(operator, matrix):
    expected = np.linalg.eigvalsh(matrix)
    np.testing.assert_allclose(operator.eigenvalues(), expected, rtol=0, atol=1e-11 * expected[-1])


def check_solve(operator, state, matrix=None, tol=1e-12):
    """Ill-conditioned systems need a larger `tol`: rounding limits the residual to ε·κ."""
    matrix = add_shift(compute_dense_qgt(state), SHIFT) if matrix is None else matrix
    b = random_like(state.parameters)
    x, info = operator.solve(cg(tol=tol), b)
    assert info.converged
    assert relative_error(to_real(x), np.linalg.solve(matrix, to_real(b))) < 100 * tol
    return info
