"""All that is decided before tracing: the Hessian's structure, and how to assemble it."""

import hashlib
import pickle
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jaxtyping import Bool
from scipy import sparse

from numpyro_ode import linalg
from numpyro_ode.indexing import unpack
from numpyro_ode.linalg.detection import find_labels, find_pattern, find_short_rows
from numpyro_ode.linalg.memory import TooLargeError, require
from numpyro_ode.recent import Recent
from numpyro_ode.sites.fingerprint import plain_array
from numpyro_ode.sites.marginalize.coordinates import Layout
from numpyro_ode.sites.marginalize.elements import Elements
from numpyro_ode.sites.marginalize.function import Function
from numpyro_ode.sites.marginalize.groups import NO_GROUP, Grouping
from numpyro_ode.sites.marginalize.probing import Probes
from numpyro_ode.sites.marginalize.survey import Survey
from numpyro_ode.sites.marginalize.terms import Key
from numpyro_ode.words import in_words

_REMEMBERED = 8
_SAMPLED_COLUMNS = 5
# A row longer than this suggests crossed effects; a term that touches more is not an element.
_LONG_ROW = 16
_LARGEST_PATTERN = 10**7


@dataclass(frozen=True, eq=False)
class Plan:
    structure: linalg.Structure
    idle: Bool[np.ndarray, " size"]
    """The latents that are masked out and affect nothing."""
    grouping: Grouping | None = None
    """None unless the structure has several groups, and no term involves two of them."""
    elements: Elements | None = None
    shared: tuple[str, ...] = ()
    """The sites with a term that involves several groups."""


class Planner:
    """Finds plans for one model. Equal findings give the same plan, and so compile nothing new."""

    def __init__(self, declared: Any) -> None:
        self._declared = declared
        self._by_data: Recent[Plan] = Recent(_REMEMBERED)
        self._by_shapes: Recent[Plan] = Recent(_REMEMBERED)
        self._once = Recent[Any](_REMEMBERED).get

    def plan(self, survey: Survey, exploration: Function) -> Plan:
        if not exploration.is_concrete:
            return self._by_shapes.get(survey, lambda: self._without_data(survey))
        key = exploration.program, _digest(list(map(plain_array, exploration.inputs)))
        with jax.core.eval_context():
            plan = self._by_data.get(key, lambda: self._find(survey, exploration))
        return self._by_shapes.put(survey, plan)

    def _without_data(self, survey: Survey) -> Plan:
        if self._declared is None:
            raise ValueError(
                "`marginalize` finds the Hessian's structure from the data, but here they are "
                "traced. Close over the data instead of passing them through `jit`, or use "
                "`marginal.prepared(*args, **kwargs)` with concrete data, or pass `structure=`."
            )
        layout = survey.layout
        return Plan(self._structure(layout, self._declared), np.zeros(layout.size, bool))

    def _find(self, survey: Survey, exploration: Function) -> Plan:
        layout = survey.layout
        idle = np.zeros(layout.size, bool)
        is_masked = np.concatenate([np.full(site.size, site.is_masked) for site in layout.latents])
        is_plain = layout.size == 1 or isinstance(self._declared, str)
        if is_plain and not is_masked.any():
            structure = self._structure(layout, "dense")
            return self._once((structure,), lambda: Plan(structure, idle))
        probes = Probes(exploration, survey)
        if is_masked.any():
            idle = is_masked & ~probes.of([k for k in probes.sizes if k[1] == "density"]).reached()
            probes = probes.of(probes.sizes, idle)
        wanted, narrow = (self._declared, None)
        if wanted is None:
            wanted, narrow = _detect(probes, layout)
        structure, elements = self._choose(layout, wanted, narrow)
        labels = _label(probes, structure) if structure.n_groups > 1 else {}
        shared = tuple(name for (name, _), own in labels.items() if np.any(own < NO_GROUP))
        grouping = Grouping(labels, structure.n_groups) if labels and not shared else None
        findings = structure, _digest([idle, labels])
        return self._once(findings, lambda: Plan(structure, idle, grouping, elements, shared))

    def _choose(
        self, layout: Layout, wanted: Any, narrow: tuple | None
    ) -> tuple[linalg.Structure, Elements | None]:
        if narrow is None:
            return self._structure(layout, wanted), None

        def choose() -> tuple[linalg.Structure, Elements | None]:
            elements = Elements(*narrow)
            structure = self._structure(layout, elements.pattern)
            if structure.n_probes <= 2 * elements.cost:
                return structure, None
            base = structure.base if isinstance(structure, linalg.Constrained) else structure
            if not isinstance(base, linalg.Sparse):
                structure = self._structure(layout, linalg.Sparse(elements.pattern))
            return structure, elements

        return self._once((layout, _digest(narrow)), choose)

    def _structure(self, layout: Layout, wanted: Any) -> linalg.Structure:
        """The structure for "dense", a pattern or a structure, with the sites' constraints."""
        normals = layout.normals()

        def build() -> linalg.Structure:
            structure = wanted
            if isinstance(wanted, str):
                require(layout.size**2, f"A dense Hessian of {_names(layout)}")
                structure = linalg.Dense(layout.size)
            elif not isinstance(wanted, linalg.Structure):
                try:
                    structure = linalg.from_pattern(wanted)
                except TooLargeError as error:
                    raise TooLargeError(
                        f"The Hessian of {_names(layout)} fills in. {error}"
                    ) from None
            if structure.size != layout.size:
                raise ValueError(
                    f"`structure` has {structure.size} rows, but {_names(layout)} have "
                    f"{layout.size} unconstrained entries."
                )
            return linalg.Constrained(structure, normals) if len(normals) else structure

        key = wanted if isinstance(wanted, str | linalg.Structure) else _digest(wanted)
        return self._once((layout, key, _digest(normals)), build)


