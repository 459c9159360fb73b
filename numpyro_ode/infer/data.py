"""A model's arguments, split into values to trace and structure to keep concrete."""

import contextlib
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np


class Data:
    """Keyword arguments for a model. Floats become float64, and are traced if `traced` is set."""

    def __init__(self, model: Callable, data: Any, *, traced: bool = True) -> None:
        if not callable(model):
            raise TypeError(f"`model` must be a function, but it is a {type(model).__name__}.")
        if data is None:
            data = {}
        elif hasattr(data, "columns"):
            parameters = inspect.signature(model).parameters
            takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
            data = {name: data[name] for name in data.columns if takes_any or name in parameters}
        elif hasattr(data, "children"):
            raise TypeError("`data` is a result. The order of arguments is (model, data, result).")
        elif not isinstance(data, Mapping):
            raise TypeError(
                "`data` must be a dict from the model's argument names to values, as in "
                "`{'events': events}`, or a data frame with a column for each, but it is of type "
                f"{type(data).__name__}."
            )
        _check_names(model, data)
        self._leaves, self._tree = jax.tree.flatten(_as_arrays(dict(data)))
        self._traced = [i for i, leaf in enumerate(self._leaves) if traced and _is_float(leaf)]
        self.floats = [jax.device_put(self._leaves[i]) for i in self._traced]

    def arguments(self, floats: Sequence[Any] | None = None) -> dict[str, Any]:
        """The keyword arguments, with `floats` in the place of the data's own."""
        replaced = {} if floats is None else dict(zip(self._traced, floats, strict=True))
        leaves = (replaced.get(i, leaf) for i, leaf in enumerate(self._leaves))
        return jax.tree.unflatten(self._tree, leaves)


def with_traced_floats[T](model: Callable, data: Any, trace: Callable[[Data], T]) -> T:
    """`trace` of the data, whose floats are traced unless the model needs their values."""
    with contextlib.suppress(jax.errors.JAXTypeError, jax.errors.JAXIndexError):
        return trace(Data(model, data))
    # The model hands them to NumPy or Python, as NumPyro's own `MCMC` allows.
    return trace(Data(model, data, traced=False))


def _check_names(model: Callable, data: Mapping[str, Any]) -> None:
    # A wrapper may supply some arguments itself, so only its own signature counts.
    signature = inspect.signature(model, follow_wrapped=False)
    try:
        signature.bind(**data)
    except TypeError as error:
        raise TypeError(
            f"`data` has the names {list(data)}, but the model takes {signature}: {error}."
        ) from None


def _is_float(leaf: Any) -> bool:
    return isinstance(leaf, np.ndarray) and leaf.dtype.kind == "f"


def _as_arrays(tree: Any) -> Any:
    return jax.tree.map(_as_array, tree, is_leaf=lambda node: isinstance(node, list))


def _as_array(value: Any) -> Any:
    if isinstance(value, list):
        items = [_as_array(item) if np.isscalar(item) else _as_arrays(item) for item in value]
        numeric = all(isinstance(item, int | np.ndarray | None) for item in items)
        if not numeric or len({np.shape(item) for item in items}) > 1:
            return items
        value = np.array([np.nan if item is None else item for item in items])
    elif isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        value = value.astype(float).filled(np.nan)  # `asarray` would expose what the mask hides.
    elif isinstance(value, np.integer | np.bool_):
        return value.item()
    elif not (isinstance(value, float) or hasattr(value, "__array__")):
        return value
    if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        return value
    array = np.asarray(value)
    return array.astype(np.float64) if array.dtype.kind == "f" else array
