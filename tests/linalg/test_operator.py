import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
import pytest

from numpyro_ode import linalg


def random_matrix(pattern, seed=0):
    matrix = np.random.default_rng(seed).normal(size=pattern.shape) * pattern
    matrix = matrix + matrix.T
    return matrix + (0.5 - np.linalg.eigvalsh(matrix)[0]) * np.eye(len(matrix))


CASES = {
    "small dense": (linalg.Dense(5), np.ones((5, 5))),
    "large dense": (linalg.Dense(40), np.ones((40, 40))),
    "diagonal": (linalg.Diagonal(4), np.eye(4)),
}


@pytest.mark.parametrize("case", CASES)
def test_operator_agrees_with_numpy(case):
    structure, pattern = CASES[case]
    matrix = random_matrix(pattern)
    b = np.arange(structure.size) - 1.5

    @jax.jit
    def results(matrix):
        operator = structure.assemble(lambda v: matrix @ v, float)
        factor = operator.factor()
        root = jax.vmap(factor.unwhiten)(jnp.eye(structure.size))
        by_lineax = lx.linear_solve(operator, b).value
        return factor.solve(b), by_lineax, factor.logdet(), factor.variances(), root.T @ root

    inverse = np.linalg.inv(matrix)
    expected = inverse @ b, inverse @ b, np.linalg.slogdet(matrix)[1], np.diag(inverse), inverse
    for got, want in zip(results(matrix), expected, strict=True):
        np.testing.assert_allclose(got, want, atol=1e-10)
