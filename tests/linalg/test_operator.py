import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse
from scipy.linalg import block_diag, null_space

from numpyro_ode import linalg
from numpyro_ode.linalg import elimination


def random_matrix(pattern, seed=0):
    matrix = np.random.default_rng(seed).normal(size=pattern.shape) * pattern
    matrix = matrix + matrix.T
    return matrix + (0.5 - np.linalg.eigvalsh(matrix)[0]) * np.eye(len(matrix))


def blocks(*widths):
    return block_diag(*(np.ones((width, width)) for width in widths))


def band(size, bandwidth):
    return abs(np.subtract.outer(np.arange(size), np.arange(size))) <= bandwidth


def lattice(side):
    return sparse.kronsum(*[sparse.csr_array(band(side, 1), dtype=float)] * 2).toarray() != 0


def bordered(pattern, width):
    return np.pad(pattern, (width, 0), constant_values=1)


def shuffled(pattern):
    order = np.random.default_rng(1).permutation(len(pattern))
    return pattern[order][:, order]


# Each pattern, with the structure that it should be given.
CASES = {
    "Dense(size=5)": np.ones((5, 5)),
    "Dense(size=301)": np.ones((301, 301)),
    "Diagonal(size=4)": np.eye(4),
    "Blocks(count=2, width=20)": blocks(20, 20),
    "Reordered(Blocks(count=4, width=3))": shuffled(blocks(3, 1, 2, 3)),
    "Banded(size=30, bandwidth=1)": band(30, 1),
    "Reordered(Banded(size=40, bandwidth=3))": shuffled(band(40, 3)),
    "Sparse(size=144, entries=672)": lattice(12),
    "Reordered(Bordered(base=Diagonal(size=30), width=2))": bordered(np.eye(30), 2),
    "Reordered(Bordered(base=Banded(size=40, bandwidth=2), width=1))": bordered(band(40, 2), 1),
    "Reordered(Bordered(base=Reordered(Blocks(count=20, width=2)), width=1))": bordered(
        blocks(*[1, 2] * 10), 1
    ),
    "Sparse(size=145, entries=961)": bordered(lattice(12), 1),
}


