"""Fits sinc by gradient descent in the Sobolev space H¹, with a plot of the iterates."""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt

import netket_otf_sr as otf

POINTS = jnp.linspace(-4, 4, 200)


def kernel(x: jax.Array, y: jax.Array) -> jax.Array:
    return jnp.exp(-abs(x - y)) / 2


def loss(f: otf.KernelSum) -> jax.Array:
    return jnp.mean((jax.vmap(f)(POINTS) - jnp.sinc(POINTS)) ** 2) / 2


@jax.jit
def step(f: otf.KernelSum) -> tuple[otf.KernelSum, jax.Array]:
    value, gradient = otf.rkhs_value_and_grad(loss, kernel)(f)
    return f - 8 * gradient, value


def main(steps: int = 1000, plot: str = "sinc.png") -> float:
    figure, (left, right) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
    f, losses, grid = otf.KernelSum(kernel), [], jnp.linspace(-5, 5, 500)
    for n in range(1, steps + 1):
        f, value = step(f)
        losses.append(value)
        if n in (1, 10, steps):
            left.plot(grid, jax.vmap(f)(grid), label=f"step {n}")
    print(f"{f}: loss {loss(f):.1e}, norm {f.norm():.3f}")

    left.plot(grid, jnp.sinc(grid), "k:", label="sinc")
    left.set(xlabel="x", ylabel="f(x)")
    left.legend()
    right.loglog(range(1, steps + 1), losses)
    right.set(xlabel="step", ylabel="loss")
    figure.savefig(plot)
    print(f"Saved {plot}")
    return float(loss(f))


if __name__ == "__main__":
    main()
