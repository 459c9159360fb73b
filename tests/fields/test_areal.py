import json

import jax
import numpy as np
import numpyro
import pytest
from numpyro import handlers
from numpyro.infer import Predictive
from numpyro.infer.reparam import TransformReparam
from scipy import sparse

from numpyro_ode.fields import BYM2, ICAR, Graph


@pytest.mark.parametrize("is_scaled", [False, True])
def test_each_component_sums_to_zero_and_an_island_stands_alone(
    assert_gaussian, archipelago, is_scaled
):
    edges, plain, scaled, constraints = archipelago
    field = ICAR(edges, 0.5, scaled=is_scaled)
    assert_gaussian(field, 4 * (scaled if is_scaled else plain), constraints)


def test_bym2_blends_noise_with_the_scaled_field(assert_gaussian, archipelago):
    edges, _, scaled, constraints = archipelago
    residual = np.hstack([np.eye(24), -2 * np.sqrt(0.3) * np.eye(24)]) / (2 * np.sqrt(0.7))
    precision = residual.T @ residual + np.kron(np.diag([0, 1]), scaled)
    assert_gaussian(BYM2(edges, 2.0, 0.3), precision, np.hstack([0 * constraints, constraints]))


def test_bym2_can_be_non_centred_in_a_plate(archipelago):
    edges, _, scaled, _ = archipelago

    @handlers.reparam(config={"b": TransformReparam()})
    def model():
        with numpyro.plate("years", 2):
            numpyro.sample("b", BYM2(edges, np.array([1.0, 3.0]), 0.8))

    effects = Predictive(model, num_samples=10_000)(jax.random.key(0))["b"][:, :, 0]
    expected = np.outer([1, 9], 0.2 + 0.8 * np.diag(np.linalg.pinv(scaled)))
    np.testing.assert_allclose(effects.var(axis=0), expected, rtol=0.06)


def test_the_scaling_is_r_inlas(reference):
    data = json.loads((reference / "scotland_lip_cancer" / "data.json").read_text())
    edges = data["edges_geobugs"]
    x = np.linspace(-1, 1, 56)
    scaled, plain = ICAR(edges, scaled=True), ICAR(edges, data["scale_geobugs"] ** -0.5)
    np.testing.assert_allclose(jax.jit(scaled.log_prob)(x), jax.jit(plain.log_prob)(x), rtol=1e-9)


def test_every_form_of_a_graph_is_read_alike():
    adjacency = np.array([[0, 1, 0, 0], [1, 0, 1, 0], [0, 1, 0, 0], [0, 0, 0, 0]])
    once, both = [(1, 0), (1, 2)], np.argwhere(adjacency)
    for form in (once, both, both * 1.0, adjacency, adjacency > 0, sparse.coo_matrix(adjacency)):
        np.testing.assert_array_equal(Graph(form, 4).adjacency.toarray(), adjacency)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            (sparse.eye_array(3, k=1),),
            r"symmetric, but entry \(0, 1\) is 1 and entry \(1, 0\) is 0",
        ),
        (([(0, 1), (1, 0), (1, 2)],), r"asymmetric.*\(1, 2\) without \(2, 1\)"),
        (([(0, 1), (1, 3)], 3), "node 3, but the nodes are 0 to 2"),
        (([(0, 1), (1, -1)],), "node -1"),
        (([(1, 2), (2, 3)],), "numbered from zero"),
        (([(0, 1), (0, 1)],), "listed twice"),
        (([(0, 1), (1, 1)],), "Node 1 is its own neighbour"),
        (([(0, 1.5)],), "whole numbers"),
        ((np.zeros((2, 5)),), r"shape \(edges, 2\)"),
        ((np.eye(3) - 1,), "negative"),
        ((1 - np.eye(3), 4), "3 rows"),
    ],
)
def test_a_bad_graph_gets_a_plain_error(arguments, message):
    with pytest.raises(ValueError, match=message):
        Graph(*arguments)
