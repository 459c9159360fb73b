from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optimistix as optx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.scipy.stats import norm, poisson
from scipy import optimize, stats

from numpyro_ode import Status, linalg, modes


@partial(jax.jit, static_argnums=0)
def laplace(log_joint, start):
    mode = modes.minimise(lambda z, _: -log_joint(z), start).value
    gaussian = modes.Laplace(mode, -jax.hessian(log_joint)(mode))
    return mode, gaussian.log_marginal(log_joint(mode))


def conjugate(z):
    return norm.logpdf(z) + norm.logpdf(1.0, z)


@pytest.mark.parametrize("start", [-100.0, 0.0, 0.5, 100.0])
def test_a_conjugate_normal_is_exact_from_any_start(start):
    np.testing.assert_allclose(laplace(conjugate, start), [0.5, -1.515512], atol=1e-6)


def test_a_large_count_is_reached_without_overflow():
    found = laplace(lambda z: norm.logpdf(z, 0, 2.5) + poisson.logpmf(183, jnp.exp(0.5 + z)), 0.0)
    np.testing.assert_allclose(found, [4.705364, -8.816337], atol=1e-6)


def test_precisions_of_many_sizes_give_the_exact_marginal():
    sd = np.logspace(-2, 0, 200)
    _, found = laplace(lambda z: jnp.sum(norm.logpdf(z) + norm.logpdf(1.0, z, sd)), jnp.zeros(200))
    assert found == pytest.approx(stats.norm(0, np.hypot(1, sd)).logpdf(1).sum(), abs=1e-8)


def test_it_leaves_a_stationary_maximum():
    mode, marginal = laplace(lambda z: norm.logpdf(z) + norm.logpdf(4.0, z**2), 0.0)
    np.testing.assert_allclose([abs(mode), marginal], [1.870829, -4.11347], atol=1e-5)


def test_no_jitter_reaches_a_tiny_curvature():
    _, marginal = laplace(lambda z: norm.logpdf(z, 0, 1e6) + norm.logpdf(0.0), 1.0)
    assert marginal == pytest.approx(-0.918939, abs=1e-6)


def test_it_leaves_a_saddle_whose_diagonal_is_positive():
    def objective(x, _):
        return x @ x / 2 + 3 * x[0] * x[1] + (x @ x) ** 2 / 4

    found = modes.minimise(objective, jnp.zeros(2)).value
    np.testing.assert_allclose(found * np.sign(found[0]), [1, -1])


def test_optimistix_runs_it_with_pytrees_and_aux():
    def objective(x, _):
        flat = jnp.append(x["head"], x["tail"])
        value = jnp.sum(100 * (flat[1:] - flat[:-1] ** 2) ** 2 + (1 - flat[:-1]) ** 2)
        return value + flat @ flat, {"sum": jnp.sum(flat)}

    start = {"head": jnp.array([-1.2, 1.0]), "tail": 0.5}
    found = optx.minimise(objective, modes.Newton(), start, has_aux=True)
    expected = optimize.minimize(
        lambda x: (optimize.rosen(x) + x @ x, optimize.rosen_der(x) + 2 * x),
        [-1.2, 1, 0.5],
        jac=True,
        tol=1e-12,
    ).x
    np.testing.assert_allclose(np.append(*found.value.values()), expected, atol=1e-7)
    assert found.aux["sum"] == pytest.approx(expected.sum())


WITH_MINIMUM_AT_ONE = [
    lambda z: jnp.exp(z) - np.e * z,
    lambda z: jnp.logaddexp(z - 1, 1 - z),
    lambda z: jnp.log1p((z - 1) ** 2),
    lambda z: -jnp.exp(-((z - 1) ** 2) / 50),
    lambda z: 1e4 + jnp.cosh(z - 1),
]
WITHOUT_MINIMUM = [
    lambda z: jnp.exp(-z),
    lambda z: jax.nn.softplus(-z),
    lambda z: 1 / (1 + z**2),
    lambda z: z**3,
    lambda z: z,
    lambda z: 0 * z,
]


@jax.jit
def in_other_units(start, unit, size):
    functions = WITH_MINIMUM_AT_ONE + WITHOUT_MINIMUM

    def objective(z, which):
        return size * jax.lax.switch(which, functions, z / unit)

    def search(which):
        return modes.minimise(objective, start * unit, which, max_steps=1000)

    return jax.lax.map(search, jnp.arange(len(functions)))


@pytest.mark.parametrize(("dtype", "decades"), [(np.float64, 12), (np.float32, 5)])
@given(start=st.integers(-150, 150), unit=st.floats(-1, 1), size=st.floats(-1, 1))
def test_the_verdict_does_not_depend_on_units(dtype, decades, start, unit, size):
    unit, size = 10 ** (decades * unit), 10 ** (decades * size)
    found, count = in_other_units(*map(dtype, (start / 10, unit, size))), len(WITH_MINIMUM_AT_ONE)
    np.testing.assert_allclose(found.value[:count] / unit, 1, rtol=np.finfo(dtype).eps ** 0.75)
    assert not found.ok[count:].any()


def test_it_descends_an_exponential_faster_than_one_unit_a_step():
    found = modes.minimise(lambda z, _: 100 * (jnp.exp(z) - z), 30.0)
    assert found.value == pytest.approx(0, abs=1e-12)
    assert found.steps < 25


def test_unidentified_unknowns_are_not_a_minimum():
    found = modes.minimise(lambda x, _: (0.1 * x[0] + 0.3 * x[1] - 1) ** 2, jnp.zeros(2))
    assert found.status == Status.NOT_A_MINIMUM
    assert np.isnan(found.value).all()


def test_a_structure_scales_to_many_unknowns_and_must_fit():
    counts = jnp.arange(1.0, 50_001.0)

    def objective(z, _):
        return jnp.sum(jnp.exp(z) - counts * z)

    solver = modes.Newton(structure=linalg.Diagonal(50_000))
    found = modes.minimise(objective, jnp.full(50_000, 8.0), solver=solver)
    np.testing.assert_allclose(found.value, np.log(counts), atol=1e-10)
    with pytest.raises(ValueError, match="50000 rows, but there are 3"):
        modes.minimise(lambda z, _: z @ z, jnp.zeros(3), solver=solver)


def test_a_dense_hessian_too_large_to_hold_is_refused():
    with pytest.raises(ValueError, match="`structure`"):
        modes.minimise(lambda z, _: z @ z, jnp.zeros(100_000))
