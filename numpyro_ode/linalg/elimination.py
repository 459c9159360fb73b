"""The plan of a sparse Cholesky factorisation, made once from the pattern with NumPy.

Columns are eliminated in a fill-reducing order. The shortest go by a list of scalar updates. Above
them, connected pieces of the elimination tree become dense *panels*: a few pivot columns, over
those rows and the rows that the piece's top column reaches. Panels of about one height are padded
to one shape and form a *stage*, which runs as a single loop over batches of independent panels. So
the compiled program has a handful of loops, however large the matrix is.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Int
from scipy import sparse

from numpyro_ode.linalg.columns import Columns
from numpyro_ode.linalg.memory import require
from numpyro_ode.linalg.ordering import elimination_tree

# Level k holds columns that reach at most _FIRST_REACH * _GROWTH^k rows.
_FIRST_REACH = 4
_GROWTH = 2.0
_WIDEST_PANEL = 128
# What one step of a loop costs beyond its arithmetic, in updated entries.
_STEP_COST = 2000
_MOST_SCALAR_UPDATES = 300_000
_MOST_LEAF_UPDATES = 4_000_000


class Stage(NamedTuple):
    """Panels of one shape, (width + reach, width), stored one after another."""

    offset: int  # of the first panel in the factor's storage
    first_slot: int  # of the first pivot in a padded vector
    width: int
    rows: Int[np.ndarray, "steps batch reach"]  # the slots of the rows below the pivots
    targets: Int[np.ndarray, "steps batch pairs"]  # where the lower triangle on those rows lies


class Plan(NamedTuple):
    """Padding points at a spare last element, in the storage and in a padded vector."""

    columns: Columns
    stages: list[Stage]
    storage: int
    slots: Int[np.ndarray, " size"]  # of each row in a padded vector
    pivots: Int[np.ndarray, " padded"]  # where each slot's diagonal entry is stored
    positions: Int[np.ndarray, " entries"]  # where each entry, or its mirror image, is stored


def plan_elimination(pattern: sparse.csr_array) -> Plan:
    """Plan for a symmetric pattern that includes the diagonal."""
    size = pattern.shape[0]
    rank, parents, reaches = elimination_tree(pattern)
    rows, columns = (rank[index] for index in pattern.tocoo().coords)
    rows, columns = np.maximum(rows, columns), np.minimum(rows, columns)
    counts = np.array([len(reach) for reach in reaches])
    levels = _levels(parents, counts)
    work = np.cumsum(np.bincount(levels, counts * (counts + 1) / 2))
    is_short = work[levels] <= _MOST_SCALAR_UPDATES
    # A panel pays by applying several columns at once, and nothing comes before a leaf to join it.
    is_leaf = ~np.isin(np.arange(size), parents) & (counts <= _WIDEST_PANEL)
    if np.sum(counts[is_leaf] ** 2) / 2 <= _MOST_LEAF_UPDATES:
        is_short |= is_leaf
    short = np.flatnonzero(is_short)
    layouts = [] if is_short.all() else _schedule(parents, counts, levels, is_short)

    # Each front's rows are numbered, pivots first, under the key `front * size + row`.
    slots, fronts, starts, strides = (np.zeros(size, np.int64) for _ in range(4))
    owners = np.repeat(np.arange(len(short)), counts[short] + 1)
    origins = np.searchsorted(owners, np.arange(len(short)))
    held = np.concatenate([short[:0], *(part for c in short for part in ([c], reaches[c]))])
    slots[short], fronts[short], starts[short], strides[short] = (
        range(len(short)),
        short,
        origins,
        1,
    )
    keys, places = [short[owners] * size + held], [np.arange(len(held)) - origins[owners]]
    pivots, below, shapes = [origins], [], []
    storage, n_slots = len(held), len(short)
    for layout in layouts:
        width = layout.shape[-1]
        panels = layout.reshape(-1, width)
        tops = panels.max(axis=1)
        reached = _padded([reaches[top] if top >= 0 else [] for top in tops])
        members = np.hstack([panels, reached])
        panel, place = np.nonzero(members >= 0)
        keys.append(tops[panel] * size + members[panel, place])
        places.append(place)
        origins = storage + np.arange(len(panels)) * members.shape[1] * width
        panel, place = np.nonzero(panels >= 0)
        own = panels[panel, place]
        slots[own], fronts[own] = n_slots + panel * width + place, tops[panel]
        starts[own], strides[own] = origins[panel] + place, width
        pivots.append((origins[:, None] + np.arange(width) * (width + 1)).ravel())
        below.append(reached.reshape(*layout.shape[:2], -1))
        shapes.append((storage, n_slots, width))
        storage += members.size * width
        n_slots += panels.size
    require(storage + sum(x.size * x.shape[-1] // 2 for x in below), "The sparse Cholesky factor")
    order = np.argsort(np.concatenate(keys))
    sorted_keys, sorted_places = np.concatenate(keys)[order], np.concatenate(places)[order]

    def locate(rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        found = np.full(rows.shape, storage, np.int32)
        real = rows >= 0
        rows, columns = rows[real], columns[real]
        place = sorted_places[np.searchsorted(sorted_keys, fronts[columns] * size + rows)]
        found[real] = starts[columns] + place * strides[columns]
        return found

    stages = []
    for shape, reached in zip(shapes, below, strict=True):
        i, j = np.tril_indices(reached.shape[-1])
        padded_rows = np.where(reached >= 0, slots[reached], n_slots).astype(np.int32)
        stages.append(Stage(*shape, padded_rows, locate(reached[..., i], reached[..., j])))
    # Each entry of a short column is paired with itself and with those above it.
    entries = np.flatnonzero(places[0])
    lower = np.repeat(entries, places[0][entries])
    upper = lower - (np.arange(len(lower)) - np.searchsorted(lower, lower))
    updates = locate(held[lower], held[upper]), lower, upper, pivots[0][owners[lower]]
    links = entries, slots[held[entries]], owners[entries]
    tables = pivots[0], owners, np.transpose(links), np.transpose(updates)
    return Plan(
        Columns(*(table.astype(np.int32) for table in tables)),
        stages,
        storage + 1,
        slots[rank].astype(np.int32),
        np.hstack(pivots),
        locate(rows, columns),
    )


def _levels(parents: list[int], counts: np.ndarray) -> Int[np.ndarray, " size"]:
    """No column has a lower level than one that it depends on."""
    own = np.ceil(np.log(np.maximum(counts / _FIRST_REACH, 1)) / np.log(_GROWTH))
    levels = own.astype(int).tolist()
    for column, parent in enumerate(parents):
        if parent >= 0:
            levels[parent] = max(levels[parent], levels[column])
    return np.array(levels)


def _schedule(
    parents: list[int], counts: np.ndarray, levels: np.ndarray, is_short: np.ndarray
) -> list[Int[np.ndarray, "steps batch width"]]:
    """The pivot columns of each stage's panels, padded with -1."""
    crown = _dense_crown(parents, np.where(is_short, -1, counts))
    level_of = levels.tolist()
    children: list[list[int]] = [[] for _ in parents]
    pieces: dict[int, list[int]] = {}  # by top column
    waits: dict[int, int] = {}  # how many steps of its stage must come before a piece
    for column in np.setdiff1d(np.flatnonzero(~is_short), crown).tolist():
        level = level_of[column]
        width = min(_WIDEST_PANEL, round(_FIRST_REACH * _GROWTH**level / 3))
        piece, wait = [column], 0
        peers = [child for child in children[column] if level_of[child] == level]
        for child in sorted(peers, key=lambda child: -waits[child]):
            if len(piece) + len(pieces[child]) <= width:
                piece += pieces.pop(child)
                wait = max(wait, waits[child])
            else:
                wait = max(wait, waits[child] + 1)
        pieces[column], waits[column] = piece, wait
        if parents[column] >= 0:
            children[parents[column]].append(column)

    layouts = []
    for level in sorted({level_of[top] for top in pieces}):
        tops = sorted((top for top in pieces if level_of[top] == level), key=waits.__getitem__)
        panels = _padded([sorted(pieces[top]) for top in tops])
        cost = (panels.shape[1] + counts[tops].max()) ** 2 // 2 + 1
        layouts.append(_batched(panels, np.bincount([waits[top] for top in tops]), cost))
    return [*layouts, np.array([[crown]])]


