"""Follows a flushed line into a call, to see whether the callee loads it before it stores to it.

A summary has no order, and only short functions get one. This is for the rest.
"""

from collections import deque
from collections.abc import Callable, Iterator
from functools import cache

from bento.binary.facts.invalidation.accesses import Accesses
from bento.binary.facts.invalidation.addresses import Address, Term
from bento.binary.facts.invalidation.parameters import ARGUMENTS
from bento.binary.facts.invalidation.summaries import Access, Use

# The instructions and the callees that one line is followed through.
_MAX_STEPS, _MAX_CALLEES, _MAX_DEPTH = 4000, 12, 6

Translation = Callable[[Address], Address]
CalleeOf = Callable[[Accesses, int], Accesses | None]


class Descent:
    def __init__(
        self, line: Address, touches: Callable[[Access], bool], callee_of: CalleeOf, steps: int
    ) -> None:
        """`line` and the accesses that `touches` judges are in the outermost caller's terms."""
        self._ingredients = set(ingredients(line))
        self._is_global = line.is_known_to_callers and not line.arguments
        self._touches = touches
        self._callee_of = callee_of
        self._steps_left, self._callees_left = min(steps, _MAX_STEPS), _MAX_CALLEES

    def first_loads(self, caller: Accesses, at: int) -> list[Address]:
        """The loads of the line that some path of the call comes to with no store before."""
        return list(self._in_call(caller, at, lambda address: address, _MAX_DEPTH))

    def _in_call(
        self, caller: Accesses, at: int, outward: Translation, depth: int
    ) -> Iterator[Address]:
        if at not in caller.calls or min(depth, self._steps_left, self._callees_left) <= 0:
            return
        if not (self._is_global and depth == _MAX_DEPTH) and not self._is_given(
            caller, at, outward
        ):
            return
        if callee := self._callee_of(caller, at):
            self._callees_left -= 1
            call = caller.calls[at]
            translated = cache(lambda address: outward(call.value_of(address, at)))
            yield from self._in_function(callee, translated, depth - 1)

    def _is_given(self, caller: Accesses, at: int, outward: Translation) -> bool:
        """Whether an argument, or the object on the stack that it points to, leads to the line."""
        before = caller.calls[at].before
        values = [before.registers[number] for number in ARGUMENTS]
        values += [before.memory[value] for value in values if value in before.memory]
        return any(term in self._ingredients for each in values for term, _ in outward(each).terms)

    def _in_function(self, callee: Accesses, outward: Translation, depth: int) -> Iterator[Address]:
        waiting, seen = deque([callee.function.start]), {callee.function.start}
        while waiting and self._steps_left > 0:
            self._steps_left -= 1
            at = waiting.popleft()
            accesses = (
                Access(use, outward(address), 0 if address.loops else size)
                for use, address, size in callee.at.get(at, ())
                if address.is_known_to_callers
            )
            found = list(filter(self._touches, accesses))
            uses = {access.use for access in found}
            if uses.isdisjoint((Use.STORE, Use.GIVEN)) and found:
                yield from (access.address for access in found)
            else:
                yield from self._in_call(callee, at, outward, depth)
            for later in callee.blocks.successors.get(at, ()) if uses <= {Use.LOAD} else ():
                if later not in seen:
                    seen.add(later)
                    waiting.append(later)


def ingredients(address: Address) -> Iterator[Term]:
    for term, _ in address.terms:
        yield term
        for operand in term.operands:
            yield from ingredients(operand)
