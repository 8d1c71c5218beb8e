"""States with fixed samples, and their dense QGT from real-valued autodiff.

Nothing here uses the package's code or NetKet's QGT operators.
"""

from functools import partial

import jax
import jax.numpy as jnp
import netket as nk
import numpy as np

SITES = 6


def create_apply_function(function):
    """Adapt a function of (parameters, float samples, **model_state) to NetKet's signature."""

    def apply(variables, samples, **_):
        variables = dict(variables)
        parameters = variables.pop("params")
        widest = max(jax.tree.leaves(parameters), key=lambda x: jnp.finfo(x.dtype).bits)
        return function(parameters, samples.astype(widest.real.dtype), **variables)

    return apply


def make_state(
    model, parameters=None, *, n_samples=40, sites=SITES, seed=0, model_state=None, apply=None
):
    """`model` is a module, or a function for `create_apply_function`, whose result is `apply`."""
    hilbert = nk.hilbert.Spin(0.5, sites)
    chains = jax.device_count() * (2 if n_samples % 4 == 0 else 1)
    sampler = nk.sampler.MetropolisLocal(hilbert, n_chains=chains)
    if parameters is None:
        state = nk.vqs.MCState(sampler, model, n_samples=n_samples, seed=seed)
        state.parameters = random_like(state.parameters, seed, scale=0.3)
    else:
        apply = apply or create_apply_function(model)
        variables = {"params": parameters, **(model_state or {})}
        state = nk.vqs.MCState(sampler, apply_fun=apply, variables=variables, n_samples=n_samples)
    draw_samples(state, seed)
    return state


def with_random_samples(state, seed=0):
    """Set uniformly random samples, for any Hilbert space."""
    shape = state.sampler.n_chains, state.chain_length
    samples = state.hilbert.random_state(jax.random.key(seed), shape[0] * shape[1])
    state._samples = jax.device_put(samples.reshape(*shape, -1), jax.P("S"))
    return state


def draw_samples(state, seed):
    """Set uniformly random spins as the samples."""
    shape = state.sampler.n_chains, state.chain_length, state.hilbert.size
    spins = np.random.default_rng(seed).choice(np.array([-1, 1], np.int8), shape)
    state._samples = jax.device_put(spins, jax.P("S"))


def random_like(tree, seed=1, scale=1.0):
    random = np.random.default_rng(seed)

    def draw(x):
        re, im = scale * random.standard_normal((2, *x.shape))
        return jnp.asarray(re + 1j * im if np.iscomplexobj(x) else re, x.dtype)

    return jax.tree.map(draw, tree)


def to_real(tree):
    """Re of all leaves, then Im of the complex ones."""
    leaves = [np.asarray(x) for x in jax.tree.leaves(tree)]
    parts = [x.real for x in leaves] + [x.imag for x in leaves if np.iscomplexobj(x)]
    return np.concatenate([x.ravel() for x in parts]).astype(float)


def from_real(coordinates, template):
    leaves, structure = jax.tree.flatten(template)
    result, offset = [], 0
    for x in leaves:
        result.append(coordinates[offset : offset + x.size].reshape(x.shape))
        offset += x.size
    for k, x in enumerate(leaves):
        if np.iscomplexobj(x):
            result[k] = result[k] + 1j * coordinates[offset : offset + x.size].reshape(x.shape)
            offset += x.size
    return structure.unflatten([y.astype(x.dtype) for x, y in zip(leaves, result, strict=True)])


def compute_dense_qgt(state):
    """S over real coordinates."""
    rows = compute_dense_rows(state)
    return np.einsum("cnp,cnq->pq", rows, rows, optimize=True)


def compute_dense_rows(state):
    """√p·ΔJ_u and √p·ΔJ_v over real coordinates."""
    if isinstance(state, nk.vqs.FullSumState):
        weights = np.asarray(state.probability_distribution())
        samples, weights = state.hilbert.all_states()[weights > 0], weights[weights > 0]
    else:
        samples = np.asarray(jax.device_put(state.samples, jax.P())).reshape(-1, state.hilbert.size)
        weights = np.full(len(samples), 1 / len(samples))

    # A GPU would otherwise multiply in TF32, and round a constant state differently.
    with jax.default_matmul_precision("highest"):
        arguments = to_real(state.parameters), state.variables, np.asarray(samples)
        jacobian = np.asarray(_compute_jacobian(state._apply_fun, *arguments), float)
    jacobian = jacobian - np.einsum("n,cnp->cp", weights, jacobian)[:, None]
    return np.sqrt(weights)[:, None] * jacobian


@partial(jax.jit, static_argnums=0)
def _compute_jacobian(apply, coordinates, variables, samples):
    """Row by row, since JAX cannot vmap the vjp of a grouped convolution as `jacrev` would."""

    def compute_parts(coordinates):
        parameters = from_real(coordinates, variables["params"])
        log_psi = apply({**variables, "params": parameters}, samples)
        return jnp.stack([log_psi.real, log_psi.imag])

    value, pullback = jax.vjp(compute_parts, coordinates)
    cotangents = jnp.eye(value.size, dtype=value.dtype).reshape(-1, *value.shape)
    return jax.lax.map(pullback, cotangents)[0].reshape(*value.shape, -1)


def add_shift(matrix, shift):
    return matrix + np.diag(np.broadcast_to(shift, len(matrix)))


def solve_minimum_norm(matrix, b, shift=0.0):
    """Return the minimum-norm solution, which lies in the range of `matrix`."""
    values, vectors = np.linalg.eigh(matrix)
    is_nonzero = values > 1e-12 * values[-1]
    return vectors[:, is_nonzero] @ (vectors[:, is_nonzero].T @ b / (values[is_nonzero] + shift))


def relative_error(actual, expected):
    return np.linalg.norm(np.asarray(actual) - expected) / np.linalg.norm(expected)