@pytest.fixture(autouse=True, scope="module")
def few_scalar_updates():
    """So that small matrices have dense panels too."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(elimination, "_MOST_SCALAR_UPDATES", 1000)
        yield


def assemble(structure, matrix):
    return structure.assemble(lambda v: matrix @ v, matrix.dtype)


def assert_agrees_with_numpy(structure, pattern):
    matrix = random_matrix(pattern)
    b = np.arange(structure.size) - 1.5

    @jax.jit
    def results(matrix):
        operator = assemble(structure, matrix - np.diag(b)).shift(b)
        factor = operator.factor()
        root = jax.vmap(factor.unwhiten)(jnp.eye(structure.size))
        selected = factor.selected_inverse()
        return (
            operator.as_matrix(),
            factor.solve(b),
            factor.logdet(),
            selected.diagonal(),
            selected.as_matrix() * (matrix != 0),
            root.T @ root,
        )

    inverse = np.linalg.inv(matrix)
    logdet = np.linalg.slogdet(matrix)[1]
    expected = matrix, inverse @ b, logdet, np.diag(inverse), inverse * (matrix != 0), inverse
    for got, want in zip(results(matrix), expected, strict=True):
        np.testing.assert_allclose(got, want, atol=1e-9)


@pytest.mark.parametrize("name", CASES)
def test_each_structure_is_chosen_for_its_pattern_and_agrees_with_numpy(name):
    structure = linalg.from_pattern(CASES[name])
    assert repr(structure) == name
    assert_agrees_with_numpy(structure, CASES[name])


@settings(max_examples=6)
@given(st.integers(1, 90), st.floats(0, 6), st.integers(0, 2), st.booleans())
def test_random_patterns_agree_with_numpy(size, per_row, border, general):
    pattern = np.random.default_rng(size).random((size, size)) < per_row / size / 2
    pattern = shuffled(bordered(pattern, border))
    assert_agrees_with_numpy((linalg.Sparse if general else linalg.from_pattern)(pattern), pattern)


@pytest.mark.parametrize(
    ("structure", "pattern"),
    [
        (linalg.Blocks(2, 3), blocks(3, 3)),
        (linalg.Bordered(linalg.Banded(6, 2), 1), bordered(band(6, 2), 1)[::-1, ::-1]),
        (linalg.Sparse(lattice(3)), lattice(3)),
    ],
    ids=["blocks", "bordered band", "sparse"],
)
def test_derivatives_follow_their_closed_forms(structure, pattern):
    matrix, direction = random_matrix(pattern), random_matrix(pattern, 1)
    b = np.arange(structure.size) - 1.5

    def summaries(t):
        factor = assemble(structure, matrix + t * direction).factor()
        return jnp.array([factor.logdet(), b @ factor.solve(b), factor.variances().sum()])

    @jax.jit
    def derivatives(t):
        return jax.jacrev(summaries)(t), jax.jacfwd(jax.grad(lambda t: summaries(t)[0]))(t)

    first, second = derivatives(0.0)
    inverse = np.linalg.inv(matrix)
    change = inverse @ direction @ inverse
    expected = [np.trace(inverse @ direction), -b @ change @ b, -np.trace(change)]
    np.testing.assert_allclose(first, expected)
    np.testing.assert_allclose(second, -np.trace(change @ direction))


@pytest.mark.parametrize("name", [name for name in CASES if "Border" not in name])
def test_an_indefinite_matrix_is_reported_in_its_own_group_only(name):
    structure = linalg.from_pattern(CASES[name])
    matrix = random_matrix(CASES[name])
    matrix[2, 2] = -1.0
    positive = jax.jit(lambda matrix: assemble(structure, matrix).factor().positive)(matrix)
    np.testing.assert_array_equal(positive, np.arange(structure.n_groups) != structure.groups[2])


def test_group_sums_and_determinants_follow_the_groups():
    pattern = shuffled(blocks(3, 1, 2))
    structure, matrix = linalg.from_pattern(pattern), random_matrix(pattern)
    members = [np.flatnonzero(structure.groups == group) for group in range(3)]
    x = np.arange(6.0)
    np.testing.assert_allclose(structure.sum_groups(x), [x[rows].sum() for rows in members])
    np.testing.assert_array_equal(structure.spread(jnp.arange(3)), structure.groups)
    np.testing.assert_allclose(
        jax.jit(lambda matrix: assemble(structure, matrix).factor().logdets())(matrix),
        [np.linalg.slogdet(matrix[np.ix_(rows, rows)])[1] for rows in members],
    )


def test_draws_have_the_inverse_as_covariance_and_keep_float32():
    matrix = random_matrix(np.ones((3, 3))).astype(np.float32)
    draws = jax.jit(lambda a: linalg.from_matrix(a).factor().sample(jax.random.key(0), (20_000,)))
    assert draws(matrix).dtype == np.float32
    np.testing.assert_allclose(np.cov(draws(matrix).T), np.linalg.inv(matrix), atol=0.06)


def test_lineax_solves_with_an_operator():
    matrix = random_matrix(band(6, 1))
    solve = jax.jit(lambda a: lx.linear_solve(assemble(linalg.Banded(6, 1), a), np.ones(6)).value)
    np.testing.assert_allclose(solve(matrix), np.linalg.solve(matrix, np.ones(6)))


def test_constraints_restrict_a_singular_matrix_to_their_subspace():
    # Two chains, each with a Laplacian that is singular along its own constant vector.
    chain = np.diff(np.eye(6), axis=0).T @ np.diff(np.eye(6), axis=0)
    matrix, normals = block_diag(chain, 3 * chain), block_diag(np.ones(6), np.arange(6.0) + 1)
    structure, basis = linalg.Constrained(linalg.Banded(12, 1), normals), null_space(normals)
    b = np.sin(np.arange(12.0))

    @jax.jit
    def results(matrix):
        factor = assemble(structure, matrix).factor()
        root = jax.vmap(factor.unwhiten)(jnp.eye(12))
        return (
            factor.logdet(),
            factor.solve(b),
            factor.selected_inverse().as_matrix(),
            root.T @ root,
        )

    inverse = basis @ np.linalg.inv(basis.T @ matrix @ basis) @ basis.T
    logdet = np.linalg.slogdet(basis.T @ matrix @ basis)[1]
    expected = logdet, inverse @ b, inverse * band(12, 1), inverse
    for got, want in zip(results(matrix), expected, strict=True):
        np.testing.assert_allclose(got, want, atol=1e-9)
