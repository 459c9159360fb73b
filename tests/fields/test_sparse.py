import jax
import numpy as np
import pytest
from scipy import sparse, special, stats

from numpyro_ode.fields import Matern, SparseNormal


def line_mesh(nodes):
    """The mass and stiffness matrices of linear elements."""
    widths, steps = np.diff(nodes), np.diff(np.eye(len(nodes)), axis=0)
    sums = np.abs(steps)
    mass = (sums.T * widths @ sums + np.diag(widths @ sums)) / 6
    return sparse.csr_array(mass), sparse.csr_array(steps.T / widths @ steps)


def test_a_singular_precision_serves_with_its_constraints(assert_gaussian, archipelago):
    _, plain, _, constraints = archipelago
    field = SparseNormal(sparse.csc_matrix(plain), 2.0, constraints=constraints)
    assert_gaussian(field, plain / 4, constraints)
    with pytest.raises(ValueError, match="not positive definite"):
        SparseNormal(plain)


def test_weights_combine_matrices_differentiably(assert_gaussian, archipelago):
    plain, identity, x = archipelago[1], np.eye(24), np.linspace(-1, 2, 24)

    def leroux(share):
        return SparseNormal([plain, identity], weights=[share, 1 - share])

    precision = 0.6 * plain + 0.4 * identity
    assert_gaussian(leroux(0.6), precision)
    slope = np.trace(np.linalg.solve(precision, plain - identity)) - x @ (plain - identity) @ x
    evaluate = jax.jit(jax.value_and_grad(lambda share: leroux(share).log_prob(x)))
    assert evaluate(0.6)[1] == pytest.approx(slope / 2)
    assert evaluate(1.5)[0] == -np.inf


def test_matern_has_the_precision_of_its_equation(assert_gaussian):
    mass, stiffness = line_mesh(np.linspace(1, 2, 12) ** 2)
    kappa, lumped = np.sqrt(12) / 1.5, mass.sum(axis=1)
    operator = kappa**2 * np.diag(lumped) + stiffness
    precision = operator / lumped @ operator / (4 * kappa**3 * 0.7**2)
    assert_gaussian(Matern(mass, stiffness, 0.7, 1.5, dimension=1), precision)


def test_matern_tends_to_the_matern_covariance_in_the_plane():
    side, width = 41, 0.125
    mass, stiffness = line_mesh(width * np.arange(side))
    lumped = sparse.diags_array(mass.sum(axis=1))
    stiffness = sparse.kron(stiffness, lumped) + sparse.kron(lumped, stiffness)
    field = Matern(sparse.kron(mass, mass), stiffness, 2.0, 1.5)
    draws = jax.jit(lambda: field.sample(jax.random.key(0), (2000,)))()
    draws = np.reshape(draws, (-1, side, side))[:, 14:27]
    lags = np.array([4, 12])
    reach = np.sqrt(8) / 1.5 * width * lags
    found = [np.mean(draws[..., 14] * draws[..., 14 + lag]) for lag in lags]
    np.testing.assert_allclose(found, 4 * reach * special.k1(reach), atol=0.25)
    assert stats.gmean(draws[..., 14:27].std(axis=0), axis=None) == pytest.approx(2, rel=0.04)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: SparseNormal(np.ones((2, 3))), "square"),
        (lambda: SparseNormal(np.triu(np.ones((3, 3)))), "symmetric"),
        (lambda: SparseNormal(np.diag([1, np.nan])), "NaN"),
        (lambda: SparseNormal([np.eye(2)], weights=[1, 2]), "list of 2"),
        (lambda: SparseNormal([np.eye(2), np.eye(3)], weights=[1, 2]), "differ in shape"),
        (lambda: Matern(np.ones(2), np.eye(3), 1.0, 1.0), "2 nodes"),
        (lambda: Matern(np.arange(3), np.eye(3), 1.0, 1.0), "Node 0"),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()
