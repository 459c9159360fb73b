"""One fit in a fresh process, for `fit.py`: fit_once.py ENGINE MODEL DRAWS [again]."""

import contextlib
import json
import os
import statistics
import sys
import time
from pathlib import Path

import harness

BEGAN = time.perf_counter()


def timed_calls(call, is_repeated):
    import jax

    if is_repeated or "JAX_COMPILATION_CACHE_DIR" in os.environ:
        harness.import_all()
    report, events = {}, []
    jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
    fit, report["call"] = harness.timed(call)
    report["whole"] = time.perf_counter() - BEGAN
    if is_repeated:
        report["again"] = statistics.median(harness.timed(call)[1] for _ in range(5))
    report["misses"] = sum(event.endswith("cache_misses") for event in events)
    return report, {site: fit.posterior[site].to_numpy() for site in fit.log_prior}


def ours(problem, draws):
    from fit_models import with_odeint

    import numpyro_ode as npo

    data = problem.load()[0] | {"solve": with_odeint}
    return npo.mcmc(problem.model, data, seed=1, draws=draws, progress=False)


def readme():
    text, names = (Path(__file__).parents[1] / "README.md").read_text(encoding="utf-8"), {}
    with contextlib.redirect_stdout(sys.stderr):
        exec(text.split("```python")[1].split("```")[0], names)
    return names["exact"]


def by_hand(problem, draws):
    import jax
    import numpyro
    from fit_models import with_diffrax
    from numpyro.infer import MCMC, NUTS, init_to_value

    numpyro.enable_x64()
    start = init_to_value(values={name: jax.numpy.array(v) for name, v in problem.start.items()})
    kernel = NUTS(problem.model, dense_mass=problem.metric == "dense_e", init_strategy=start)
    # One chain: diffrax's default adjoint fails under `pmap`.
    sampler = MCMC(kernel, num_warmup=300, num_samples=draws, progress_bar=False)
    arguments = problem.load()[0] | {"solve": with_diffrax}
    sampler.run(jax.random.key(1), **arguments)
    samples = jax.device_get(sampler.get_samples(group_by_chain=True))
    finished = time.perf_counter()
    # The time of the sampling alone, from further draws by the compiled kernel.
    step = jax.jit(lambda state: kernel.sample(state, (), arguments))
    state = jax.block_until_ready(step(sampler.last_state))
    began = time.perf_counter()
    for _ in range(draws // 4):
        state = jax.block_until_ready(step(state))
    return {"sampling": 4 * (time.perf_counter() - began), "whole": finished - BEGAN}, samples


if __name__ == "__main__":
    from fit_models import PROBLEMS

    engine, name, draws = sys.argv[1], sys.argv[2], int(sys.argv[3])
    if engine == "numpyro":
        report, samples = by_hand(PROBLEMS[name], draws)
    else:
        call = readme if name == "readme" else lambda: ours(PROBLEMS[name], draws)
        report, samples = timed_calls(call, "again" in sys.argv)
    from arviz_stats.base import array_stats

    report["ess"] = min(array_stats.ess(a, 0, 1).min() for a in samples.values())
    print(json.dumps(report))
