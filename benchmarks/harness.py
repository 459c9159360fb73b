"""What the benchmarks share: the reference data, CmdStan, timing, and tables of ratios.

CmdStan is found through the `CMDSTAN` variable, and its C++ compiler through `PATH`.
"""

import collections
import contextlib
import hashlib
import importlib.metadata
import logging
import multiprocessing
import os
import platform
import resource
import sys
import tempfile
import threading
import time
import timeit
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

CACHE = Path(tempfile.gettempdir()) / "numpyro-ode-benchmarks"


def reference(name):
    """One folder of the published data that lie beside the checkout."""
    folder = Path(__file__).resolve().parents[2] / "shared" / "reference" / name
    if not folder.is_dir():
        sys.exit(f"Skipped: ../shared/reference/{name} is not beside this checkout.")
    return folder


def stan_model(source, cache=CACHE):
    """Compile a `.stan` file at Stan's fastest safe settings, outside the tree.

    The binary is kept under a hash of the program. Give an empty `cache` to time the compiler.
    """
    import cmdstanpy

    cmdstanpy.utils.get_logger().setLevel(logging.ERROR)
    source = Path(source)
    code = source.read_bytes()
    copy = Path(cache) / hashlib.sha256(code).hexdigest()[:16] / source.name
    if not copy.exists():
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes(code)
    return cmdstanpy.CmdStanModel(stan_file=copy, stanc_options={"O1": True})


def timed(function, *args, **kwargs):
    """The result of one call, and its wall time in seconds."""
    start = time.perf_counter()
    result = function(*args, **kwargs)
    return result, time.perf_counter() - start


def best_time(function, *args, repeats=5, number=1):
    """The least seconds a call takes, after one untimed call that compiles it."""
    import jax

    def call():
        jax.block_until_ready(function(*args))

    call()
    return min(timeit.repeat(call, repeat=repeats, number=number)) / number


def import_all():
    """The engines import these while the compiler runs. This is for timings that set that apart."""
    for name in ("infer.mcmc.sampling", "infer.check", "infer.inla", "report.tree", "sites.odeint"):
        importlib.import_module(f"numpyro_ode.{name}")
    importlib.import_module("arviz")


@contextlib.contextmanager
def stages():
    """After the block, the seconds that JAX spent on each stage in it, summed over threads."""
    import jax

    spans, found = collections.defaultdict(list), {}

    def listen(event, *span, **_):
        spans[event, threading.get_ident()].append(span)

    jax.monitoring.register_event_time_span_listener(listen)
    yield found
    jax.monitoring.unregister_event_time_span_listener(listen)
    for stage, word in {"tracing": "trace", "lowering": "mlir", "compiling": "backend"}.items():
        found[stage] = sum(_covered(each) for (event, _), each in spans.items() if word in event)


def _covered(spans):
    """The length of the union of intervals, since traces nest."""
    total = latest = 0
    for start, end in sorted(spans):
        total, latest = total + max(end - max(start, latest), 0), max(end, latest)
    return total


def in_fresh_process(function, *args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def peak_memory(who=resource.RUSAGE_SELF):
    """The largest resident size so far, in bytes."""
    return resource.getrusage(who).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def seconds(value):
    """A duration to three figures, in the unit that suits it."""
    for unit, size in (("s", 1.0), ("ms", 1e-3)):
        if value >= size:
            return f"{value / size:.3g} {unit}" if value < 999 * size else f"{value:.0f} s"
    return f"{value * 1e6:.3g} us"


def ratio(value, target=None):
    """How many times better we are, with the verdict where there is a target."""
    verdict = "" if target is None else f" ({'meets' if value >= target else 'MISSES'} {target}x)"
    return f"{value:.1f}x{verdict}"


def print_table(header, rows):
    """Print a Markdown table, aligned so that it reads in a terminal too."""
    lines = [[str(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    for line in lines:
        print("| " + " | ".join(map(str.ljust, line, widths)) + " |")
    print(flush=True)


def print_machine(*packages):
    """Print the hardware and the versions that a table's figures depend on."""
    versions = (f"{name} {importlib.metadata.version(name)}" for name in ("jax", *packages))
    print(f"{platform.machine()}, {os.cpu_count()} cores; {', '.join(versions)}\n", flush=True)
