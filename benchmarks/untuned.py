"""Ansätze that were never used to tune the package's rules or cost models."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import netket as nk
from netket.nn.activation import log_cosh

from benchmarks.models import Dense, LayerNorm, normal


class BosonNet(nn.Module):
    """A Jastrow factor of densities that a network corrects, on a condensate's amplitude."""

    max_occupation: int
    width: int

    @nn.compact
    def __call__(self, occupations: jax.Array) -> jax.Array:
        site_count, n = occupations.shape[-1], occupations.astype(float)
        x = nn.one_hot(occupations, self.max_occupation + 1, dtype=float).reshape(len(n), -1)
        x = nn.elu(Dense(self.width)(LayerNorm()(nn.elu(Dense(self.width)(x)))))
        density = n - 1 + Dense(site_count, kernel_init=normal(0.02))(x)
        coupling = self.param("coupling", normal(0.01), (site_count, site_count), float)
        jastrow = jnp.einsum("bi,ij,bj->b", density, coupling, density)
        return jastrow - jax.lax.lgamma(n + 1).sum(-1) / 2


class ExpertMixture(nn.Module):
    """Dense experts under a softmax router, projected onto the states even under a spin flip."""

    experts: int
    width: int

    @nn.compact
    def __call__(self, spins: jax.Array) -> jax.Array:
        x = nn.gelu(Dense(self.width)(jnp.stack([spins, -spins], 1).astype(float)))
        shape = self.experts, self.width, self.width
        kernels = self.param("experts", normal(self.width**-0.5), shape, float)
        outputs = nn.gelu(jnp.einsum("bsi,eio->bseo", x, kernels))
        x = x + jnp.einsum("bse,bseo->bso", nn.softmax(Dense(self.experts)(x)), outputs)
        re, im = jnp.split(Dense(self.width, kernel_init=normal(0.05))(x), 2, -1)
        return nk.jax.logsumexp_cplx(log_cosh(re + 1j * im).sum(-1), axis=1)


class ConvolutionalBackflow(nn.Module):
    """A determinant per spin, whose orbitals a periodic convolutional net corrects at each site."""

    side: int
    per_spin: int
    features: int

    @nn.compact
    def __call__(self, occupations: jax.Array) -> jax.Array:
        n = occupations.reshape(-1, 2, self.side**2)
        x = n.swapaxes(1, 2).reshape(-1, self.side, self.side, 2).astype(float)
        for _ in range(2):
            x = nn.tanh(nn.Conv(self.features, (3, 3), padding="CIRCULAR", param_dtype=float)(x))
        shape = self.side**2, 2, self.per_spin
        orbitals = self.param("orbitals", normal(0.3), shape, float)
        orbitals += Dense(2 * self.per_spin, kernel_init=normal(0.02))(x).reshape(-1, *shape)
        occupied = jnp.argsort(-n, -1)[..., : self.per_spin, None]
        return nk.jax.logdet_cmplx(jnp.take_along_axis(orbitals.swapaxes(1, 2), occupied, 2)).sum(1)


class UNet(nn.Module):
    """Convolutions at two resolutions, with pooling, group normalization and a skip connection."""

    side: int
    features: int

    @nn.compact
    def __call__(self, spins: jax.Array) -> jax.Array:
        def apply_block(x: jax.Array, features: int) -> jax.Array:
            x = nn.Conv(features, (3, 3), padding="CIRCULAR", param_dtype=float)(x)
            return nn.silu(nn.GroupNorm(2, param_dtype=float)(x))

        x = apply_block(spins.reshape(-1, self.side, self.side, 1).astype(float), self.features)
        y = apply_block(nn.avg_pool(x, (2, 2), (2, 2)), 2 * self.features)
        y = nn.ConvTranspose(self.features, (2, 2), (2, 2), param_dtype=float)(y)
        x = apply_block(jnp.concatenate([x, y], -1), self.features)
        return Dense(1, kernel_init=normal(0.05))(x).sum((1, 2, 3))


class ProjectedMLP(nn.Module):
    """A residual dense net whose amplitudes are summed over the lattice's point group."""

    side: int
    width: int

    @nn.compact
    def __call__(self, spins: jax.Array) -> jax.Array:
        images = spins[:, nk.graph.Square(self.side).point_group().to_array()]
        x = Dense(self.width)(images.astype(float))
        x += Dense(self.width)(nn.softplus(Dense(self.width)(LayerNorm()(x))))
        z = Dense(2, kernel_init=normal(0.05))(nn.gelu(x))
        return nk.jax.logsumexp_cplx(z[..., 0] + 1j * z[..., 1], axis=1)
