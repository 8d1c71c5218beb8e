"""Ansätze in the style of published work, each of a family that `models` does not have."""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import netket as nk
import numpy as np
from netket.nn.activation import log_cosh

from benchmarks.models import Dense, LayerNorm, normal


class SignedCNN(nn.Module):
    """Periodic convolutions in single precision, whose last map is summed to a signed ψ."""

    side: int
    features: int
    blocks: int

    @nn.compact
    def __call__(self, spins: jax.Array) -> jax.Array:
        conv = partial(nn.Conv, self.features, (3, 3), padding="CIRCULAR")
        x = conv()(spins.reshape(-1, self.side, self.side, 1).astype("float32"))
        for depth in range(self.blocks):
            x = x + conv()(nn.gelu(conv()(nn.gelu(x / (depth + 1) ** 0.5))))
        return jnp.log(1 + jnp.sinh(x / 4).mean((1, 2, 3)) + 0j)


class GatedMixer(nn.Module):
    """Dense layers that alternate between the patches and the features, with gated units."""

    side: int
    width: int
    layers: int

    @nn.compact
    def __call__(self, spins: jax.Array) -> jax.Array:
        patches = self.side**2 // 4
        x = Dense(self.width)(spins.astype(float).reshape(-1, patches, 4))
        for _ in range(self.layers):
            y = nn.silu(Dense(2 * patches)(nn.RMSNorm(param_dtype=float)(x).swapaxes(1, 2)))
            x = x + Dense(patches)(y).swapaxes(1, 2)
            value, gate = jnp.split(Dense(3 * self.width)(LayerNorm()(x)), 2, -1)
            x = x + Dense(self.width)(value * nn.sigmoid(gate))
        re, im = jnp.split(Dense(self.width, kernel_init=normal(0.05))(x.mean(1)), 2, -1)
        return log_cosh(re + 1j * im).sum(-1)


class HiddenFermions(nn.Module):
    """A determinant of the occupied orbitals, bordered by rows that a network supplies."""

    particles: int
    hidden: int
    width: int

    @nn.compact
    def __call__(self, occupations: jax.Array) -> jax.Array:
        order = self.particles + self.hidden
        shape = occupations.shape[-1], order
        orbitals = self.param("orbitals", nn.initializers.lecun_normal(), shape, float)
        occupied = jax.vmap(lambda n: n.nonzero(size=self.particles)[0])(occupations)
        x = nn.tanh(Dense(self.width)(nn.tanh(Dense(self.width)(occupations.astype(float)))))
        rows = Dense(self.hidden * order, kernel_init=normal(0.01))(x)
        rows = rows.reshape(-1, self.hidden, order) + jnp.eye(order)[self.particles :]
        return nk.jax.logdet_cmplx(jnp.concatenate([orbitals[occupied], rows], 1))


class PairProduct(nn.Module):
    """An RBM times a determinant of pair amplitudes, summed over the lattice's rotations."""

    side: int
    alpha: int

    @nn.compact
    def __call__(self, spins: jax.Array) -> jax.Array:
        sites = self.side**2
        rotated = spins[:, nk.graph.Square(self.side).rotation_group().to_array()]
        pairs = self.param("pairs", normal(1.0), (sites, sites), float)
        up, down = jnp.split(jnp.argsort(rotated), 2, -1)
        determinants = nk.jax.logdet_cmplx(pairs[up[..., None], down[..., None, :]])
        angles = Dense(self.alpha * sites, kernel_init=normal(0.02))(rotated.astype(float))
        return nk.jax.logsumexp_cplx(determinants + log_cosh(angles).sum(-1), axis=-1)