def _dense_crown(parents: list[int], counts: np.ndarray) -> list[int]:
    """The longest path to a root on which the factor is nearly full. It becomes one panel."""
    depths = np.zeros(len(parents), int)
    for column in reversed(range(len(parents))):
        if parents[column] >= 0:
            depths[column] = depths[parents[column]] + 1
    path = [int(np.argmax(np.where(counts >= 0.8 * depths, depths, -1)))]
    while parents[path[-1]] >= 0:
        path.append(parents[path[-1]])
    return path


def _batched(panels: np.ndarray, waves: np.ndarray, cost: int) -> np.ndarray:
    """Split each wave of independent panels into steps, at the batch size that costs least."""
    sizes = np.unique(np.geomspace(1, waves.max(), 32).round().astype(int))
    steps = -(-waves // sizes[:, None])
    best = np.argmin(steps.sum(axis=1) * (_STEP_COST + sizes * cost))
    gaps = steps[best] * sizes[best] - waves
    padded = np.insert(panels, np.repeat(np.cumsum(waves), gaps), -1, axis=0)
    return padded.reshape(-1, sizes[best], panels.shape[1])


def _padded(lists: list) -> np.ndarray:
    lengths = np.array([len(items) for items in lists])
    table = np.full((len(lists), lengths.max()), -1, np.int64)
    table[np.arange(table.shape[1]) < lengths[:, None]] = np.concatenate(lists)
    return table
