"""The IDs of an event table's subjects, which a result keeps so that they can be found again."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from numpyro_ode.infer.data import Data
from numpyro_ode.infer.layout import Site
from numpyro_ode.ode import Design

SUBJECT = "subject"
ID = "subject_id"


def subject_ids(data: Data) -> np.ndarray | None:
    """Those of the event tables among the model's arguments, if there are any and they agree."""
    leaves = jax.tree.leaves(data.arguments(), is_leaf=lambda node: isinstance(node, Design))
    found = {leaf.ids for leaf in leaves if isinstance(leaf, Design) and hasattr(leaf, "ids")}
    return np.array(found.pop()) if len(found) == 1 else None


def with_subjects(
    coords: Mapping[str, Any] | None, ids: np.ndarray | None, sites: Mapping[str, Site]
) -> dict[str, Any]:
    """`coords`, with the IDs as the labels of a plate named "subject"."""
    sizes = {
        size
        for site in sites.values()
        for plate, size in zip(site.plates, site.shape, strict=True)
        if plate == SUBJECT and site.kind in ("latent", "deterministic", "observed")
    }
    return ({SUBJECT: ids} if ids is not None and sizes == {len(ids)} else {}) | dict(coords or {})


def id_group(ids: np.ndarray | None) -> dict[str, dict[str, tuple]]:
    return {} if ids is None else {"constant_data": {ID: (f"{ID}_dim", ids)}}