class PatchedDecoder(nn.Module):
    """An autoregressive transformer that predicts each patch of four spins, with its phase."""

    width: int
    heads: int
    layers: int

    @nn.compact
    def __call__(self, spins: jax.Array) -> jax.Array:
        patches = (spins.reshape(len(spins), -1, 4) > 0) @ 2 ** jnp.arange(4)
        previous = jnp.pad(patches[:, :-1], ((0, 0), (1, 0)), constant_values=16)
        x = nn.Embed(17, self.width)(previous)
        x = x + self.param("positions", normal(0.1), x.shape[1:], "float32")
        for _ in range(self.layers):
            attention = nn.MultiHeadDotProductAttention(self.heads)
            x = x + attention(nn.LayerNorm()(x), mask=nn.make_causal_mask(previous))
            x = x + nn.Dense(self.width)(nn.relu(nn.Dense(2 * self.width)(nn.LayerNorm()(x))))
        logits, phases = jnp.split(nn.Dense(32, kernel_init=normal(0.05))(x), 2, -1)
        log_psi = nn.log_softmax(logits) / 2 + 1j * jnp.pi * nn.soft_sign(phases)
        return jnp.take_along_axis(log_psi, patches[..., None], -1).sum((1, 2))


class TutorialViT(nn.Module):
    """The architecture of NetKet's ViT tutorial: attention weights depend on the offset alone."""

    side: int
    width: int
    heads: int
    layers: int

    @nn.compact
    def __call__(self, spins: jax.Array) -> jax.Array:
        n, init = self.side // 2, nn.initializers.xavier_uniform()
        dense = partial(Dense, kernel_init=init)
        row, column = np.divmod(np.arange(n * n), n)
        offsets = (row - row[:, None]) % n * n + (column - column[:, None]) % n
        x = spins.astype(float).reshape(-1, n, 2, n, 2).swapaxes(2, 3)
        x = dense(self.width)(x.reshape(-1, n * n, 4))
        for index in range(self.layers):
            weights = self.param(f"attention{index}", init, (self.heads, n * n), float)[:, offsets]
            values = dense(self.width)(LayerNorm()(x)).reshape(*x.shape[:2], self.heads, -1)
            x += dense(self.width)(jnp.einsum("hpq,bqhd->bphd", weights, values).reshape(x.shape))
            x += dense(self.width)(nn.gelu(dense(4 * self.width)(LayerNorm()(x))))
        z = LayerNorm()(x.sum(1))
        re, im = (LayerNorm()(dense(self.width)(z)) for _ in range(2))
        return log_cosh(re + 1j * im).sum(-1)


class MatrixProduct(nn.Module):
    """A periodic matrix product state on 2ⁿ sites, contracted in pairs."""

    bond_dimension: int

    @nn.compact
    def __call__(self, spins: jax.Array) -> jax.Array:
        site_count, identity = spins.shape[-1], jnp.eye(self.bond_dimension)
        shape = site_count, 2, *identity.shape
        tensors = identity + self.param("tensors", normal(0.05), shape, float)
        x = tensors[jnp.arange(site_count), (spins > 0).astype(int)]
        while x.shape[1] > 1:
            x = x[:, ::2] @ x[:, 1::2]
        return jnp.log(jnp.trace(x[:, 0], axis1=1, axis2=2) + 0j)


class GraphNet(nn.Module):
    """Message passing between the nearest neighbors of a square lattice."""

    side: int
    width: int
    rounds: int

    @nn.compact
    def __call__(self, spins: jax.Array) -> jax.Array:
        neighbors = np.array(nk.graph.Square(self.side).adjacency_list())
        x = Dense(self.width)(spins[..., None].astype(float))
        for _ in range(self.rounds):
            messages = nn.silu(
                Dense(self.width)(x)[:, neighbors] + Dense(self.width)(x)[:, :, None]
            )
            x = x + Dense(self.width)(jnp.concatenate([x, messages.mean(2)], -1))
        z = Dense(2, kernel_init=normal(0.1))(nn.silu(x)).sum(1)
        return z[:, 0] + 1j * z[:, 1]


class DilatedNet(nn.Module):
    """Gated layers on a ring, each of which sees sites twice as far away as the one before."""

    width: int
    layers: int

    @nn.compact
    def __call__(self, spins: jax.Array) -> jax.Array:
        x, skip = Dense(self.width)(spins[..., None].astype(float)), 0
        for depth in range(self.layers):
            taps = [jnp.roll(x, shift * 2**depth, 1) for shift in (-1, 0, 1)]
            value, gate = jnp.split(Dense(2 * self.width)(jnp.concatenate(taps, -1)), 2, -1)
            output = nn.tanh(value) * nn.sigmoid(gate)
            x, skip = x + output, skip + output
        return Dense(1, kernel_init=normal(0.1))(skip).sum((1, 2))
