"""Linear solves by Lineax and `jax.scipy`."""

import re

import jax
import jax.numpy as jnp
import pytest
from helpers import assert_trees_close, multigraph, normal

import jaxsparse

lineax = pytest.importorskip("lineax")
from jaxsparse.lineax import SparseLinearOperator  # noqa: E402


def by_lineax(solver, tags=()):
    return lambda a, b: lineax.linear_solve(SparseLinearOperator(a, tags), b, solver).value


@pytest.mark.parametrize(
    ("solve", "symmetric"),
    [
        (by_lineax(lineax.CG(1e-6, 1e-6), lineax.positive_semidefinite_tag), True),
        (by_lineax(lineax.GMRES(1e-6, 1e-6)), False),
        (by_lineax(lineax.LU()), False),
        (lambda a, b: jax.scipy.sparse.linalg.bicgstab(lambda x: a @ x, b, tol=1e-6)[0], False),
    ],
)
def test_solutions_and_their_gradients(solve, symmetric):
    edges, b = multigraph(jaxsparse.CSR, (12, 12), 30), normal((12,))

    def loss(solve, values, b):
        a = edges.with_values(values)
        return (solve((a + a.T if symmetric else a) + 9 * jaxsparse.eye(12), b) ** 3).sum()

    compute = jax.jit(jax.value_and_grad(loss, (1, 2)), static_argnums=0)
    dense = lambda a, b: jnp.linalg.solve(a.to_dense(), b)
    assert_trees_close(compute(solve, edges.values, b), compute(dense, edges.values, b), 1e-4)


def test_the_operator_has_its_diagonals():
    operator = SparseLinearOperator(jaxsparse.diags([1, 5, 2], [-1, 0, 1], (4, 4)), lineax.tridiagonal_tag)
    assert lineax.diagonal(operator).tolist() == [5] * 4
    b = normal((4,))
    assert_trees_close(operator.mv(lineax.linear_solve(operator, b).value), b)
    assert_trees_close(lineax.conj(operator.T).as_matrix(), operator.as_matrix().T)


def test_the_poisson_example(capsys):
    import poisson

    poisson.main(["--side", "24"])
    output = capsys.readouterr().out
    plain, jacobi = map(int, re.findall(r"(\d+) steps", output))
    residual, derivative, difference = (
        float(re.search(f"{name}: (\\S+)", output)[1]) for name in ("residual", "gradient", "differences")
    )
    assert jacobi < plain and residual < 1e-6 and derivative == pytest.approx(difference, 1e-4)
