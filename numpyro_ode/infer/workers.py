"""Dealing independent work out among cores, devices and hosts.

Under a mesh the devices share each evaluation instead. All must then take the same ones in the
same order, so that they run one after another.
"""

import itertools
import os
import threading
import zlib
from collections.abc import Callable, Iterable
from concurrent.futures import CancelledError, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

CORES = os.cpu_count() or 1

_worker = threading.local()


def is_on_mesh() -> bool:
    return jax.sharding.get_abstract_mesh().size > 1


def is_shared() -> bool:
    """Whether hosts deal the work out among themselves."""
    return jax.process_count() > 1 and not is_on_mesh()


def devices() -> list[Any]:
    """Those that each get a copy of every program. None is JAX's default.

    CPU devices share the cores that the threads fill anyway, and would only add compilations.
    """
    return [None] if is_on_mesh() or jax.default_backend() == "cpu" else list(jax.local_devices())


def own_device() -> int:
    """The place in `devices` of the one that this thread is to use, or an error if it must stop."""
    if hasattr(_worker, "stop") and _worker.stop.is_set():
        raise CancelledError
    return getattr(_worker, "device", 0)


def in_threads[T, R](function: Callable[[T], R], items: Iterable[T], threads: int = 0) -> list[R]:
    """Map over `items` on this host. An error or Ctrl-C stops each thread at its next program."""
    if hasattr(_worker, "stop") or is_on_mesh():
        return [function(item) for item in items]
    stop, count, numbers = threading.Event(), len(devices()), itertools.count()

    def begin() -> None:
        _worker.stop, _worker.device = stop, next(numbers) % count

    def work(item: T) -> R:
        with jax.enable_x64(True):  # The flag is local to a thread.
            return function(item)

    with ThreadPoolExecutor(threads or max(CORES, count), initializer=begin) as pool:
        try:
            return list(pool.map(work, items))
        finally:
            stop.set()


def on_all_hosts[T, R](function: Callable[[T], R], items: Iterable[T], threads: int = 0) -> list[R]:
    """`in_threads`, with a share of the items for each host. All get all the results.

    Items and results are pytrees of arrays, and the results have equal shapes.
    """
    items, hosts = list(items), jax.process_count()
    if not (items and is_shared()) or hasattr(_worker, "stop"):
        return in_threads(function, items, threads)
    require_same(jax.tree.leaves(items), "another seed or other options, or on other hardware")
    results = in_threads(function, items[jax.process_index() :: hosts] or items[:1], threads)
    # Only shares of one length can be exchanged.
    results += results[:1] * (-(-len(items) // hosts) - len(results))
    shares = multihost_utils.process_allgather(jax.tree.map(lambda *a: np.stack(a), *results))

    def result(number: int) -> R:
        return jax.tree.map(lambda a: a[number % hosts, number // hosts], shares)

    return list(map(result, range(len(items))))


def from_all_hosts(rows: np.ndarray) -> np.ndarray:
    """The rows of every host, one after another."""
    if not is_shared():
        return rows
    counts = multihost_utils.process_allgather(len(rows))
    shares = multihost_utils.process_allgather(np.resize(rows, (counts.max(), *rows.shape[1:])))
    return np.concatenate([share[:count] for share, count in zip(shares, counts, strict=True)])


def require_same(arrays: Iterable[Any], difference: str) -> None:
    """Hosts that were given different work would mix their results."""
    if jax.process_count() > 1:
        digest = zlib.crc32(b"".join(np.asarray(array).tobytes() for array in arrays))
        if np.ptp(multihost_utils.process_allgather(digest)):
            raise ValueError(
                "After `jax.distributed.initialize`, all processes share one fit and must make the "
                f"same call, but one has {difference}."
            )
