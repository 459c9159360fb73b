"""Chains, points and blocks on several devices, in two real processes."""

import json
import sys

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from numpyro.infer.util import log_density
from scipy import stats

import numpyro_ode as npo
from numpyro_ode.infer import density

GROUP = np.arange(21) % 7
X, Y = np.random.default_rng(0).normal(size=(2, 21))
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def slopes():
    sd = numpyro.sample("sd", dist.LogNormal(0, 0.5))
    u = numpyro.sample("u", dist.Normal(0, sd).expand([7, 2]))
    numpyro.sample("y", dist.Normal(u[GROUP, 0] + u[GROUP, 1] * X), obs=Y)


def decays():
    typical = numpyro.sample("typical", dist.Normal(-1, 0.5))
    u = numpyro.sample("u", dist.Normal(typical, 0.3).expand([7]))
    y = npo.odeint("x", lambda t, y, u: -jnp.exp(u) * y, 1.0, X**2, u, subject=GROUP)
    numpyro.sample("y", dist.Normal(y, 0.1), obs=np.exp(-0.4 * X**2) + Y / 10)


def one_mean():
    numpyro.sample("y", dist.Normal(numpyro.sample("a", dist.Normal())), obs=1.0)


def draws(model, name, **options):
    fit = npo.mcmc(model, **{"chains": 3, "draws": 150, "warmup": 50} | options, progress=False)
    return fit.posterior[name].to_numpy().tolist()


def integrated(model):
    """INLA's summary of the latents, and how many evaluations this process made."""
    calls, evaluator = [], density.Density.evaluator

    def counting(self):
        evaluate = evaluator(self)
        return lambda *point: calls.append(None) or evaluate(*point)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(density.Density, "evaluator", counting)
        fit = npo.inla(npo.marginalize(model, "u"), draws=50, progress=False)
    return fit.summary["u"].to_numpy().tolist(), len(calls)


def dealt_out():
    from numpyro_ode.infer.mcmc import nuts  # BlackJAX must be imported after `initialize`.

    jax.default_backend = lambda: "gpu"  # So that the two devices count as two.
    chunks, first_rows = [], nuts.first_rows

    def watched(rows, count):
        chunks.append((rows.lp.device.id, count))
        return first_rows(rows, count)

    nuts.first_rows = watched
    report = {"a": draws(one_mean, "a"), "chunks": chunks, "inla": integrated(slopes)}
    with pytest.raises(ValueError, match="another seed"):
        draws(one_mean, "a", seed=jax.process_index())
    with pytest.raises(ValueError, match="another model"):
        draws([one_mean, slopes][jax.process_index()], "a")
    return report


def test_two_processes_with_two_devices_each_share_chains_and_points(two_processes):
    reports = two_processes(__file__, "dealt_out", devices=2)
    alone, (summary, evaluations) = draws(one_mean, "a"), integrated(slopes)
    for report in reports:
        assert_array_equal(report["a"], alone)
        assert_allclose(report["inla"][0], summary, rtol=1e-9)
        assert report["inla"][1] < 0.65 * evaluations
    assert [sum(count for _, count in report["chunks"]) for report in reports] == [400, 200]
    assert len({device for report in reports for device, _ in report["chunks"]}) >= 3


def blocks():
    marginal = npo.marginalize(slopes, "u")
    with jax.set_mesh(jax.sharding.Mesh(jax.devices(), ("blocks",))):
        both = jax.value_and_grad(lambda sd: log_density(marginal, (), {}, {"sd": sd})[0])
        program = jax.jit(both).lower(0.7).compile()
        conditional = marginal.conditional({"sd": 0.7})
        assert_allclose(conditional.hessian(conditional.mode).diagonal()[::2], 3 + 0.7**-2)
        return program.as_text().count("f64[4,2,2]"), *map(float, program(0.7))


def test_two_processes_share_the_blocks_of_a_marginal(two_processes):
    def exact(sd):
        covariance = sd**2 * (GROUP[:, None] == GROUP) * (1 + np.outer(X, X)) + np.eye(21)
        return stats.multivariate_normal(cov=covariance).logpdf(Y) + stats.lognorm(0.5).logpdf(sd)

    for arrays_of_half_the_blocks, value, slope in two_processes(__file__, "blocks"):
        assert arrays_of_half_the_blocks
        assert_allclose(value, exact(0.7), rtol=1e-10)
        assert_allclose(slope, (exact(0.70001) - exact(0.69999)) / 2e-5, rtol=1e-6)


def engines():
    marginal = npo.marginalize(decays, "u")
    fit = npo.laplace(marginal, draws=100, starts=2, progress=False)
    found = npo.check(marginal, None, fit, progress=False)
    predicted = npo.predict(marginal, None, fit).posterior["x"].mean()
    typical = draws(decays, "typical", chains=2)
    figures = fit.attrs["log_density"], found.shifts["all"]["typical"], float(predicted)
    return figures, np.mean(typical), integrated(slopes)[0]


def engines_on_a_mesh():
    with jax.set_mesh(jax.make_mesh((2,), ("subjects",))):
        return engines()


@pytest.mark.slow
def test_every_engine_runs_on_a_mesh_across_two_processes(two_processes):
    reports, alone = two_processes(__file__, "engines_on_a_mesh"), engines()
    assert reports[0] == reports[1]
    for ours, expected, tolerance in zip(reports[0], alone, [1e-4, 0.05, 1e-6], strict=True):
        assert_allclose(ours, expected, atol=tolerance)


if __name__ == "__main__":
    _, address, rank, task = sys.argv
    jax.config.update("jax_enable_x64", True)
    jax.distributed.initialize(address, 2, int(rank), coordinator_bind_address=address)
    print(json.dumps(globals()[task]()))
