"""One subject's doses as events: when each happens, and what it does to the state.

A *record* is an entry of `Doses`, and a *pulse* is one of its repeats. Events are numbered: the
steady states, the other resets, the start of each pulse, and the end of each. The rate of
infusion into a compartment is one more state, which only these events change.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from numpyro_ode.indexing import take

MODELLED_RATE, MODELLED_DURATION = -1, -2
# The rank of an event that no row at its time sees.
LAST = np.iinfo(np.int32).max

type Params = tuple[Array, ...]


class Record(NamedTuple):
    time: Array
    interval: Array
    lag: Array
    amount: Array  # What arrives.
    rate: Array
    duration: Array
    constant: Array  # It is the steady state of a constant infusion.
    valid: Array


class Pulse(NamedTuple):
    record: Array
    start: Array
    end: Array
    bolus: Array
    rate: Array
    given: Array  # Whether anything of it happens.
    is_first: Array  # It starts at the record's own time.


class Table(NamedTuple):
    """Events that never happen are at infinity. Ties go by `rank`, and then by `order`."""

    times: Float[Array, " events"]
    rank: Int[Array, " events"]  # The first row that sees the event.
    order: Int[Array, " events"]
    valid: Bool[Array, ""]


@dataclass(frozen=True)
class Dosing:
    """Where the doses are among the inputs.

    Besides the columns of `Doses`, there are `pulse_record` and `pulse_repeat`, the records that
    are `steady` and the other `resets` (all padded with -1), and the `levels` of the steady states.
    A negative repeat is a dose from before a steady state, whose lag or infusion reaches past it.
    """

    places: tuple[tuple[str, int], ...]
    parameters: tuple[tuple[str, int, int], ...]  # The quantity, the compartment, and the place.
    states: int
    infused: tuple[int, ...]
    earlier: int  # How many doses from before a steady state are kept.
    # Give only the cycle that leads up to a record's steady state.
    cycle: bool = False

    def place(self, name: str) -> int:
        return dict(self.places)[name]

    @property
    def inputs(self) -> frozenset[int]:
        """The places of all that the table of events is made from."""
        return frozenset(place for name, place in self._named if name != "levels")

    @property
    def timing(self) -> frozenset[int]:
        names = {"time", "interval", "lag", "duration", "rate"}
        if "rate" in dict(self.places):
            names |= {"amount", "bioavailability"}
        return frozenset(place for name, place in self._named if name in names)

    @property
    def _named(self) -> list[tuple[str, int]]:
        return [*self.places, *((name, place) for name, _, place in self.parameters)]

    def count(self, params: Params) -> int:
        pulses = params[self.place("pulse_record")].shape[-1]
        resets = sum(params[self.place(name)].shape[-1] for name in ("steady", "resets"))
        return resets + pulses * (2 if self.infused else 1)

    def record(self, index: Array, params: Params) -> Record:
        def column(name: str, default: float = 0.0) -> Array:
            return self._column(name, index, params, default)

        def parameter(name: str, default: float) -> Any:
            value: Any = default
            for quantity, compartment, place in self.parameters:
                if quantity == name:
                    value = jnp.where(column("compartment") == compartment, params[place], value)
            return value

        code, interval, steady = column("rate"), column("interval"), column("steady_state") > 0
        fraction = column("bioavailability", 1.0) * parameter("bioavailability", 1.0)
        amount, lag = column("amount") * fraction, column("lag") + parameter("lag", 0.0)
        rate = jnp.where(code == MODELLED_RATE, parameter("rate", -1.0), code)
        rate = jnp.where(code == MODELLED_DURATION, 0, rate)
        given = jnp.where(
            code == MODELLED_DURATION, parameter("duration", -1.0), column("duration")
        )
        constant = steady & (column("amount") == 0) & (rate > 0)
        # Any period will do for a constant infusion.
        interval = jnp.where(constant & (interval == 0), 1, interval)
        duration = jnp.where(rate > 0, amount / jnp.where(rate > 0, rate, 1), given)
        duration, lag = jnp.where(constant, interval, duration), jnp.where(constant, 0, lag)

        values = jnp.stack([lag, rate, duration, interval, fraction])
        valid = jnp.all((values >= 0) & jnp.isfinite(values)) & jnp.isfinite(
            column("time") + amount
        )
        valid &= ((rate == 0) | (given == 0)) & ((code != MODELLED_RATE) | (rate > 0))
        valid &= (interval > 0) | ~(steady | (column("additional") > 0))
        valid &= (column("compartment") >= 0) & (column("compartment") < self.states)
        rate = jnp.where(rate > 0, rate, amount / jnp.where(duration > 0, duration, 1))
        return Record(column("time"), interval, lag, amount, rate, duration, constant, valid)

    def pulse(self, index: Array, params: Params) -> Pulse:
        number = take(params[self.place("pulse_record")], index)
        repeat = take(params[self.place("pulse_repeat")], index)
        record = self.record(jnp.maximum(number, 0), params)
        origin, shift = self.origin(record), repeat.astype(record.time.dtype)
        # Whole intervals of lag are counted apart, so that rounding cannot drop or double a dose.
        whole = _whole_intervals(record)
        lag = record.lag - whole * record.interval if self.cycle else record.lag
        pending = (repeat >= 0) | (shift + (0 if self.cycle else whole) >= 0)
        due = origin + shift * record.interval + lag
        start = jnp.where(pending, due + lax.stop_gradient(jnp.maximum(origin - due, 0)), origin)
        end, infuses = due + record.duration, record.duration > 0
        given = (number >= 0) & (pending | (infuses & (end > origin)))
        given &= ~record.constant | (self.cycle & (repeat == 0))
        bolus, rate = jnp.where(infuses, 0, record.amount), jnp.where(infuses, record.rate, 0)
        return Pulse(number, start, end, bolus, rate, given, start <= origin)

    def origin(self, record: Record) -> Array:
        """When a record takes effect."""
        return record.time - record.interval if self.cycle else record.time

    def moment(self, event: Array, params: Params) -> Array:
        resets, (is_end, pulse) = self._resets(params), self._pulse_of(event, params)
        time = jnp.where(is_end, pulse.end, pulse.start)
        if resets.size == 0:
            return time
        reset = self.origin(self.record(jnp.maximum(take(resets, event), 0), params))
        return jnp.where(event < len(resets), reset, time)

    def apply(self, event: Array, y: Array, y0: Array, params: Params) -> Array:
        """The state, with the rates of infusion at its end, just after an event."""
        resets, (is_end, pulse) = self._resets(params), self._pulse_of(event, params)
        target = self._column("compartment", jnp.maximum(pulse.record, 0), params)
        boluses = jnp.where((np.arange(self.states) == target) & ~is_end, pulse.bolus, 0)
        rates = jnp.where(
            np.array(self.infused, int) == target, jnp.where(is_end, -1, 1) * pulse.rate, 0
        )
        dosed = y + jnp.concatenate([boluses, rates]).astype(y.dtype)
        if resets.size == 0:
            return dosed
        record = jnp.maximum(take(resets, event), 0)
        mode = 1 if self.cycle else self._column("steady_state", record, params)
        after = jnp.where(
            mode == 1, 0, jnp.where(self._column("reset", record, params) != 0, y0, y)
        )
        if (levels := params[self.place("levels")]).size > 0:
            after += jnp.where(mode > 0, jnp.pad(take(levels, event), (0, len(self.infused))), 0)
        return jnp.where(event < len(resets), after, dosed)

    def table(self, t0: Array, params: Params) -> Table:
        """All the events of one subject."""
        numbers = jnp.arange(len(params[self.place("pulse_record")]))
        pulses, resets = jax.vmap(self.pulse, (0, None))(numbers, params), self._resets(params)
        owners = jnp.maximum(jnp.concatenate([resets, pulses.record]), 0)
        records = jax.vmap(self.record, (0, None))(owners, params)
        used, origins = jnp.concatenate([resets, pulses.record]) >= 0, self.origin(records)

        def column(name: str, default: int = 0) -> Array:
            return jax.vmap(lambda owner: self._column(name, owner, params, default))(owners)

        # A reset cancels whatever the records before it have still to do.
        count, cancels = (
            len(resets),
            used & ((column("steady_state") == 1) | (column("reset") != 0)),
        )
        since, number = origins[count:, None], owners[count:, None]
        later = (origins[:count] > since) | ((origins[:count] == since) & (owners[:count] > number))
        cutoff = jnp.min(
            jnp.where(later & cancels[:count], origins[:count], jnp.inf), axis=1, initial=jnp.inf
        )
        given = pulses.given & ((pulses.start < cutoff) | pulses.is_first)
        times = [
            jnp.where(used[:count], origins[:count], jnp.inf),
            jnp.where(given, pulses.start, jnp.inf),
        ]

        own_rank = jnp.concatenate([jnp.ones(count, bool), pulses.is_first])
        ordered = "first_row" in dict(self.places) and not self.cycle
        rank = jnp.where(own_rank, column("first_row"), jnp.where(records.lag > 0, -1, LAST))
        ranks = [rank if ordered else jnp.full_like(owners, LAST)]
        orders = [2 * owners + (np.arange(len(owners)) >= count)]
        if self.infused:
            ends = given & (records.duration[count:] > 0) & (pulses.end < cutoff)
            times.append(jnp.where(ends, jnp.maximum(pulses.end, pulses.start), jnp.inf))
            ranks.append(jnp.full_like(pulses.record, LAST))
            orders.append(orders[0][count:])

        # The earliest dose kept from before a steady state must be the last that reaches past it.
        spill = (records.lag + records.duration) * (1 - 1e-9) > (
            1 + self.earlier
        ) * records.interval
        spill |= _whole_intervals(records) > self.earlier
        sound = records.valid & (origins >= t0) & ~((column("steady_state") > 0) & spill)
        rank, order = (jnp.concatenate(parts).astype(jnp.int32) for parts in (ranks, orders))
        return Table(jnp.concatenate(times), rank, order, jnp.all(sound | ~used))

    def _resets(self, params: Params) -> Array:
        return jnp.concatenate([params[self.place(name)] for name in ("steady", "resets")], axis=-1)

    def _pulse_of(self, event: Array, params: Params) -> tuple[Array, Pulse]:
        index, count = event - len(self._resets(params)), len(params[self.place("pulse_record")])
        return index >= count, self.pulse(jnp.where(index >= count, index - count, index), params)

    def _column(self, name: str, record: Array, params: Params, default: float = 0) -> Array:
        if name not in dict(self.places):
            like = params[self.place("time")] if isinstance(default, float) else record
            return jnp.asarray(default, like.dtype)
        column = params[self.place(name)]
        return take(column, record) if column.ndim else column


def _whole_intervals(record: Record) -> Array:
    """How many whole intervals the lag is, give or take rounding."""
    ratio = record.lag / jnp.where(record.interval > 0, record.interval, jnp.inf)
    return lax.stop_gradient(jnp.floor(ratio + 1e3 * jnp.finfo(ratio.dtype).eps))
