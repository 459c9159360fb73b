"""A model that cannot be fitted gets an error that names the cause."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import numpyro_ode as npo


def discrete():
    numpyro.sample("k", dist.Poisson(1.0))


def subsampled():
    with numpyro.plate("rows", 10, subsample_size=2):
        numpyro.sample("x", dist.Normal())


def all_observed():
    numpyro.sample("y", dist.Normal(), obs=1.0)


def positive(y):
    numpyro.sample("y", dist.LogNormal(numpyro.sample("a", dist.Normal())), obs=y)


def no_gradient():
    a = numpyro.sample("a", dist.Normal())
    numpyro.factor("root", jnp.sqrt(0 * a))


def decay(ts):
    npo.odeint("y", lambda t, y, k: -k * y, 1.0, ts, numpyro.sample("k", dist.LogNormal()))


@pytest.mark.filterwarnings("ignore:Out-of-support")
@pytest.mark.parametrize(
    ("model", "data", "message"),
    [
        (discrete, None, "'k' is discrete"),
        (subsampled, None, "'rows' subsamples"),
        (all_observed, None, "no unknowns"),
        (positive, {"y": [1.0, None]}, "'y' contain NaN"),
        (positive, {"y": [1.0, -1.0]}, r"y\[1\] is -inf"),
        (no_gradient, None, "gradient. It is NaN or infinite in a"),
        (decay, {"ts": [1.0, np.nan]}, r"ts\[1\] = nan"),
    ],
)
def test_the_cause_is_named(model, data, message):
    with pytest.raises(ValueError, match=message):
        npo.laplace(model, data, progress=False)


def test_data_that_are_not_named_are_refused():
    with pytest.raises(TypeError, match="`data` must be a dict"):
        npo.laplace(positive, np.ones(2), progress=False)


def test_data_of_the_wrong_kind_or_shape_name_their_site():
    def model(y):
        numpyro.sample("y", dist.Normal(numpyro.sample("a", dist.Normal().expand([3]))), obs=y)

    with pytest.raises(TypeError, match="site 'y' are not an array of numbers"):
        npo.laplace(model, {"y": ["1", "2", "."]}, progress=False)
    with pytest.raises(ValueError, match=r"'y' has data of shape \(2,\)"):
        npo.laplace(model, {"y": [1.0, 2.0]}, progress=False)


def test_a_column_against_a_row_is_refused():
    def model(y):
        numpyro.sample("y", dist.Normal(numpyro.sample("a", dist.Normal().expand([3]))), obs=y)

    with pytest.raises(ValueError, match="every datum is compared with every prediction"):
        npo.laplace(model, {"y": np.ones((3, 1))}, progress=False)


def test_starts_are_retried_until_one_has_a_density():
    def model():
        a = numpyro.sample("a", dist.Normal())
        numpyro.factor("narrow", jnp.where(jnp.abs(a - 0.3) < 0.02, -1e5 * (a - 0.3) ** 2, -np.inf))

    assert npo.laplace(model, draws=0, progress=False).estimate.a == pytest.approx(0.3, abs=1e-5)
