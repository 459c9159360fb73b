"""A file that keeps a run's draws as they are made, so that a killed run can resume.

Everything but the transitions is quick and fixed by the seed. So a resumed run starts again from
the beginning, and reads each chunk of transitions from the file in the place of computing it. The
file is an SQLite database, whose transactions make each write atomic, of arrays in NumPy's format.

The model's trace changes with every release of JAX or of this package. Where it differs, the model
is recognised by its density at the saved points instead. Saved runs also rest on the warm-up's
windows and on how it refits the coordinates: to change those is to change the format.
"""

import hashlib
import io
import os
import sqlite3
import threading
from typing import Any, NoReturn, Self

import numpy as np

from numpyro_ode.infer.density import Density, Evaluate, Point

_FORMAT = "numpyro_ode checkpoint 1"
_MODEL = "another model, or other integer data"
# By how much a log density may differ: relatively, by rounding; and through a solver's error.
_ROUNDING, _SOLVER_ERROR = 1e-9, 0.01


class Checkpoint:
    """Chunks of transitions by chain and first iteration. With no path it keeps nothing."""

    def __init__(self, path: str | os.PathLike | None, density: Density, options: tuple) -> None:
        self._path, self._density, self._lock = path, density, threading.Lock()
        self._file: sqlite3.Connection | None = None
        if path is None:
            return
        identity = {
            "another format": _FORMAT,
            _MODEL: _digest(*density.fingerprint),
            "other data": _digest(*(np.asarray(a).tobytes() for a in density.data.floats)),
            "another seed or other options": _digest(*options),
        }
        try:
            self._file = sqlite3.connect(path, check_same_thread=False, autocommit=False)
            with self._file:
                stored = _identity_of(self._file, identity)
        except sqlite3.Error as error:
            self.__exit__()
            raise ValueError(f"Cannot use '{path}' as a checkpoint: {error}.") from None
        self._is_same_trace = stored.get(_MODEL) == identity.pop(_MODEL)
        for difference, value in identity.items():
            if stored.get(difference) != value:
                self.__exit__()
                self._refuse(difference)

    def verify(self, saved: Point, evaluate: Evaluate) -> None:
        """Refuse the file unless the model has the density that it holds for this point."""
        allowed = _ROUNDING * (1 + abs(saved.log_density))
        allowed += _SOLVER_ERROR * bool(self._density.guards)
        if not self._is_same_trace and not (
            saved.position.shape == self._density.position.shape
            and len(saved.failures) == len(self._density.guards)
            and abs(evaluate(saved.position).log_density - saved.log_density) <= allowed
        ):
            self._refuse(_MODEL)

    def _refuse(self, difference: str) -> NoReturn:
        raise ValueError(
            f"The checkpoint '{self._path}' comes from a run with {difference}. Give another "
            "path, or delete the file to start afresh."
        )

    def read(self, chain: int, iteration: int) -> list[np.ndarray] | None:
        if self._file is None:
            return None
        with self._lock, self._file:
            query = "SELECT arrays FROM chunks WHERE chain = ? AND iteration = ?"
            row = self._file.execute(query, (chain, iteration)).fetchone()
        return list(np.load(io.BytesIO(row[0]), allow_pickle=False).values()) if row else None

    def write(self, chain: int, iteration: int, arrays: list[np.ndarray]) -> None:
        if self._file is not None:
            np.savez(buffer := io.BytesIO(), *arrays, allow_pickle=False)
            with self._lock, self._file:
                row = (chain, iteration, buffer.getvalue())
                self._file.execute("INSERT OR IGNORE INTO chunks VALUES (?, ?, ?)", row)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._file is not None:
            self._file.close()


def _identity_of(file: sqlite3.Connection, identity: dict[str, str]) -> dict[str, str]:
    """What the file says of its run. An empty file takes on `identity`."""
    if not file.execute("SELECT name FROM sqlite_master").fetchall():
        file.execute("CREATE TABLE run (name, value)")
        file.execute(
            "CREATE TABLE chunks (chain, iteration, arrays, PRIMARY KEY (chain, iteration))"
        )
        file.executemany("INSERT INTO run VALUES (?, ?)", identity.items())
    return dict(file.execute("SELECT name, value FROM run"))


def _digest(*parts: Any) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part if isinstance(part, bytes) else f"{part},".encode())
    return digest.hexdigest()
