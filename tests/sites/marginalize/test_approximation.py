"""Values and derivatives with closed forms, and the options that change them."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer.util import log_density
from scipy import stats

import numpyro_ode as npo


def single(scale, likelihood, y):
    def model():
        z = numpyro.sample("z", dist.Normal(0, scale))
        numpyro.sample("y", likelihood(z), obs=y)

    return model


def squared(y):
    z = numpyro.sample("z", dist.Normal())
    numpyro.sample("y", dist.Normal(z**2, 1), obs=y)


def linear(y):
    scale = numpyro.sample("scale", dist.ImproperUniform(dist.constraints.positive, (), ()))
    with numpyro.plate("rows", len(y)):
        z = numpyro.sample("z", dist.Normal(0, scale))
        numpyro.sample("y", dist.Normal(z, 1), obs=y)


@pytest.mark.parametrize("start", [-100, 0, 0.5, 100])
def test_a_gaussian_is_exact_from_any_start(start):
    marginal = npo.marginalize(single(1, dist.Normal, 1.0), "z", start={"z": start})
    conditional = marginal.conditional({})
    np.testing.assert_allclose(conditional.mode, [0.5])
    np.testing.assert_allclose(conditional.log_marginal, -1.515512, atol=1e-6)


def test_a_large_count_does_not_overflow():
    model = single(2.5, lambda z: dist.Poisson(jnp.exp(0.5 + z)), 183)
    conditional = npo.marginalize(model, "z").conditional({})
    np.testing.assert_allclose(conditional.mode, [4.705364], atol=1e-6)
    np.testing.assert_allclose(conditional.log_marginal, -8.816337, atol=1e-6)


def test_groups_of_very_different_scales_are_each_exact():
    noise = np.geomspace(0.01, 1, 200)
    model = single(np.ones(200), lambda z: dist.Normal(z, noise), np.ones(200))
    conditional = npo.marginalize(model, "z").conditional({})
    expected = stats.norm.logpdf(1, 0, np.sqrt(1 + noise**2))
    np.testing.assert_allclose(conditional.log_marginals, expected, atol=1e-10)
    np.testing.assert_allclose(conditional.log_marginal, expected.sum(), rtol=0, atol=1e-8)


# At the mode z^2 = 3.5 the exact curvature is 14, and the Gauss-Newton one 15.
@pytest.mark.parametrize(
    ("options", "value"),
    [
        ({}, -4.11347),
        ({"adjoint": npo.modes.KStep(2)}, -4.11347),
        ({"curvature": "gauss-newton"}, -4.11347 + np.log(14 / 15) / 2),
    ],
)
def test_the_search_leaves_a_saddle_and_the_mode_moves_with_the_exact_hessian(options, value):
    marginal = npo.marginalize(squared, "z", **options).prepared(4.0)

    def results(y):
        conditional = marginal.conditional({}, y)
        return jnp.abs(conditional.mode[0]), conditional.log_marginal

    (mode, log_marginal), (slope, change) = jax.jit(lambda y: jax.jvp(results, (y,), (1.0,)))(4.0)
    np.testing.assert_allclose([mode, slope], [1.870829, 0.267261], atol=1e-6)
    np.testing.assert_allclose(log_marginal, value, atol=1e-5)
    curvature = 15 if "curvature" in options else 14
    np.testing.assert_allclose(change, -0.5 - 2 / curvature, atol=1e-6)


def test_no_jitter_reaches_the_determinant(density):
    marginal = npo.marginalize(single(1e6, lambda z: dist.Normal(), 0.0), "z")
    np.testing.assert_allclose(density(marginal)(), -0.918939, atol=1e-6)


@pytest.mark.parametrize(("nodes", "expected"), [(1, -0.764226), (150, np.log(0.5))])
def test_quadrature_goes_from_laplace_to_the_integral(density, nodes, expected):
    marginal = npo.marginalize(single(5, lambda z: dist.Bernoulli(logits=z), 1), "z", nodes=nodes)
    np.testing.assert_allclose(density(marginal)(), expected, atol=1e-6)


def test_quadrature_covers_groups_of_unequal_widths(density):
    def model():
        z = numpyro.sample("z", dist.Normal(0, jnp.array([0.6, 0.8, 1.0])))
        logits = jnp.stack([z[0] + z[2], z[1]])
        numpyro.sample("y", dist.Bernoulli(logits=logits), obs=np.ones(2))

    # By symmetry each success has probability one half.
    marginal = npo.marginalize(model, "z", nodes=20)
    np.testing.assert_allclose(density(marginal)(), np.log(0.25), atol=1e-8)


def test_second_derivatives_are_exact():
    y = np.array([0.3, -1.2, 2.0])
    marginal = npo.marginalize(linear, "z")
    second = jax.jit(jax.hessian(lambda s: log_density(marginal, (y,), {}, {"scale": s})[0]))
    exact = jax.hessian(lambda s: jax.scipy.stats.norm.logpdf(y, 0, jnp.sqrt(1 + s**2)).sum())
    np.testing.assert_allclose(second(0.7), exact(0.7))


def test_gauss_newton_counts_a_scale_that_depends_on_the_latent():
    model = single(1, lambda z: dist.Normal(z, jnp.exp(z / 2)), 1.5)
    conditional = npo.marginalize(model, "z", curvature="gauss-newton").conditional({})
    expected = 1 + np.exp(-conditional.mode) + 1 / 2
    np.testing.assert_allclose(conditional.cholesky.matrix.diagonal(), expected)


def test_scoring_many_latents_leaves_a_saddle_and_hands_over_when_it_is_slow():
    def model(y):
        numpyro.sample("y", dist.Normal(numpyro.sample("z", dist.Normal(np.zeros(20))) ** 2), obs=y)

    marginal = npo.marginalize(model, "z", curvature="gauss-newton", structure="dense")
    mode = jax.jit(lambda y: marginal.conditional({}, y).mode)
    # At y = 0.505 the exact curvature is a fiftieth of the Gauss-Newton one.
    for y in (4.0, 0.505):
        np.testing.assert_allclose(np.abs(mode(y)), np.sqrt(y - 0.5), atol=1e-5)


def test_a_start_at_the_mode_takes_one_evaluation():
    y = np.array([0.3, -1.2, 2.0])
    marginal = npo.marginalize(linear, "z").prepared(y)
    start = jnp.array([y[0] / 2, y[1] / 2, np.nan])
    conditional = marginal.starting_at(start).conditional({"scale": 1.0}, y)
    np.testing.assert_array_equal(conditional.evaluations, [1, 1, 2])
    np.testing.assert_allclose(conditional.mode, y / 2)


def test_float32_is_kept(density):
    with jax.enable_x64(False):
        y = np.linspace(-2, 2, 30, dtype=np.float32)
        value, gradient = density(npo.marginalize(linear, "z"), y, gradient=True)(scale=1.0)
    assert value.dtype == np.float32
    np.testing.assert_allclose(value, stats.norm.logpdf(y, 0, np.sqrt(2)).sum(), rtol=1e-5)
    np.testing.assert_allclose(gradient["scale"], np.sum(y**2 / 4 - 0.5), rtol=1e-4)


def test_a_failed_group_is_named_and_leaves_the_others_alone(density):
    def model():
        a = numpyro.sample("a", dist.Normal(np.ones(3)))
        z = numpyro.sample("z", dist.ImproperUniform(dist.constraints.real, (3,), ()))
        numpyro.factor("bowl", -a * z**2 / 2 + z)

    marginal, a = npo.marginalize(model, "z").prepared(), np.array([2.0, -1.0, 4.0])
    with pytest.raises(RuntimeError, match=r"mode of z\[1\] failed"):
        marginal.conditional({"a": a})
    conditional = jax.jit(lambda a: marginal.conditional({"a": a}))(a)
    np.testing.assert_allclose(conditional.mode[::2], 1 / a[::2])
    np.testing.assert_array_equal(np.isnan(conditional.log_marginals), [False, True, False])
    assert log_density(marginal, (), {}, {"a": a})[0] == -np.inf
