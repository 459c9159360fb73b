"""Compiling programs once, in the background, and running them on all cores."""

import contextlib
import ctypes
import gc
import os
import platform
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree
from threadpoolctl import threadpool_limits

CORES = os.cpu_count() or 1
_MODELS_KEPT = 8

_programs: OrderedDict[tuple, tuple[Any, dict]] = OrderedDict()
_worker = threading.local()


@contextlib.contextmanager
def computing() -> Iterator[None]:
    """The settings under which an engine runs.

    Its own threads fill the cores. Beside them, BLAS's threads made a search 60 times slower.
    Tracing makes many objects and little garbage: collecting it took a tenth of a first fit.
    """
    thresholds = gc.get_threshold()
    gc.set_threshold(thresholds[0] and 200_000)
    try:
        with jax.enable_x64(True), threadpool_limits(1, "blas"):
            yield
    finally:
        gc.set_threshold(*thresholds)


def programs_of(model: Callable, trace: tuple) -> dict:
    """Where to keep the compiled programs of one of the last few models, by name."""
    # Models with equal traces can differ in their derivative rules, so identity counts as well.
    function = getattr(model, "__func__", model)
    key = (id(function), *trace)
    _programs[key] = _programs.pop(key, (function, {}))  # Holding the model keeps its id its own.
    while len(_programs) > _MODELS_KEPT:
        _programs.popitem(last=False)
    return _programs[key][1]


def compile_in_background(traced: jax.stages.Traced, **options: Any) -> Callable:
    """Start compiling, and return a function that waits for the result and runs it.

    The compiler releases Python's lock, so the caller can trace the next program meanwhile.
    """
    lowered = traced.lower()

    def build() -> jax.stages.Compiled:
        with jax.enable_x64(True):
            program = lowered.compile(options)
        if platform.libc_ver()[0] == "glibc":  # It would keep up to 1 GB that the compiler freed.
            ctypes.CDLL(None).malloc_trim(0)
        return program

    pool = ThreadPoolExecutor(1)
    compiled = pool.submit(build)
    pool.shutdown(wait=False)

    def run(*args: Any) -> Any:
        stop = getattr(_worker, "stop", None)
        if stop is not None and stop.is_set():
            raise CancelledError
        return compiled.result()(*args)

    return run


def in_threads[T, R](function: Callable[[T], R], items: Iterable[T], threads: int = 0) -> list[R]:
    """Map over `items` on all cores. An error or Ctrl-C stops each thread at its next program."""
    if hasattr(_worker, "stop"):
        return [function(item) for item in items]
    stop = threading.Event()

    def work(item: T) -> R:
        _worker.stop = stop
        with jax.enable_x64(True):  # The flag is local to a thread.
            return function(item)

    with ThreadPoolExecutor(threads or CORES) as pool:
        try:
            return list(pool.map(work, items))
        finally:
            stop.set()


def fill_rows(step: Callable, carry: PyTree, count: Any, capacity: int) -> tuple[PyTree, PyTree]:
    """`lax.scan` of `step(carry, index)` for a traced `count`. Later rows are left at zero."""
    step = jax.jit(step, inline=True)  # So that finding the shapes costs no second trace.
    first = jnp.zeros((), int)
    _, row = jax.eval_shape(step, carry, first)
    empty = jax.tree.map(lambda leaf: jnp.zeros((capacity, *leaf.shape), leaf.dtype), row)

    def body(state: tuple) -> tuple:
        index, carry, rows = state
        carry, row = step(carry, index)
        # `.at[index].set` is a scatter, which would stop XLA from making the loop one kernel.
        write = jax.lax.dynamic_update_index_in_dim
        return index + 1, carry, jax.tree.map(lambda a, b: write(a, b, index, 0), rows, row)

    return jax.lax.while_loop(lambda state: state[0] < count, body, (first, carry, empty))[1:]


def first_rows(rows: PyTree, count: int) -> PyTree:
    """What `fill_rows` filled, in NumPy."""
    return jax.tree.map(lambda column: np.asarray(column)[:count], rows)


class Table:
    """Arrays with the leading axes `shape`, which threads fill in place, a few rows at a time."""

    columns: PyTree = None

    def __init__(self, *shape: int) -> None:
        self._shape, self._lock = shape, threading.Lock()

    def write(self, index: int | tuple[()], start: int, rows: PyTree) -> None:
        with self._lock:
            if self.columns is None:
                self.columns = jax.tree.map(
                    lambda a: np.empty((*self._shape, *a.shape[1:]), a.dtype), rows
                )
        for column, part in zip(*map(jax.tree.leaves, (self.columns, rows)), strict=True):
            column[index][start : start + len(part)] = part
