"""A function's basic blocks and loops."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cache

from bento.binary.flow import Flow, Function, Instruction


class Blocks:
    def __init__(self, function: Function) -> None:
        self._function = function
        code = function.instructions
        self.successors = {
            address: [each for each in function.successors(instruction) if each in code]
            for address, instruction in code.items()
        }
        self.predecessors: dict[int, list[int]] = defaultdict(list)
        for address, following in self.successors.items():
            for each in following:
                self.predecessors[each].append(address)
        # For each loop head, the instructions that lead back to it.
        self.back_edges: dict[int, list[int]] = {}
        # In reverse postorder, by their first addresses.
        self.in_order = dict(reversed(list(self._in_postorder())))
        self._rank = {i.address: n for n, block in enumerate(self.in_order.values()) for i in block}
        self.loop = cache(self._find_loop)

    def leaves(self, jump: Instruction) -> bool:
        """Whether it is a tail call."""
        if jump.flow is Flow.COMPUTED_JUMP:
            return jump.address not in self._function.tables
        return jump.target is not None and jump.target not in self._function

    def closes_loop(self, source: int, head: int) -> bool:
        return source in self.back_edges.get(head, ())

    def _block_at(self, start: int) -> list[Instruction]:
        code = self._function.instructions
        block = [code[start]]
        while len(following := self.successors[block[-1].address]) == 1:
            (address,) = following
            if len(self.predecessors[address]) > 1 or address in self._function.entries:
                break
            block.append(code[address])
        return block

    def _in_postorder(self) -> Iterator[tuple[int, list[Instruction]]]:
        function, seen, open_blocks = self._function, set[int](), set[int]()
        entries = sorted(function.entries, key=lambda entry: (entry != function.start, entry))
        stack: list[tuple[list[Instruction], Iterator[int]]] = [([], iter(entries))]
        while stack:
            block, following = stack[-1]
            for start in following:
                if start in open_blocks:
                    self.back_edges.setdefault(start, []).append(block[-1].address)
                elif start not in seen:
                    seen.add(start)
                    open_blocks.add(start)
                    found = self._block_at(start)
                    stack.append((found, iter(self.successors[found[-1].address])))
                    break
            else:
                stack.pop()
                if block:
                    open_blocks.remove(block[0].address)
                    yield block[0].address, block

    def _find_loop(self, head: int) -> set[int]:
        inside, waiting = {head}, list(self.back_edges.get(head, ()))
        while waiting:
            address = waiting.pop()
            if address not in inside and self._rank.get(address, -1) >= self._rank[head]:
                inside.add(address)
                waiting += self.predecessors[address]
        return inside
