"""The structure that is found, and what happens when it is wrong or too large."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import scipy.linalg
from hypothesis import given
from hypothesis import strategies as st
from jax.scipy.stats import norm, poisson
from numpyro.infer.util import log_density
from scipy import stats

import numpyro_ode as npo
from numpyro_ode import linalg


def effects(first, second, y):
    scale = numpyro.sample("scale", dist.ImproperUniform(dist.constraints.positive, (), ()))
    a = numpyro.sample("a", dist.Normal(0, scale).expand([first.max() + 1]).to_event(1))
    b = numpyro.sample("b", dist.Normal(0, 0.5).expand([second.max() + 1]))
    numpyro.sample("y", dist.Poisson(jnp.exp(a[first] + b[second])), obs=y)


def rng():
    return np.random.default_rng(0)


DESIGNS = {
    "nested": (np.arange(60) // 4, np.arange(60) // 12, "Reordered(Blocks(count=5, width=4))"),
    "crossed": (*rng().integers(70, size=(2, 1500)), "Sparse(size=140"),
    "intercept": (
        np.arange(60) // 2,
        np.zeros(60, int),
        "Bordered(base=Diagonal(size=30), width=1)",
    ),
}


@pytest.mark.parametrize("name", DESIGNS)
def test_random_effects_match_a_dense_calculation(density, dense_laplace, name):
    first, second, structure = DESIGNS[name]
    y, split = rng().poisson(2, len(first)), first.max() + 1

    def expected(scale):
        def log_joint(x):
            a, b = x[:split], x[split:]
            prior = norm.logpdf(a, 0, scale).sum() + norm.logpdf(b, 0, 0.5).sum()
            return prior + poisson.logpmf(y, jnp.exp(a[first] + b[second])).sum()

        return dense_laplace(log_joint, np.zeros(split + second.max() + 1))

    marginal = npo.marginalize(effects, ["a", "b"])
    assert repr(marginal.prepared(first, second, y).structure).startswith(structure)
    value, gradient = density(marginal, first, second, y, gradient=True)(scale=0.8)
    below, above = expected(0.8 - 1e-5), expected(0.8 + 1e-5)
    np.testing.assert_allclose(value, (below + above) / 2, rtol=1e-9)
    np.testing.assert_allclose(gradient["scale"], (above - below) / 2e-5, rtol=1e-6)


@pytest.mark.slow
@given(st.integers(2, 150), st.floats(0.3, 4), st.integers(1, 3), st.booleans())
def test_random_designs_match_a_dense_calculation(dense_laplace, size, rows, width, intercept):
    generator = np.random.default_rng(size)
    index = generator.integers(size, size=(int(rows * size) + 1, width))
    slopes, y = generator.normal(size=index.shape), generator.poisson(3, len(index))

    def rate(z):
        return jnp.exp(jnp.sum(slopes * z[index], axis=1) + intercept * z[0])

    def model():
        z = numpyro.sample("z", dist.Normal(np.zeros(size)))
        numpyro.sample("y", dist.Poisson(rate(z)), obs=y)

    def log_joint(z):
        return norm.logpdf(z).sum() + poisson.logpmf(y, rate(z)).sum()

    value = npo.marginalize(model, "z").conditional({}).log_marginal
    np.testing.assert_allclose(value, dense_laplace(log_joint, np.zeros(size)), rtol=0, atol=1e-6)


def test_a_sum_to_zero_constraint_keeps_the_sparsity():
    y = rng().normal(size=40)

    def model(y):
        z = numpyro.sample("z", dist.ZeroSumNormal(1.5, (40,)))
        numpyro.sample("y", dist.Normal(z, 1), obs=y)

    marginal = npo.marginalize(model, "z").prepared(y)
    assert repr(marginal.structure).startswith("Constrained(Bordered(base=Diagonal")
    conditional = marginal.conditional({}, y)
    prior = 1.5**2 * (np.eye(40) - 1 / 40)
    expected = stats.multivariate_normal.logpdf(y, cov=prior + np.eye(40))
    np.testing.assert_allclose(conditional.log_marginal, expected)

    @jax.jit
    def weigh(conditional):
        draw, log_density = conditional.draw(y[::-1])
        return draw, conditional.log_joint(draw) - log_density, conditional.unravel(draw)["z"]

    draw, log_weight, free = weigh(conditional)
    np.testing.assert_allclose(log_weight, expected)
    np.testing.assert_allclose(dist.biject_to(dist.constraints.zero_sum(1))(free), draw)


def pairs(partner, y):
    z = numpyro.sample("z", dist.Normal(np.zeros(len(y))))
    numpyro.sample("y", dist.Normal(z + z[partner] / 2), obs=y)


def exact_pairs(partner, y):
    design = np.eye(len(y)) + np.eye(len(y))[partner] / 2
    return stats.multivariate_normal.logpdf(y, cov=design @ design.T + np.eye(len(y)))


def test_traced_data_need_a_known_structure_and_are_checked_against_it():
    y, partner, other = rng().normal(size=6), np.arange(6) ^ 1, (np.arange(6) + 3) % 6
    marginal = npo.marginalize(pairs, "z")
    traced = jax.jit(lambda *data: log_density(marginal, data, {}, {})[0])
    with pytest.raises(ValueError, match="they are traced"):
        traced(partner, y)
    marginal.prepared(partner, y)
    np.testing.assert_allclose(traced(partner, 2 * y), exact_pairs(partner, 2 * y))
    with pytest.warns(UserWarning, match="outside its assumed sparsity pattern"):
        assert traced(other, y) == -np.inf
    # Concrete data are looked at afresh.
    np.testing.assert_allclose(log_density(marginal, (other, y), {}, {})[0], exact_pairs(other, y))


@pytest.mark.parametrize("structure", ["dense", scipy.linalg.block_diag(*np.ones((3, 2, 2)))])
def test_a_declared_structure_serves_traced_data(structure):
    y, partner = rng().normal(size=6), np.arange(6) ^ 1
    marginal = npo.marginalize(pairs, "z", structure=structure)
    value = jax.jit(lambda *data: log_density(marginal, data, {}, {})[0])(partner, y)
    np.testing.assert_allclose(value, exact_pairs(partner, y))


def test_a_declared_structure_that_misses_an_entry_is_an_error():
    data = np.arange(6) ^ 1, np.ones(6)
    with pytest.raises(ValueError, match="outside its assumed sparsity pattern"):
        log_density(npo.marginalize(pairs, "z", structure=linalg.Diagonal(6)), data, {}, {})
    with pytest.raises(ValueError, match="`structure` has 5 rows"):
        npo.marginalize(pairs, "z", structure=linalg.Diagonal(5)).prepared(*data)


def test_a_prepared_model_refuses_data_of_another_shape():
    prepared = npo.marginalize(effects, "a", structure="dense").prepared(*np.ones((3, 4), int))
    with pytest.raises(ValueError, match="'y' has another shape"):
        log_density(prepared, tuple(np.ones((3, 5), int)), {}, {"scale": 1.0, "b": np.zeros(2)})


def test_new_values_give_the_same_structure_object():
    marginal, partner = npo.marginalize(pairs, "z"), rng().permutation(30)
    first, second = (marginal.prepared(partner, y).structure for y in rng().normal(size=(2, 30)))
    assert first is second


def test_a_link_is_found_behind_a_branch_a_zero_default_and_a_large_covariate():
    def model():
        rho = numpyro.param("rho", 0.0)
        slope = numpyro.sample("slope", dist.Normal())
        z = numpyro.sample("z", dist.Normal(np.zeros(6)))
        mean = jnp.stack([rho * z[0] * z[1], jax.nn.relu(-z[2]) * jax.nn.relu(-z[3])])
        numpyro.sample("y", dist.Normal(mean), obs=np.ones(2))
        numpyro.sample("k", dist.Bernoulli(logits=2e4 * slope + z[4] + z[5]), obs=1)

    assert npo.marginalize(model, "z").prepared().structure == linalg.Blocks(3, 2)


def test_links_are_found_in_any_units():
    metres = 5000 * np.arange(20.0)

    def model():
        length = numpyro.sample("length", dist.ImproperUniform(dist.constraints.positive, (), ()))
        kernel = jnp.exp(-((np.subtract.outer(metres, metres) / length) ** 2)) + 1e-6 * np.eye(20)
        f = numpyro.sample("f", dist.MultivariateNormal(np.zeros(20), 1e-18 * kernel))
        numpyro.sample("y", dist.Poisson(jnp.exp(1e9 * f)), obs=np.ones(20))

    assert npo.marginalize(model, "f").prepared().structure == linalg.Dense(20)


def test_a_dense_hessian_too_large_for_memory_is_refused_with_its_cause():
    def model():
        steps = numpyro.sample("steps", dist.Normal(np.zeros(20_000)))
        numpyro.sample("walk", dist.Normal(jnp.cumsum(steps)), obs=np.zeros(20_000))

    with pytest.raises(MemoryError, match=r"'steps' is dense.* by site 'walk'\. "):
        npo.marginalize(model, "steps").prepared()


@pytest.mark.filterwarnings("ignore:Out-of-support")
def test_missing_data_are_named():
    with pytest.raises(ValueError, match="site 'y' is NaN"):
        npo.marginalize(pairs, "z").prepared(np.arange(2), np.array([1, np.nan]))


def test_quadrature_is_refused_for_wide_groups_and_for_terms_that_span_groups():
    with pytest.raises(ValueError, match=r"has 12, which would take 5\^12 points"):
        npo.marginalize(pairs, "z", nodes=5).prepared(np.roll(np.arange(12), 1), np.ones(12))

    def summed():
        numpyro.factor("all", -jnp.sum(numpyro.sample("z", dist.Normal(np.zeros(3))) ** 4))

    with pytest.raises(ValueError, match="site 'all' sums over several"):
        npo.marginalize(summed, "z", nodes=5).prepared()
