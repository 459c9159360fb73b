"""BlackJAX's NUTS as one compiled program, which advances a chain by a chunk of draws."""

import functools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from blackjax.adaptation.step_size import DualAveragingAdaptationState, dual_averaging_adaptation
from blackjax.mcmc import nuts
from blackjax.mcmc.hmc import HMCState
from blackjax.mcmc.integrators import IntegratorState
from jaxtyping import Array

from numpyro_ode.infer.density import KEY, Point
from numpyro_ode.infer.mcmc.checkpoint import Checkpoint
from numpyro_ode.infer.mcmc.coordinates import Coordinates
from numpyro_ode.infer.mcmc.metric import Metric
from numpyro_ode.infer.rows import Table, fill_rows, first_rows
from numpyro_ode.infer.workers import in_threads, is_on_mesh, is_shared, on_all_hosts

# A chunk should take about this long, so that the progress bar moves and Ctrl-C is heard.
_CHUNK_SECONDS = 0.2
# Hosts exchange their chains' draws, and chains take turns on a mesh, after this many.
_BLOCK = 100
# On a mesh all hosts must take equal chunks, so no clock can set their length.
_MESH_CHUNK = 10


class Chain(NamedTuple):
    """All that a chain's future depends on. How it is cut into chunks makes no difference."""

    point: Point
    key: Any
    iteration: Any
    tuning: DualAveragingAdaptationState

    @classmethod
    def start(cls, point: Point, key: np.ndarray, step_size: float) -> "Chain":
        point = point._replace(failures=point.failures.astype(np.int32), inner=None)
        return cls(point, key, np.int64(0), None).with_step(step_size)

    def at(self, point: Point) -> "Chain":
        """The chain, moved to another point that has a density."""
        return self._replace(point=point._replace(failures=self.point.failures, inner=None))

    def with_step(self, step_size: float) -> "Chain":
        """The chain with its adaptation begun afresh from `step_size`."""
        log_step = np.log(np.float64(step_size))
        tuning = DualAveragingAdaptationState(
            log_step, log_step, np.int64(1), np.float64(0), log_step
        )
        return self._replace(tuning=tuning)

    @property
    def step_size(self) -> float:
        return float(np.exp(self.tuning.log_step_size_avg))


class Draws(NamedTuple):
    """One row for each transition. `failures` covers every leapfrog step, as in `Point`.

    `position` is the density's own. `gradient` and `lp` belong to the `whitened` one.
    """

    position: Any
    whitened: Any
    gradient: Any
    lp: Any
    energy: Any
    acceptance_rate: Any
    step_size: Any
    n_steps: Any
    tree_depth: Any
    diverging: Any
    failures: Any


class Settings(NamedTuple):
    """How to sample. With a `target_accept` the step adapts, by more if `gamma` is smaller.

    A trajectory is cut off `reach` steps from where it began, which only a warm-up may ask for.
    """

    coordinates: Coordinates
    metric: Metric
    target_accept: float = 0.0
    gamma: float = 1.0
    reach: float = np.inf


