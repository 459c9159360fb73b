"""Remedies for the errors that Python, NumPy and JAX give for common mistakes in a model."""

import contextlib
from collections.abc import Iterator

# By phrases of the error.
_REMEDIES = {
    ("Indexer must have integer",): (
        "An index must hold integers from 0. Number labels with `pandas.factorize(labels)[0]`."
    ),
    ("'numpy.ndarray' object has no attribute", "Tracer has no attribute"): (
        "A series or a frame in `data` reaches the model as an array. Pass a frame's columns one "
        "by one, or read a table of events with `read_events` first."
    ),
    ("'Events' object",): "A table's other columns are reached by `events.covariate(name)`.",
    ("incompatible shapes for broadcasting",): (
        "If one array has an entry for each row and the other for each subject or group, index "
        "the second, as in `volume[subject]`."
    ),
}


@contextlib.contextmanager
def with_remedies() -> Iterator[None]:
    try:
        yield
    except (AttributeError, TypeError) as error:
        for phrases, remedy in _REMEDIES.items():
            if any(phrase in str(error) for phrase in phrases):
                error.add_note(remedy)
        raise
