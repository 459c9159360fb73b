"""One fit in a fresh process, for `fit.py`: fit_once.py ENGINE MODEL DRAWS [again]."""

import collections
import importlib
import json
import os
import sys
import threading
import time

BEGAN = time.perf_counter()


def ours(engine, problem, draws, is_repeated):
    import jax
    from fit_models import with_odeint

    import numpyro_ode as npo

    # The engines import these while the compiler runs. Timings that set imports apart do it first.
    if is_repeated or "JAX_COMPILATION_CACHE_DIR" in os.environ:
        for name in ("infer.mcmc.sampling", "report.tree", "sites.odeint"):
            importlib.import_module(f"numpyro_ode.{name}")
        importlib.import_module("arviz_stats.base")
    report = {"import": time.perf_counter() - BEGAN}
    spans, events = collections.defaultdict(list), []
    jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
    jax.monitoring.register_event_time_span_listener(
        lambda event, *span, **_: spans[event.split("/")[-1], threading.get_ident()].append(span)
    )
    model = (
        npo.marginalize(problem.model, problem.effects) if engine == "laplace" else problem.model
    )
    data = problem.load()[0] | {"solve": with_odeint}
    for call in ("call", "again")[: 1 + is_repeated]:
        began, used = time.perf_counter(), time.process_time()
        fit = getattr(npo, engine)(model, data, seed=1, draws=draws, progress=False)
        report[call] = time.perf_counter() - began
        report[f"{call} CPU"] = time.process_time() - used
    for part, event in {"tracing": "trace", "lowering": "mlir", "compiling": "backend"}.items():
        report[part] = sum(covered(each) for (name, _), each in spans.items() if event in name)
    report["misses"] = sum(event.endswith("cache_misses") for event in events)
    report["whole"] = report["import"] + report["call"]
    report["report"] = fit.attrs["report_seconds"]
    return report, {site: fit.posterior[site].to_numpy() for site in fit.log_prior}


def covered(spans):
    """The length of the union of intervals, since traces nest."""
    total = latest = 0
    for start, end in sorted(spans):
        total, latest = total + max(end - max(start, latest), 0), max(end, latest)
    return total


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

    engine, problem, draws = sys.argv[1], PROBLEMS[sys.argv[2]], int(sys.argv[3])
    if engine == "numpyro":
        report, samples = by_hand(problem, draws)
    else:
        report, samples = ours(engine, problem, draws, "again" in sys.argv)
    from arviz_stats.base import array_stats

    report["ess"] = min(array_stats.ess(a, 0, 1).min() for a in samples.values())
    print(json.dumps(report))