class Sampler:
    """Runs chains on a density, each in its own thread, so that none waits for another."""

    def __init__(
        self,
        coordinates: Coordinates,
        rank: int,
        max_tree_depth: int,
        checkpoint: Checkpoint,
        tick: Callable[[int], Any],
    ) -> None:
        density = coordinates.density
        size = density.layout.size
        self._checkpoint, self._tick = checkpoint, tick
        self._capacity = int(np.clip(2**18 // size, 1, 250))
        self._chunk = 1

        def trace() -> jax.stages.Traced:
            zeros = np.zeros(size)
            point = Point(zeros, np.float64(0), zeros, np.zeros(len(density.guards)))
            chain = Chain.start(point, np.zeros(KEY.shape, KEY.dtype), 1.0)
            advance = functools.partial(_advance, coordinates, self._capacity, max_tree_depth)
            settings = Settings(coordinates, Metric.diagonal(zeros, rank))
            return jax.jit(advance).trace(chain, _arrays(settings), 0, density.floats)

        name = ("nuts", coordinates.effects.key, rank, max_tree_depth)
        self._advance = density.program(name, trace)

    def run(
        self,
        chains: list[Chain],
        settings: Settings,
        count: int,
        sink: Callable[[int, int, Draws], Any],
    ) -> list[Chain]:
        """Advance every chain by `count` draws, which go to `sink(chain, offset, draws)`."""
        self._verify(chains, settings.coordinates)
        run, numbers = functools.partial(self._run_chain, settings), range(len(chains))
        if not (is_shared() or is_on_mesh()):
            return in_threads(lambda i: run(i, chains[i], count, sink), numbers, len(chains))

        def run_block(size: int, job: tuple[int, Chain]) -> tuple[Chain, Draws]:
            table = Table(size)
            return run(*job, size, lambda _, *rows: table.write((), *rows)), table.columns

        for start in range(0, count, _BLOCK):
            block = functools.partial(run_block, min(_BLOCK, count - start))
            ends = on_all_hosts(block, enumerate(chains), len(chains))
            chains = [chain for chain, _ in ends]
            for number, (_, draws) in enumerate(ends):
                sink(number, start, draws)
        return chains

    def _run_chain(
        self, settings: Settings, number: int, chain: Chain, count: int, sink: Callable
    ) -> Chain:
        arrays, done = _arrays(settings), 0
        while done < count:
            iteration, saved = int(chain.iteration), self._saved(number, chain)
            if saved and len(saved[1].lp) <= count - done:
                chain, draws = saved
            else:
                size, began = min(self._chunk, count - done), time.perf_counter()
                chain, draws = self._advance(chain, arrays, size)
                chain, draws = jax.tree.map(np.asarray, chain), first_rows(draws, size)
                in_time = size * _CHUNK_SECONDS / (time.perf_counter() - began)
                wanted = _MESH_CHUNK if is_on_mesh() else in_time
                self._chunk = int(np.clip(wanted, 1, self._capacity))
                if not settings.target_accept:  # Only a warm-up learns from these.
                    draws = draws._replace(whitened=np.zeros(0), gradient=np.zeros(0))
                self._checkpoint.write(number, iteration, jax.tree.leaves((chain, draws)))
            sink(number, done, draws)
            done += len(draws.lp)
            self._tick(len(draws.lp))
        return chain

    def _saved(self, number: int, chain: Chain) -> tuple[Chain, Draws] | None:
        """The checkpoint's next chunk of a chain, and the chain after it."""
        arrays = self._checkpoint.read(number, int(chain.iteration))
        return jax.tree.unflatten(_SAVED, arrays) if arrays else None

    def _verify(self, chains: list[Chain], coordinates: Coordinates) -> None:
        """Before any chain goes on, so that nothing is added to another model's checkpoint."""
        for number, chain in enumerate(chains):
            if saved := self._saved(number, chain):
                self._checkpoint.verify(saved[0].point, coordinates.evaluator())

    def collect(
        self, chains: list[Chain], settings: Settings, count: int
    ) -> tuple[list[Chain], Draws]:
        """`run`, returning the draws with a leading axis of chains."""
        table = Table(len(chains), count)
        return self.run(chains, settings, count, table.write), table.columns


_SAVED = jax.tree.structure(
    (
        Chain(Point(0, 0, 0, 0), 0, 0, DualAveragingAdaptationState(0, 0, 0, 0, 0)),
        Draws._make([0] * len(Draws._fields)),
    )
)


def _arrays(settings: Settings) -> tuple:
    return settings.coordinates.pseudo, settings.metric, np.array(settings[2:], float)


def _advance(
    coordinates: Coordinates,
    capacity: int,
    max_tree_depth: int,
    chain: Chain,
    settings: tuple,
    count: Array,
    floats: list,
) -> tuple[Chain, Draws]:
    pseudo, metric, (target_accept, gamma, reach) = settings
    place, evaluate = coordinates.traced()

    # The momentum lives in the metric's own coordinates, so BlackJAX sees a unit metric. It never
    # looks inside a state's gradient, which therefore carries all else that a step needs.
    def leapfrog(state: IntegratorState, step: Array) -> IntegratorState:
        force, _, _, distance = state.logdensity_grad
        momentum = state.momentum + step / 2 * force
        point = evaluate(state.position + step * metric.times(momentum), pseudo, floats)
        force = metric.transpose_times(point.gradient)
        return IntegratorState(
            point.position,
            momentum + step / 2 * force,
            jnp.where(distance < reach, point.log_density, -jnp.inf),
            (force, point.gradient, point.failures, distance + 1),
        )

    kernel = nuts.build_kernel(integrator=lambda *_: leapfrog)
    _, adapt, _ = dual_averaging_adaptation(target_accept, gamma=gamma)

    def transition(chain: Chain, _: Array) -> tuple[Chain, Draws]:
        key = jax.random.wrap_key_data(chain.key, impl="threefry2x32")
        key = jax.random.fold_in(key, chain.iteration)
        step = jnp.exp(chain.tuning.log_step_size)
        position, log_density, gradient, failures = chain.point[:4]
        carried = (metric.transpose_times(gradient), gradient, failures, jnp.zeros(()))
        state = HMCState(position, log_density, carried)
        state, info = kernel(key, state, None, step, np.ones(len(position)), max_tree_depth)
        point = Point(state.position, state.logdensity, *state.logdensity_grad[1:3])
        # A failure ends its trajectory at once, so it can only lie at one of the two ends.
        ends = (info.trajectory_leftmost_state, info.trajectory_rightmost_state)
        failures = ends[0].logdensity_grad[2] | ends[1].logdensity_grad[2]
        tuning = jax.tree.map(
            functools.partial(jnp.where, target_accept > 0),
            adapt(chain.tuning, info.acceptance_rate),
            chain.tuning,
        )
        draw = Draws(
            position=place(point.position, pseudo, floats),
            whitened=point.position,
            gradient=point.gradient,
            lp=point.log_density,
            energy=info.energy,
            acceptance_rate=info.acceptance_rate,
            step_size=step,
            n_steps=info.num_integration_steps,
            tree_depth=info.num_trajectory_expansions,
            diverging=info.is_divergent & jnp.all(failures == 0),
            failures=failures,
        )
        return Chain(point, chain.key, chain.iteration + 1, tuning), draw

    return fill_rows(transition, chain, count, capacity)
