"""Long runs: Ctrl-C, checkpoints and memory."""

import io
import os
import shutil
import signal
import sqlite3
import time
import tracemalloc
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import numpyro_ode as npo
from numpyro_ode.infer.mcmc import nuts, sampling


@pytest.fixture(scope="module")
def unbroken(line):
    return npo.mcmc(line.model, line.data, progress=False)


@pytest.fixture
def _interruptible():
    """A shell starts a background job with Ctrl-C ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.usefixtures("_interruptible")
def test_ctrl_c_returns_the_draws_so_far(line, unbroken, monkeypatch):
    keep = sampling._Attempt.keep

    def keep_then_interrupt(self, chain, *args):
        keep(self, chain, *args)
        if chain == 0 and self.done[0] == 300:
            os.kill(os.getpid(), signal.SIGINT)
            time.sleep(0.2)

    monkeypatch.setattr(sampling._Attempt, "keep", keep_then_interrupt)
    with pytest.warns(UserWarning, match="Interrupted|effective|disagree"):
        partial = npo.mcmc(line.model, line.data, progress=False)
    count = partial.posterior.sizes["draw"]
    assert (partial.attrs["partial"], unbroken.attrs["partial"]) == (1, 0)
    assert 100 <= count <= 300
    for group in ("posterior", "posterior_predictive", "sample_stats"):
        assert partial[group].equals(unbroken[group].isel(draw=slice(count)))


@pytest.mark.parametrize("iteration", [30, 500], ids=["in the warm-up", "while sampling"])
def test_a_killed_run_resumes_to_the_same_draws(line, unbroken, tmp_path, monkeypatch, iteration):
    path, computed = tmp_path / "run.checkpoint", []
    first_rows = nuts.first_rows
    monkeypatch.setattr(nuts, "first_rows", lambda r, n: computed.append(n) or first_rows(r, n))
    npo.mcmc(line.model, line.data, checkpoint=path, progress=False)
    total = sum(computed)
    with sqlite3.connect(path) as file:  # What a kill leaves: the chains at different points.
        file.execute("DELETE FROM chunks WHERE iteration > ? + 20 * chain", [iteration])
    file.close()
    computed.clear()
    resumed = npo.mcmc(line.model, line.data, checkpoint=path, progress=False)
    assert 0 < sum(computed) < total - 4 * iteration
    for group in unbroken.children:
        assert resumed[group].equals(unbroken[group])


def test_a_checkpoint_of_another_run_is_refused(line, tmp_path):
    options = {"checkpoint": tmp_path / "run.checkpoint", "progress": False}
    npo.mcmc(line.model, line.data, **options)
    with pytest.raises(ValueError, match="other data"):
        npo.mcmc(line.model, line.data | {"y": line.data["y"] + 1e-9}, **options)
    with pytest.raises(ValueError, match="another seed"):
        npo.mcmc(line.model, line.data, seed=1, **options)
    with pytest.raises(ValueError, match="another model"):
        npo.mcmc(numpyro.handlers.scale(line.model, 2.0), line.data, **options)
    with pytest.raises(ValueError, match="another model"):
        npo.mcmc(numpyro.handlers.condition(line.model, {"a": 1.0}), line.data, **options)
    with sqlite3.connect(options["checkpoint"]) as file:
        file.execute("UPDATE run SET value = 'numpyro_ode checkpoint 0' WHERE name LIKE '%format'")
    file.close()
    with pytest.raises(ValueError, match="another format"):
        npo.mcmc(line.model, line.data, **options)


def population(time, subject, conc):
    typical = numpyro.sample("typical", dist.Normal(-1.0, 1.0))
    omega = numpyro.sample("omega", dist.LogNormal(-1.0, 0.5))
    log_k = numpyro.sample("log_k", dist.Normal(typical, omega).expand([2]))
    y = npo.odeint("y", lambda t, y, k: -k * y, 5.0, time, jnp.exp(log_k), subject=subject)
    numpyro.sample("conc", dist.Normal(y, 0.2), obs=conc)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_checkpoint_of_version_0_1_opens_whole(tmp_path, monkeypatch):
    path = shutil.copy(Path(__file__).with_name("format1.checkpoint"), tmp_path)
    with sqlite3.connect(path) as file:
        rows = file.execute("SELECT arrays FROM chunks ORDER BY iteration").fetchall()
    file.close()
    positions = np.concatenate([np.load(io.BytesIO(row))["arr_11"] for (row,) in rows])
    monkeypatch.setattr(nuts, "first_rows", lambda *_: pytest.fail("It sampled again."))
    data = {"time": [1.0, 3.0, 1.0, 3.0], "subject": [0, 0, 1, 1], "conc": [3.4, 1.6, 3.9, 2.2]}
    fit = npo.mcmc(population, data, chains=1, draws=30, checkpoint=path, progress=False)
    np.testing.assert_array_equal(fit.posterior["log_k"][0], positions[-30:, 2:])


def test_a_file_that_is_no_checkpoint_is_left_alone(line, tmp_path):
    path = tmp_path / "data.csv"
    path.write_text("x,y\n" * 100)
    with pytest.raises(ValueError, match=r"Cannot use .*data\.csv"):
        npo.mcmc(line.model, line.data, checkpoint=path, progress=False)
    assert path.read_text() == "x,y\n" * 100


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_working_memory_does_not_grow_with_the_draws():
    def model():
        x = numpyro.sample("x", dist.Normal(np.ones(1000)))
        numpyro.deterministic("total", x.sum())

    def peak(draws):
        tracemalloc.start()
        npo.mcmc(model, chains=2, draws=draws, starts=1, warmup=60, omit=["x"], progress=False)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak

    npo.mcmc(model, chains=2, draws=10, starts=1, warmup=60, omit=["x"], progress=False)
    positions = 2 * 1500 * 1000 * 8
    assert peak(2000) - peak(500) < positions / 5
