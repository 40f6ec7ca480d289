"""Solves for the temperature of an evenly heated plate with cold edges, and differentiates through the solve.

python examples/poisson.py --side 256    needs the [lineax] extra

The equation is -div(k grad u) = 1, in finite differences on a square grid. The conductivity k varies a
thousandfold, which is where a Jacobi preconditioner helps conjugate gradients.
"""

import argparse

import jax
import jax.numpy as jnp
import lineax
import numpy as np

import jaxsparse
from jaxsparse.lineax import SparseLinearOperator


def differences(side: int) -> jaxsparse.CSR:
    """The gradient on the grid, with a row for each link between neighbours or to the edge."""
    along = jaxsparse.diags([1.0, -1.0], [0, -1], (side + 1, side))
    across = jaxsparse.diags([1.0, -1.0], [0, -side], ((side + 1) * side, side * side))
    return (side + 1) * jaxsparse.concatenate([jaxsparse.block_diag([along] * side), across])


def stiffness(gradient: jaxsparse.CSR, log_conductivity: jax.Array) -> jaxsparse.CSC:
    """Each link conducts as the geometric mean of the cells at its ends does."""
    links = jnp.exp(jaxsparse.aggregate(gradient.map(jnp.ones_like), log_conductivity, "mean"))
    return gradient.T @ jaxsparse.diags(links) @ gradient


def solve(matrix: jaxsparse.CSC, jacobi: bool = True) -> lineax.Solution:
    operator = SparseLinearOperator(matrix, lineax.positive_semidefinite_tag)
    scaling = lineax.DiagonalLinearOperator(1 / jax.lax.stop_gradient(lineax.diagonal(operator)))
    options = {"preconditioner": lineax.TaggedLinearOperator(scaling, lineax.positive_semidefinite_tag)}
    solver = lineax.CG(rtol=1e-8, atol=1e-8)
    return lineax.linear_solve(operator, jnp.ones(matrix.shape[0]), solver, options=options if jacobi else {})


def report(side: int) -> None:
    gradient, (x, y) = differences(side), np.mgrid[0 : 1 : side * 1j, 0 : 1 : side * 1j].reshape(2, -1)
    log_conductivity = jnp.asarray(np.log(1000) / 2 * np.sin(7 * x) * np.cos(5 * y))
    matrix = stiffness(gradient, log_conductivity)
    print(matrix)
    for jacobi in False, True:
        solution = jax.jit(solve, static_argnums=1)(matrix, jacobi)
        print(f"{'with' if jacobi else 'without'} the preconditioner: {solution.stats['num_steps']} steps")
    print(f"largest residual: {abs(matrix @ solution.value - 1).max():.1e}")

    # The patterns are concrete, so the products inside need no nse.
    mean_temperature = jax.jit(lambda log_k: solve(stiffness(gradient, log_k)).value.mean())
    direction, step = jnp.asarray(x * y), 1e-3
    ahead, behind = (mean_temperature(log_conductivity + sign * step * direction) for sign in (1, -1))
    print("How the mean temperature changes as one corner conducts better")
    print(f"  by the gradient: {jax.grad(mean_temperature)(log_conductivity) @ direction:.6e}")
    print(f"  by finite differences: {(ahead - behind) / (2 * step):.6e}")


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--side", type=int, default=128, help="cells along each side of the plate")
    side = parser.parse_args(arguments).side
    if not 8 <= side <= 4096:
        parser.error("--side must be from 8 to 4096")
    with jax.enable_x64():
        report(side)


if __name__ == "__main__":
    main()
