"""Compiling programs once, in the background."""

import contextlib
import ctypes
import gc
import platform
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
from threadpoolctl import threadpool_limits

from numpyro_ode.infer.workers import devices, is_on_mesh, own_device
from numpyro_ode.recent import Recent

_programs: Recent[tuple[Any, dict]] = Recent(8)


@contextlib.contextmanager
def computing() -> Iterator[None]:
    """The settings under which an engine runs.

    Its own threads fill the cores. Beside them, BLAS's threads made a search 60 times slower.
    Tracing makes many objects and little garbage: collecting it took a tenth of a first fit.
    """
    thresholds = gc.get_threshold()
    gc.set_threshold(thresholds[0] and 200_000)
    try:
        with jax.enable_x64(True), threadpool_limits(1, "blas"), _compiler_decides():
            yield
    finally:
        gc.set_threshold(*thresholds)


def _compiler_decides() -> contextlib.AbstractContextManager:
    """A model says nothing of sharding, so the axes of any mesh are left to the compiler."""
    if not is_on_mesh():
        return contextlib.nullcontext()
    given = jax.sharding.get_mesh()
    return jax.set_mesh(jax.sharding.Mesh(given.devices, given.axis_names))


def programs_of(model: Callable, trace: tuple) -> dict:
    """Where to keep the compiled programs of one of the last few models, by name."""
    # Models with equal traces can differ in their derivative rules, so identity counts as well.
    function = getattr(model, "__func__", model)
    key = (id(function), *trace, jax.sharding.get_mesh(), *devices())
    return _programs.get(key, lambda: (function, {}))[1]  # Holding the model keeps its id its own.


def compile_in_background(traced: jax.stages.Traced, **options: Any) -> Callable:
    """Start compiling, and return a function that waits for the result and runs it.

    The compiler releases Python's lock, so the caller can trace the next program meanwhile.
    """

    def build(lowered: jax.stages.Lowered) -> jax.stages.Compiled:
        with jax.enable_x64(True):
            program = lowered.compile(options)
        if platform.libc_ver()[0] == "glibc":  # It would keep up to 1 GB that the compiler freed.
            ctypes.CDLL(None).malloc_trim(0)
        return program

    pool, copies = ThreadPoolExecutor(), []
    for device in devices():
        with contextlib.nullcontext() if device is None else jax.default_device(device):
            copies.append(pool.submit(build, traced.lower()))
    pool.shutdown(wait=False)
    return lambda *args: copies[own_device()].result()(*args)