def _detect(probes: Probes, layout: Layout) -> tuple[Any, tuple | None]:
    """The pattern or "dense"; or else the arguments of `Elements`."""
    size = layout.size
    lengths = _column_lengths(probes, layout)
    entries = sum(lengths[site.name] * site.size for site in layout.latents if site.name in lengths)
    if entries > min(0.6 * size**2, _LARGEST_PATTERN):
        _refuse_if_too_large(probes, layout, lengths)
        return "dense", None
    if max(lengths.values(), default=0) > _LONG_ROW:
        jacobian, is_short = find_short_rows(probes.jacobian, size, _LONG_ROW)
        is_narrow = {key: part.all() for key, part in _by_key(probes, is_short).items()}
        rows = np.repeat(list(is_narrow.values()), list(probes.sizes.values()))
        if jacobian[rows].nnz:
            rest = probes.of([key for key in is_narrow if not is_narrow[key]])
            keys = [key for key in is_narrow if is_narrow[key]]
            return None, (keys, jacobian[rows], find_pattern(rest.hessian, size))
    return find_pattern(probes.hessian, size), None


def _column_lengths(probes: Probes, layout: Layout) -> dict[str, float]:
    """How many entries a typical column has, for each site that is too long to be a border."""
    labels = np.full(layout.size, -1)
    names: list[str] = []
    rng = np.random.default_rng(0)
    for name, columns in layout.split(np.arange(layout.size)).items():
        if columns.size > 4 * _LONG_ROW:
            chosen = rng.choice(columns.ravel(), _SAMPLED_COLUMNS, replace=False)
            labels[chosen] = len(names) * _SAMPLED_COLUMNS + np.arange(_SAMPLED_COLUMNS)
            names.append(name)
    if not names:
        return {}
    lengths = probes.hessian(labels).sum(axis=0).reshape(len(names), -1)
    return dict(zip(names, np.median(lengths, axis=1), strict=True))


def _refuse_if_too_large(probes: Probes, layout: Layout, lengths: dict[str, float]) -> None:
    try:
        require(layout.size**2, "As a dense matrix it")
    except TooLargeError as error:
        worst = max(lengths, key=lengths.__getitem__)
        culprits = [
            repr(key[0])
            for key in probes.sizes
            if _column_lengths(probes.of([key]), layout)[worst] > lengths[worst] / 4
        ]
        raise TooLargeError(
            f"The Hessian of {_names(layout)} is dense: each entry of '{worst}' is linked to about "
            f"{lengths[worst]:,.0f} others, by site {' and '.join(culprits) or 'after site'}. "
            f"{error} Sample a process's states rather than its increments, and write a "
            "sum-to-zero constraint with `ZeroSumNormal` rather than with a penalty on the sum."
        ) from None


def _label(probes: Probes, structure: linalg.Structure) -> dict[Key, np.ndarray]:
    labels = find_labels(probes.jacobian, structure.groups)
    if np.any(labels == NO_GROUP):
        # A subject's observation at the time of its dose is its own, though no latent changes it.
        formal = find_labels(probes.formal_jacobian, structure.groups)
        labels = np.where((labels == NO_GROUP) & (formal >= 0), formal, labels)
    return _by_key(probes, labels)


def _by_key(probes: Probes, flat: np.ndarray) -> dict[Key, np.ndarray]:
    parts = unpack(flat, [(size,) for size in probes.sizes.values()])
    return dict(zip(probes.sizes, parts, strict=True))


def _names(layout: Layout) -> str:
    return in_words(repr(latent.name) for latent in layout.latents)


def _digest(value: Any) -> bytes:
    def content(leaf: Any) -> Any:
        return leaf.nonzero() if sparse.issparse(leaf) else leaf

    return hashlib.sha256(pickle.dumps(jax.tree.map(content, value))).digest()
