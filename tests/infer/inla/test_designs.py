"""The rules of integration, on densities that are known in closed form."""

import itertools

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from scipy import special, stats

from numpyro_ode.infer.density import Point
from numpyro_ode.infer.inla import designs, quality
from numpyro_ode.infer.inla.cubature import central_composite, evenly
from numpyro_ode.infer.inla.mixture import Mixture
from numpyro_ode.infer.search import Peak
from numpyro_ode.infer.warn import collected_warnings


def integrate(design, log_density, mode, covariance, is_costly=False):
    def evaluate(x, near=None):
        steps = 1e-6 * np.eye(len(x))
        if not np.isfinite(value := log_density(x)):
            return Point(x, value, 0 * x, np.zeros(0))
        slopes = [(log_density(x + step) - value) / 1e-6 for step in steps]
        return Point(x, value, np.nan_to_num(slopes, neginf=0), np.zeros(0))

    peak = Peak(evaluate(np.array(mode, float)), np.linalg.cholesky(covariance), np.zeros(0, bool))
    found = design(evaluate, peak, is_costly)
    return found, found.quantiles(evenly(len(mode), 2**13))[0]


def log_gamma(x, shape):
    return shape * x - np.exp(x) - special.gammaln(shape)


@pytest.mark.parametrize(("is_costly", "error"), [(False, 0.005), (True, 0.03)])
def test_a_grid_follows_a_long_tail_round_a_bend(is_costly, error):
    def log_density(x):
        return log_gamma(x[0], 1.0) - (x[1] - 0.2 * x[0] ** 2) ** 2 / 2 - np.log(2 * np.pi) / 2

    found, points = integrate(designs.grid, log_density, [0, 0], np.eye(2), is_costly)
    assert found.log_evidence == pytest.approx(0, abs=error)
    assert stats.kstest(points[:, 0], stats.loggamma(1).cdf).statistic < error
    assert stats.kstest(points[:, 1] - 0.2 * points[:, 0] ** 2, stats.norm.cdf).statistic < error
    mean = found.weights @ [point.position[0] for point in found.points]
    assert mean == pytest.approx(-np.euler_gamma, abs=3 * error)


@pytest.mark.parametrize("centre", [0.0, 1.1])
def test_a_grid_is_refined_for_a_spike_on_a_node_or_between_two(centre):
    def log_density(x):
        return np.log(stats.norm.pdf(x[0]) / 2 + stats.norm(centre, 0.15).pdf(x[0]) / 2)

    found, points = integrate(designs.grid, log_density, [0], np.eye(1))
    assert found.log_evidence == pytest.approx(0, abs=5e-3)
    assert points.var() == pytest.approx((1 + 0.15**2) / 2 + centre**2 / 4, rel=0.01)


def test_a_grid_stops_at_an_edge_of_the_density_and_says_so():
    def log_density(x):
        return stats.norm.logpdf(x[0]) if x[0] > -0.8 else -np.inf

    found, points = integrate(designs.grid, log_density, [0], np.eye(1))
    assert points.mean() == pytest.approx(stats.truncnorm(-0.8, np.inf).mean(), abs=0.05)
    with pytest.warns(UserWarning, match="has an edge"), collected_warnings():
        quality.judge_design(found, "grid")


def test_a_composite_design_finds_a_skewed_direction_among_correlated_ones():
    def log_density(x):
        return log_gamma(x[3], 2.0) + np.sum(-((x[:3] - x[3]) ** 2) - np.log(np.pi) / 2)

    covariance = 0.5 + np.diag([0.5, 0.5, 0.5, 0])
    found, points = integrate(designs.composite, log_density, [np.log(2)] * 4, covariance)
    assert found.log_evidence == pytest.approx(0, abs=0.01)
    assert stats.kstest(points[:, 3], stats.loggamma(2).cdf).statistic < 0.01
    means = found.weights @ [point.position for point in found.points]
    np.testing.assert_allclose(means, special.digamma(2), atol=0.03)


def test_a_funnel_that_a_composite_design_misses_gets_a_warning():
    def log_density(x):
        return -(x[0] ** 2) / 2 - np.sum(x[1:] ** 2) * np.exp(-2 * x[0]) / 2 - 2 * x[0]

    covariance = np.diag(np.exp([0, -4, -4]))
    found, _ = integrate(designs.composite, log_density, [-2, 0, 0], covariance)
    with pytest.warns(UserWarning, match="poor.*grid"), collected_warnings():
        quality.judge_design(found, "ccd")


@pytest.mark.parametrize("size", [1, 2, 5, 8, 9, 30])
def test_a_composite_design_has_the_moments_of_a_standard_normal(size):
    nodes, weights = central_composite(size)
    assert len(nodes) <= max(81, 10 * size)
    np.testing.assert_allclose(weights @ nodes, 0, atol=1e-12)
    np.testing.assert_allclose(weights * nodes.T @ nodes, np.eye(size), atol=1e-12)
    for axes in itertools.combinations(range(size), 3):
        assert weights @ nodes[:, axes].prod(axis=1) == pytest.approx(0, abs=1e-12)


@given(st.integers(0, 1000), st.sampled_from([0.025, 0.5, 0.975]))
@example(97, 0.5)  # The search passes through a gap between components.
@example(400, 0.5)
def test_a_mixtures_quantile_has_its_level(seed, level):
    rng = np.random.default_rng(seed)
    means, sds = rng.normal(0, 3, (4, 1)), np.exp(rng.normal(size=(4, 1)))
    widths, weights = rng.uniform(0.01, 0.4, (4, 1)), rng.dirichlet(np.ones(4))
    shapes = stats.lognorm(widths)
    mixture = Mixture(weights, means, sds, shapes.stats("s"))
    standard = (mixture.quantile(level) - means) / sds
    found = weights @ shapes.cdf(shapes.mean() + shapes.std() * standard)
    assert found == pytest.approx([level], abs=1e-3)


def test_smoothing_turns_a_row_of_spikes_into_the_curve_behind_them():
    nodes = 0.75 * np.arange(-7.0, 8)[:, None]
    weights = special.softmax(-(nodes[:, 0] ** 2) / 2)
    smoothed = Mixture(weights, nodes, 1e-6 + 0 * nodes, 0 * nodes).smoothed(0.3)
    assert smoothed.quantile(0.975) == pytest.approx([1.96], abs=0.005)
