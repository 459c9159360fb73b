import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

from numpyro_ode import linalg
from numpyro_ode.linalg import memory
from numpyro_ode.linalg.detection import find_labels, find_pattern, find_short_rows
from numpyro_ode.linalg.ordering import elimination_tree
from numpyro_ode.linalg.sparse import symmetric_pattern


class Probed:
    def __init__(self, pattern):
        self.pattern, self.products = sparse.csr_array(pattern, dtype=float), 0

    def __call__(self, labels):
        self.products += labels.max() + 1
        probes = labels[:, None] == np.arange(labels.max() + 1)
        return sparse.csr_array(self.pattern @ probes != 0)


@given(st.integers(1, 600), st.floats(0, 8), st.integers(0, 3))
def test_a_random_pattern_is_found_exactly(size, per_row, hubs):
    rng = np.random.default_rng(size)
    pattern = rng.random((size, size)) < per_row / size / 2
    pattern[rng.integers(size, size=hubs)] = True
    pattern = symmetric_pattern(pattern)
    assert (find_pattern(Probed(pattern), size) != pattern).nnz == 0


def test_a_long_band_with_a_dense_row_takes_few_products():
    size = 20_000
    pattern = sparse.eye_array(size, k=1, format="lil")
    pattern[777] = 1
    touches = Probed(symmetric_pattern(pattern))
    assert find_pattern(touches, size).nnz == touches.pattern.nnz
    assert touches.products < 100


def test_each_row_gets_the_one_label_that_it_touches():
    labels = np.arange(600) // 2
    pattern = np.zeros((5, 600))
    for row, columns in enumerate([[0], [598, 599], [], [2, 34], [1, 2]]):
        pattern[row, columns] = 1
    np.testing.assert_array_equal(find_labels(Probed(pattern), labels), [0, 299, -1, -2, -2])


def test_crossed_effects_fill_no_more_than_the_smaller_factor():
    links = np.random.default_rng(0).random((150, 150)) < 0.15
    tree = elimination_tree(symmetric_pattern(sparse.block_array([[None, links], [links.T, None]])))
    assert max(map(len, tree.reaches)) < 150


def test_a_factor_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(memory, "MOST_ENTRIES", 1000)
    with pytest.raises(MemoryError, match="sparse Cholesky factor needs at least"):
        linalg.Sparse(np.random.default_rng(0).random((200, 200)) < 0.05)


@given(st.integers(1, 300), st.floats(0, 8))
def test_the_short_rows_of_a_rectangular_pattern_are_found_exactly(size, per_row):
    pattern = np.random.default_rng(size).random((50, size)) < per_row / size
    found, is_short = find_short_rows(Probed(pattern), size, 4)
    np.testing.assert_array_equal(is_short, pattern.sum(axis=1) <= 4)
    np.testing.assert_array_equal(found.toarray(), pattern & is_short[:, None])
