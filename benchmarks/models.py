"""The benchmark ansätze that NetKet does not ship."""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import netket as nk
import numpy as np
from netket.nn.activation import log_cosh, reim_selu

normal = nn.initializers.normal
Dense = partial(nn.Dense, param_dtype=float)
ComplexDense = partial(nn.Dense, param_dtype=complex)
LayerNorm = partial(nn.LayerNorm, param_dtype=float)


class ComplexMLP(nn.Module):
    """Complex weights and a non-holomorphic activation."""

    width: int

    @nn.compact
    def __call__(self, spins: jax.Array) -> jax.Array:
        x = spins.astype(float)
        for _ in range(2):
            x = reim_selu(ComplexDense(self.width, kernel_init=normal(0.05))(x))
        return ComplexDense(1, kernel_init=normal(0.05))(x)[..., 0]


class MixedNet(nn.Module):
    """A real layer feeding a complex one."""

    width: int

    @nn.compact
    def __call__(self, spins: jax.Array) -> jax.Array:
        x = nn.gelu(LayerNorm()(Dense(self.width)(spins.astype(float))))
        return log_cosh(ComplexDense(self.width, kernel_init=normal(0.02))(x)).sum(-1)


class WideMLP(nn.Module):
    """Real dense layers with a complex read-out."""

    width: int

    @nn.compact
    def __call__(self, spins: jax.Array) -> jax.Array:
        x = nn.gelu(Dense(self.width)(nn.gelu(Dense(self.width)(spins.astype(float)))))
        z = Dense(32, kernel_init=normal(0.05))(x)
        return log_cosh(z[:, :16] + 1j * z[:, 16:]).sum(-1)


class InvariantMLP(nn.Module):
    """A signed ψ from one representative of each orbit of the space group and the spin flip."""

    side: int
    width: int
    layers: int

    @nn.compact
    def __call__(self, spins: jax.Array) -> jax.Array:
        group = nk.graph.Square(self.side).space_group().to_array()
        bits = np.arange(self.side**2)
        # Read as a binary number, the representative is the largest of its orbit.
        signed = spins.astype(float) @ 2.0**group.T
        code = (abs(signed).max(-1).astype(int) + 2 ** len(bits) - 1) // 2
        x = (2 * (code[:, None] >> bits & 1) - 1).astype("float32")
        for _ in range(self.layers):
            x = nn.gelu(nn.Dense(self.width)(x))
        return jnp.log(1 + nn.Dense(1, kernel_init=normal(0.05))(x)[:, 0].astype(float) + 0j)


class ResNet(nn.Module):
    """Residual blocks of periodic convolutions with a complex read-out."""

    side: int
    features: int
    blocks: int

    @nn.compact
    def __call__(self, spins: jax.Array) -> jax.Array:
        conv = partial(nn.Conv, self.features, (3, 3), padding="CIRCULAR", param_dtype=float)
        x = conv()(spins.reshape(-1, self.side, self.side, 1).astype(float))
        for _ in range(self.blocks):
            x = x + 0.5 * conv()(nn.gelu(conv()(nn.gelu(LayerNorm()(x)))))
        z = Dense(2 * self.features, kernel_init=normal(0.05))(x.mean((1, 2)))
        return log_cosh(z[:, : self.features] + 1j * z[:, self.features :]).sum(-1)


class ViT(nn.Module):
    """A vision transformer on 2×2 patches with factored attention."""

    side: int
    width: int
    heads: int
    layers: int

    @nn.compact
    def __call__(self, spins: jax.Array) -> jax.Array:
        n = self.side // 2
        x = spins.astype(float).reshape(-1, n, 2, n, 2).transpose(0, 1, 3, 2, 4)
        x = Dense(self.width)(x.reshape(-1, n * n, 4))
        for i in range(self.layers):
            values = Dense(self.width)(LayerNorm()(x)).reshape(*x.shape[:2], self.heads, -1)
            shape = (self.heads, n * n, n * n)
            mix = self.param(f"mix{i}", nn.initializers.xavier_uniform(), shape, float)
            x = x + Dense(self.width)(jnp.einsum("hpq,bqhd->bphd", mix, values).reshape(x.shape))
            hidden = nn.gelu(Dense(4 * self.width)(LayerNorm()(x)))
            x = x + Dense(self.width)(hidden)
        z = LayerNorm()(x.sum(1))
        re, im = (Dense(self.width, kernel_init=normal(0.05))(z) for _ in range(2))
        return log_cosh(re + 1j * im).sum(-1)


class Backflow(nn.Module):
    """A Slater determinant whose orbitals depend on the occupations."""

    orbitals: int
    particles: int
    width: int

    @nn.compact
    def __call__(self, occupations: jax.Array) -> jax.Array:
        shape = (self.orbitals, self.particles)
        base = self.param("orbitals", nn.initializers.lecun_normal(), shape, float)
        hidden = nn.tanh(Dense(self.width)(occupations.astype(float)))
        orbitals = base + Dense(base.size, kernel_init=normal(0.01))(hidden).reshape(-1, *shape)
        occupied = jax.vmap(lambda n: n.nonzero(size=self.particles)[0])(occupations)
        return nk.jax.logdet_cmplx(jax.vmap(lambda m, rows: m[rows])(orbitals, occupied))


class GRU(nn.Module):
    """A recurrent net that scans the sites, with a complex read-out at each."""

    width: int

    @nn.compact
    def __call__(self, spins: jax.Array) -> jax.Array:
        x = spins[..., None].astype(float)
        # Inside the peers' shard_map, a carry must derive from the samples.
        start = 0 * x[:, 0].repeat(self.width, 1)
        hidden = nn.RNN(nn.GRUCell(self.width, param_dtype=float))(x, initial_carry=start)
        z = Dense(2, kernel_init=normal(0.1))(hidden)
        return ((z[..., 0] + 1j * z[..., 1]) * spins).sum(-1)


