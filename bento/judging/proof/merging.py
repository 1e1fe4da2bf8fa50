"""Where paths meet: one state that stands for every state that has arrived.

Values that differ are replaced by an unknown that the meeting owns. Each arrival binds those
unknowns anew, so what it knows about lines is translated into them, or given up.
"""

from collections.abc import Iterator
from typing import TypeVar

from bento.judging.proof.instructions import RSP
from bento.judging.proof.ordering import Fresh, Ordering, Owed
from bento.judging.proof.results import Risk, Unproved
from bento.judging.proof.state import PathState
from bento.judging.proof.values import CONSTANT, LINE, Base, Value, add, next_serial, plus, unknown

_MAX_LAST_STORES = 8
_PATIENCE, _MAX_OWED = 12, 96
_SCALES = (1, 2, 4, 8)
_Bindings = dict[Base, Value]
_Fact = TypeVar("_Fact")


class Meeting:
    def __init__(self, state: PathState) -> None:
        self.state = state.copy()
        self._born = next_serial()
        self._arrivals = 0  # that have changed the state
        self._owned: set[Base] = set()
        self._lost = unknown()  # a line that no register leads to any more

    def absorb(self, new: PathState) -> bool:
        """Returns whether the state has become more general."""
        old, merged = self.state, self.state.copy()
        self._chosen: dict[tuple[Base, Base, int], Value] = {}
        self._in_old: _Bindings = {}
        self._in_new: _Bindings = {}
        pairs: dict[int | Value, tuple[Value, Value]] = dict(
            enumerate(zip(old.registers, new.registers, strict=True))
        )
        escaped = old.escaped | new.escaped
        for place in {**old.slots, **new.slots}:
            both = old.slots.get(place), new.slots.get(place)
            frames = sum({value[0].frames for value in both if value}) and -1
            if place[0].serial > self._born:
                escaped |= frames
            elif frames or None not in both:
                pairs[place] = both[0] or unknown(), both[1] or unknown()
        merged.slots = {}
        # Sums come last, so that they can be written in terms of their parts.
        for where, pair in sorted(pairs.items(), key=lambda item: self._is_sum(*item[1])):
            value = self._meet(*pair, is_stack=where == RSP)
            if isinstance(where, int):
                merged.registers[where] = value
            else:
                merged.slots[where] = value
        merged.escape(escaped)
        merged.borrowed |= new.borrowed
        merged.comparison = old.comparison if old.comparison == new.comparison else None
        self._held = {base for base, _ in (*merged.registers, *merged.slots.values())}
        self._meet_orderings(merged.ordering, new.ordering)
        self.state = merged
        is_changed = _contents(merged) != _contents(old)
        self._arrivals += is_changed
        return is_changed

    def _is_sum(self, old: Value, new: Value) -> bool:
        return old[0] not in self._owned and bool(old[0].summands or new[0].summands)

    def _meet(self, old: Value, new: Value, is_stack: bool) -> Value:
        if old == new and old[0].serial < self._born:
            return old
        if self._is_sum(old, new):
            for value in (old, *self._names(new, self._in_new)):
                if (self._bound(value, self._in_old), self._bound(value, self._in_new)) == (
                    old,
                    new,
                ):
                    return value
        key = (old[0], new[0], new[1] - old[1])
        if is_stack or key not in self._chosen:
            self._chosen[key] = self._unknown_for(old, new, is_stack)
        return plus(self._chosen[key], old[1])

    def _unknown_for(self, old: Value, new: Value, is_stack: bool) -> Value:
        """What stands for the base of `old`."""
        is_frame = is_stack and all(base.is_frame and offset <= 0 for base, offset in (old, new))
        # Nothing may be in use above a frame's base, so that base is the value itself.
        offset = 0 if is_frame else old[1]
        sides = plus(old, -offset), plus(new, -offset)
        alignment = min(min(base.alignment, shift & -shift or LINE) for base, shift in sides)
        frames, base = old[0].frames | new[0].frames, old[0]
        is_unchanged = (base.alignment, base.frames, base.is_frame) == (alignment, frames, is_frame)
        if not (base in self._owned and is_unchanged and base not in self._in_new):
            base = unknown(frames, is_frame=is_frame, alignment=alignment)[0]
            self._owned.add(base)
        self._in_old[base], self._in_new[base] = sides
        return base, offset - old[1]

    def _bound(self, value: Value, bindings: _Bindings) -> Value | None:
        """What a value of the merged state is on one side."""
        if value[0].serial < self._born or value == self._lost:
            return value
        total: Value = CONSTANT, value[1]
        for base, weight in value[0].terms:
            if base.serial > self._born and base not in bindings:
                return None
            total = add(total, bindings.get(base, (base, 0)), weight)
        return total

    def _names(self, value: Value, bindings: _Bindings) -> Iterator[Value]:
        """The values of the merged state that are `value` on one side."""
        base, offset = value
        for owned, (bound, shift) in bindings.items():
            if bound is base:
                yield plus((owned, offset), -shift)
        if base.summands:
            rest, total = value, (CONSTANT, 0)
            for owned, part in bindings.items():
                if part[0].summands is None and (weight := dict(rest[0].terms).get(part[0])):
                    rest, total = add(rest, part, -weight), add(total, (owned, 0), weight)
            if total[0] is not CONSTANT and rest[0].serial < self._born:
                yield add(total, rest)
        if base.serial < self._born or value == self._lost:
            yield value

    def _line_names(self, line: Value, bindings: _Bindings) -> Iterator[Value]:
        """An index that is still a constant, or a sum that cancels the base, has left no trace in
        the address. So each is tried."""
        names = list(self._names(line, bindings))
        yield from names
        for owned, part in bindings.items():
            if part[0].summands is not None and part[0].serial < self._born:
                zero = add((owned, 0), part, -1)
                yield from (add(name, zero, scale) for name in names for scale in _SCALES)

    def _meet_orderings(self, merged: Ordering, new: Ordering) -> None:
        merged.flags |= new.flags
        merged.window |= new.window
        if merged.owed or new.owed:
            if len(new.owed) > _MAX_OWED:
                raise Unproved(Risk.LIMIT, "too many of its flushes are open at once")
            owed: dict[Value, Owed] = {}
            for line, debt in self._either(merged.owed, new.owed):
                # A loop that owes one more line in each round would never settle.
                if self._arrivals > _PATIENCE and line not in merged.owed:
                    line = self._lost
                owed[line] = debt.merged(owed.get(line))
            merged.owed = owed
        if merged.last_stores is None or new.last_stores is None:
            merged.last_stores = None
        elif merged.last_stores or new.last_stores:
            sides = [dict(sorted(o.last_stores or (), key=lambda s: -s[1])) for o in (merged, new)]
            stores = dict.fromkeys(self._either(*sides))
            is_known = len(stores) <= _MAX_LAST_STORES and self._lost not in dict(iter(stores))
            merged.last_stores = tuple(stores) if is_known else None
        fresh = {}
        for line, flush in merged.fresh.items():
            for name in self._names(line, self._in_old):
                if other := new.fresh.get(self._bound(name, self._in_new) or self._lost):
                    fresh[name] = Fresh(flush.where & other.where, min(flush.behind, other.behind))
        merged.fresh = fresh
        mapped = {}
        for start, size in merged.mapped.items() if new.mapped else ():
            for name in self._line_names(start, self._in_old):
                if other_size := new.mapped.get(self._bound(name, self._in_new) or self._lost):
                    mapped[name] = min(size, other_size)
        merged.mapped = mapped

    def _either(
        self, old: dict[Value, _Fact], new: dict[Value, _Fact]
    ) -> Iterator[tuple[Value, _Fact]]:
        """Both sides' facts, under one name where one serves for both."""
        chosen: list[Value] = []
        sides = ((new, self._in_new), (old, self._in_old))
        for (facts, bindings), (others, other_bindings) in (sides, sides[::-1]):
            for line, fact in facts.items():
                names = [name for name in chosen if self._bound(name, bindings) == line]
                names = names or sorted(
                    (self._line_names if others else self._names)(line, bindings),
                    key=lambda name: (
                        self._bound(name, other_bindings) not in others,
                        name[0] not in self._held,
                    ),
                )
                chosen.append(names[0] if names else self._lost)
                yield chosen[-1], fact


def _contents(state: PathState) -> tuple[object, ...]:
    ordering = state.ordering
    stores = None if ordering.last_stores is None else set(ordering.last_stores)
    known = (state.registers, state.slots, state.escaped, state.comparison, state.borrowed)
    return (
        *known,
        ordering.mapped,
        ordering.flags,
        ordering.window,
        ordering.owed,
        ordering.fresh,
        stores,
    )
