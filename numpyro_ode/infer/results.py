"""Reading an engine's result back: some of its draws, and the labels of its axes."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from numpyro_ode.infer.tables import ID
from numpyro_ode.report.labels import SAMPLE_DIMS, stored_name

if TYPE_CHECKING:
    import xarray as xr


class Result:
    """All the draws of a `DataTree`, or `count` of them that are evenly spread over its chains."""

    def __init__(self, tree: "xr.DataTree", count: int | None) -> None:
        if not hasattr(tree, "children"):
            raise TypeError(
                f"`result` must be what an engine returned, not a {type(tree).__name__}. The order "
                "of arguments is (model, data, result)."
            )
        if "posterior" not in tree.children:
            raise ValueError("The result has no posterior draws. Fit again with `draws` above 0.")
        self._tree, self.attrs = tree, tree.attrs
        self.shape = tuple(tree["posterior"].sizes.get(dim, 0) for dim in SAMPLE_DIMS)
        if not (total := self.shape[0] * self.shape[1]):
            raise ValueError(f"The result's posterior needs the dimensions {SAMPLE_DIMS}.")
        self._rows: Any = slice(None)
        if count is not None:
            self.shape, self._rows = (1, count), np.arange(count) * total // count

    def find(self, group: str, name: str) -> "xr.DataArray | None":
        is_there = group in self._tree.children and stored_name(name) in self._tree[group].data_vars
        return self._tree[group].dataset[stored_name(name)] if is_there else None

    def draws(self, name: str, group: str = "posterior") -> np.ndarray:
        """With one leading axis."""
        if (array := self.find(group, name)) is None:
            raise ValueError(
                f"The result has no draws of '{name}'. It must come from this model, and from a "
                "fit that did not `omit` that site."
            )
        values = array.transpose(*SAMPLE_DIMS, ...).to_numpy()
        return values.reshape(-1, *values.shape[2:])[self._rows]

    def axes(self, name: str) -> dict[str, np.ndarray]:
        """The dimensions of a site, if the result has it, with their labels."""
        array = self.find("posterior", name)
        array = self.find("observed_data", name) if array is None else array
        if array is None:
            return {}
        return {str(dim): array[dim].to_numpy() for dim in array.dims if dim not in SAMPLE_DIMS}

    def labels(self, names: Iterable[str]) -> tuple[dict[str, list[str]], dict[str, np.ndarray]]:
        """The `dims` and `coords` of these sites."""
        axes = {name: found for name in names if (found := self.axes(name))}
        coords = {dim: labels for found in axes.values() for dim, labels in found.items()}
        return {name: list(found) for name, found in axes.items()}, coords

    @property
    def ids(self) -> np.ndarray | None:
        """Of the subjects in the event table that was fitted."""
        ids = self.find("constant_data", ID)
        return None if ids is None else ids.to_numpy()

    def has_any(self, dims: Iterable[str]) -> bool:
        return any(dim in self._tree["posterior"].dims for dim in dims)