class Transformer(nn.Module):
    """Embedded sites and dot-product attention, with a real read-out."""

    width: int
    heads: int
    layers: int

    @nn.compact
    def __call__(self, spins: jax.Array) -> jax.Array:
        sites = spins.shape[-1]
        tokens = 2 * jnp.arange(sites) + (spins > 0)
        x = nn.Embed(2 * sites, self.width, param_dtype=float)(tokens)
        for _ in range(self.layers):
            x = x + nn.MultiHeadDotProductAttention(self.heads, param_dtype=float)(LayerNorm()(x))
            x = x + Dense(self.width)(nn.gelu(Dense(2 * self.width)(LayerNorm()(x))))
        return log_cosh(Dense(self.width, kernel_init=normal(0.05))(x.mean(1))).sum(-1)


class ConvNeXt(nn.Module):
    """A strided stem, then depthwise convolutions and pointwise layers, in single precision."""

    side: int
    features: int
    blocks: int

    @nn.compact
    def __call__(self, spins: jax.Array) -> jax.Array:
        x = spins.reshape(-1, self.side, self.side, 1).astype("float32")
        x = nn.Conv(self.features, (2, 2), strides=2)(x)
        for _ in range(self.blocks):
            y = nn.Conv(self.features, (3, 3), padding="CIRCULAR", feature_group_count=x.shape[-1])
            y = nn.gelu(nn.Dense(2 * self.features)(nn.LayerNorm()(y(x))))
            x = x + 0.5 * nn.Dense(self.features)(y)
        return log_cosh(nn.Dense(self.features, kernel_init=normal(0.1))(x.mean((1, 2)))).sum(-1)


class MaskedNet(nn.Module):
    """An autoregressive net of masked dense layers, with a probability and a phase per site."""

    features: int

    @nn.compact
    def __call__(self, spins: jax.Array) -> jax.Array:
        x, sites = spins.astype(float), spins.shape[-1]
        for index, width in enumerate((self.features, self.features, 2)):
            mask = np.triu(np.ones((sites, sites)), int(index == 0))
            mask = np.kron(mask, np.ones((x.shape[-1] // sites, width)))
            kernel = self.param(f"kernel{index}", nn.initializers.lecun_normal(), mask.shape, float)
            bias = self.param(f"bias{index}", nn.initializers.zeros, mask.shape[1], float)
            x = (nn.gelu(x) if index else x) @ (mask * kernel) + bias
        logits, phases = x[:, ::2] * spins, x[:, 1::2] * spins
        return (nn.log_sigmoid(logits) / 2 + 0.1j * phases).sum(-1)


class StackedGRU(nn.Module):
    """Two narrow recurrent layers that predict each spin from those before it."""

    width: int

    @nn.compact
    def __call__(self, spins: jax.Array) -> jax.Array:
        x = jnp.pad(spins[:, :-1, None].astype(float), ((0, 0), (1, 0), (0, 0)))
        start = 0 * x[:, 0].repeat(self.width, 1)
        for _ in range(2):
            x = nn.RNN(nn.GRUCell(self.width, param_dtype=float))(x, initial_carry=start)
        z = Dense(2)(x) * spins[..., None]
        return (nn.log_sigmoid(z[..., 0]) / 2 + 0.1j * z[..., 1]).sum(-1)


class PairAttention(nn.Module):
    """One self-attention layer on pairs of neighbors in a chain, with a complex read-out."""

    width: int
    heads: int

    @nn.compact
    def __call__(self, spins: jax.Array) -> jax.Array:
        x = Dense(self.width)(spins.astype(float).reshape(len(spins), -1, 2))
        x += self.param("positions", normal(0.1), x.shape[1:], float)
        x = LayerNorm()(x + nn.MultiHeadDotProductAttention(self.heads, param_dtype=float)(x))
        x = x + Dense(self.width)(nn.gelu(Dense(2 * self.width)(x)))
        re, im = (Dense(self.width, kernel_init=normal(0.1))(x.mean(1)) for _ in range(2))
        return log_cosh(re + 1j * im).sum(-1)


class SlaterJastrow(nn.Module):
    """A determinant per spin, of the free fermions' orbitals at first, times a density Jastrow."""

    side: int
    hilbert: nk.hilbert.SpinOrbitalFermions

    @nn.compact
    def __call__(self, occupations: jax.Array) -> jax.Array:
        def init_orbitals(key: jax.Array, shape: tuple[int, int], dtype: type) -> jax.Array:
            adjacency = np.array(nk.graph.Square(self.side).distances() == 1, float)
            return jnp.asarray(np.linalg.eigh(-adjacency)[1][:, : shape[1]], dtype)

        slater = nk.models.Slater2nd(self.hilbert, kernel_init=init_orbitals, param_dtype=float)
        density = occupations.reshape(-1, 2, self.side**2).sum(1).astype(float)
        coupling = self.param("coupling", normal(1e-3), 2 * (self.side**2,), float)
        return slater(occupations) + jnp.einsum("bi,ij,bj->b", density, coupling, density)


class SingleMLP(nn.Module):
    """Residual dense layers in single precision, with a complex read-out."""

    width: int
    blocks: int

    @nn.compact
    def __call__(self, spins: jax.Array) -> jax.Array:
        x = nn.Dense(self.width)(spins.astype("float32"))
        for _ in range(self.blocks):
            x = x + nn.Dense(self.width)(nn.gelu(nn.Dense(self.width)(nn.LayerNorm()(x))))
        re, im = jnp.split(nn.Dense(32, kernel_init=normal(0.03))(x), 2, -1)
        return log_cosh(re + 1j * im).sum(-1)
