import jax
import numpy as np
import pytest
import scipy.linalg
from scipy import stats


@pytest.fixture(scope="session")
def assert_gaussian():
    """Assert that a field has a dense precision, on the subspace that `constraints` leave."""

    def check(field, precision, constraints=None):
        size = len(precision)
        basis = np.eye(size) if constraints is None else scipy.linalg.null_space(constraints)
        reduced = np.linalg.inv(basis.T @ precision @ basis)
        free = np.random.default_rng(0).multivariate_normal(np.zeros(len(reduced)), reduced, 3)
        values = (free @ basis.T).reshape(3, *field.event_shape)
        log_prob, draws = jax.jit(
            lambda field: (field.log_prob(values), field.sample(jax.random.key(0), (20_000,)))
        )(field)
        np.testing.assert_allclose(log_prob, stats.multivariate_normal(cov=reduced).logpdf(free))
        draws = np.reshape(draws, (-1, size))
        np.testing.assert_allclose(draws @ basis @ basis.T, draws, atol=1e-9)
        white = np.linalg.solve(np.linalg.cholesky(reduced), (draws @ basis).T)
        np.testing.assert_allclose(white @ white.T / len(draws), np.eye(len(white)), atol=0.04)

    return check


@pytest.fixture(scope="session")
def archipelago():
    """A lattice, an island and a triangle: edges, Laplacian, scaled Laplacian and constraints."""
    cells = np.arange(20).reshape(4, 5)
    first, second = np.append(cells[:-1], cells[:, :-1]), np.append(cells[1:], cells[:, 1:])
    edges = np.vstack([np.column_stack([first, second]), [[21, 22], [22, 23], [23, 21]]])
    adjacency = np.zeros((24, 24))
    adjacency[*edges.T] = adjacency[*edges.T[::-1]] = 1
    plain = np.diag(np.maximum(adjacency.sum(1), 1)) - adjacency
    blocks = [plain[part, part] for part in (slice(20), slice(20, 21), slice(21, 24))]
    scaled = scipy.linalg.block_diag(*(b * stats.gmean(np.diag(np.linalg.pinv(b))) for b in blocks))
    return edges, plain, scaled, np.array([np.arange(24) < 20, np.arange(24) > 20], float)
