"""Turns a draft's graph into code for the assembler."""

from enum import Enum, auto

from iced_x86 import Code, Mnemonic, OpKind, Register

from bento.binary.facts.analyser import popped_before
from bento.binary.facts.graph import Node
from bento.binary.facts.semantics import R11
from bento.binary.flow import Flow, Instruction
from bento.binary.flow.instructions import ENDBR64, NEXT
from bento.rewriting.backends.assembler import Item, Jump, Label, Raw, Word
from bento.rewriting.backends.encoding import (
    BELOW,
    EQUAL,
    RETURN,
    branch,
    encode,
    move_stack,
    relocated,
    with_operand,
)
from bento.rewriting.output import Origin
from bento.rewriting.rules import ops
from bento.rewriting.rules.draft import Draft

_LONGEST_CHAIN = 3
_PUSH_WORD = b"\xff\x35\0\0\0\0"
_KEEP_THEIR_CALL = (ops.StreamingCopy, ops.PersistUnstreamed)


class Addresses(Enum):
    """How new code names an address of the original."""

    IMMEDIATE = auto()
    WORD = auto()  # it reads bento's data
    LEA = auto()  # it has no data, and borrows a register


class Emitter:
    """Emits one copy. `entries` gives the label that each detour's address leads to."""

    def __init__(self, draft: Draft, addresses: Addresses) -> None:
        self._draft = draft
        self._addresses = addresses
        self._labels: dict[Node, Label] = {}
        self._items: list[Item] = []
        self._stubs: list[Item] = []
        self.entries: dict[int, Label] = {}

    def emit(self) -> list[Item]:
        """It starts with the code for the first entry."""
        graph, items = self._draft.graph, self._items
        for entry in graph.entries:
            assert entry.place is not None
            code = items if entry is graph.entries[0] else self._stubs
            code.append(self.entries.setdefault(entry.place, Label()))
            self._follow(entry.successors[0], code)
        nodes = [node for node in graph.nodes if node.instruction is not None]
        run, edited = bytearray(), self._draft.ops
        for node, following in zip(nodes, [*nodes[1:], None], strict=True):
            instruction = node.instruction
            assert instruction is not None
            if not run:
                items += [self._label(node), _origin(node, "")]
            # Most instructions need no item of their own.
            if instruction.flow is NEXT and node not in edited and _is_plain(node, instruction):
                run += instruction.data
                if node.successors[0] is following and len(following.predecessors) == 1:
                    if following.instruction and following.instruction.address == instruction.end:
                        continue
                items.append(Raw(bytes(run)))
                self._follow(node.successors[0], items)
            else:
                items.append(Raw(bytes(run)))
                self._emit_node(node, instruction)
            run.clear()
        return items + self._stubs

    def _label(self, node: Node) -> Label:
        return self._labels.get(node) or self._labels.setdefault(node, Label())

    def _follow(self, node: Node, code: list[Item]) -> None:
        """The way along an edge, with what the rules have put on it."""
        while node.instruction is None and node.place is None:
            if (op := self._draft.ops[node]) is not None:
                code += [_origin(node, self._draft.roles[node]), *encode(op, None)]
            (node,) = node.successors
        code += [_origin(node, "jump"), Jump(node.place or self._label(node))]

    def _target(self, node: Node) -> Label | int:
        """The same, for a branch."""
        if node.instruction is not None or node.place is not None:
            return node.place or self._label(node)
        self._stubs.append(stub := Label())
        self._follow(node, self._stubs)
        return stub

    def _emit_node(self, node: Node, instruction: Instruction) -> None:
        items, flow = self._items, instruction.flow
        if node.leaves:
            items += [_origin(node, "jump"), Jump(instruction.address)]
            return
        if node.targets:
            self._emit_guard(node, instruction)
        elif node in self._draft.ops:
            op = self._draft.ops[node]
            items += [_origin(node, "replaced"), *(encode(op, instruction) if op else [])]
            if not node.successors and not isinstance(op, _KEEP_THEIR_CALL):
                items.append(Raw(RETURN))
        elif node.callee:
            self._emit_inlined_call(node, instruction)
        elif flow is Flow.RETURN and node.successors:
            items += [_origin(node, "inline"), move_stack(8)]
        elif flow is Flow.BRANCH:
            items += [_origin(node, "jump"), *branch(instruction, self._target(node.successors[1]))]
        elif not (flow is Flow.JUMP and node.successors) and not _does_nothing(instruction):
            code = relocated(instruction)
            is_linear = isinstance(code, Raw) and len(code.data) == len(instruction.data)
            items += [_origin(node, "" if is_linear else "replaced"), code]
        if node.successors:
            self._follow(node.successors[-1 if node.targets else 0], items)

    def _emit_inlined_call(self, node: Node, call: Instruction) -> None:
        """The original return address is pushed, so that the stack is as it would have been."""
        if call.flow is not Flow.CALL:
            return
        self._items.append(origin := _origin(node, "inline"))
        if self._addresses is Addresses.IMMEDIATE:
            self._items.append(Raw(b"\x68" + call.end.to_bytes(4, "little")))
        elif self._addresses is Addresses.WORD:
            self._items.append(Raw(_PUSH_WORD, Word(call.end)))
        else:
            # push rax; push rax; lea rax, [...]; mov [rsp+8], rax; pop rax
            self._items += [Raw(b"\x50"), origin._replace(stack=8), Raw(b"\x50")]
            self._items += [origin._replace(stack=16), Raw(b"\x48\x8d\x05\0\0\0\0", call.end)]
            self._items.append(Raw(b"\x48\x89\x44\x24\x08\x58"))

    def _emit_guard(self, node: Node, jump: Instruction) -> None:
        """Falls through on a miss."""
        hits = list(zip(node.targets, map(self._target, node.successors[:-1]), strict=True))
        if len(hits) > _LONGEST_CHAIN:
            hits.sort(key=lambda hit: hit[0])
        self._search(node, jump, hits, miss := Label())
        self._items.append(miss)

    def _search(
        self, node: Node, jump: Instruction, hits: list[tuple[int, Label | int]], miss: Label
    ) -> None:
        items = self._items
        if len(hits) <= _LONGEST_CHAIN:
            for address, target in hits:
                items += [*self._compare(node, jump, address), Jump(target, EQUAL)]
            items.append(Jump(miss))
            return
        middle, lower = len(hits) // 2, Label()
        address, target = hits[middle]
        items += [*self._compare(node, jump, address), Jump(target, EQUAL), Jump(lower, BELOW)]
        self._search(node, jump, hits[middle + 1 :], miss)
        items.append(lower)
        self._search(node, jump, hits[:middle], miss)

    def _compare(self, node: Node, jump: Instruction, address: int) -> list[Item]:
        origin, decoded = _origin(node, "guard"), jump.decoded
        if node.slot is None and decoded.op0_kind == OpKind.REGISTER:
            return [origin, self._compare_register(decoded.op0_register - Register.RAX, address)]
        if self._addresses is Addresses.IMMEDIATE:
            return [origin, _compare_memory(node, jump, address)]
        lower = origin._replace(stack=8)
        # A call overwrites that slot anyway, and a register that was just popped is still in it.
        if jump.flow is Flow.CALL:
            register, save = R11, Raw(_with_register(0x50, R11))
        else:
            pop = popped_before(node.context.function, jump)
            assert pop is not None
            register, save = pop.decoded.op0_register - Register.RAX, move_stack(-8)
        compare, restore = self._compare_register(register, address), _with_register(0x58, register)
        return [origin, save, lower, _load(node, jump, register), compare, Raw(restore), origin]

    def _compare_register(self, register: int, address: int) -> Raw:
        if self._addresses is Addresses.IMMEDIATE:
            opcode = bytes([0x48 | register >> 3, 0x81, 0xF8 | register & 7])
            return Raw(opcode + address.to_bytes(4, "little"))
        return Raw(_rip_relative(0x3B, register), Word(address))


def _origin(node: Node, role: str) -> Origin:
    address, context = node.position
    return Origin(address, 0, role, context.calls[0].address if context.call else 0)


def _is_plain(node: Node, instruction: Instruction) -> bool:
    decoded = instruction.decoded
    return not (decoded.is_ip_rel_memory_operand or node.leaves or _does_nothing(instruction))


def _does_nothing(instruction: Instruction) -> bool:
    return instruction.decoded.mnemonic == Mnemonic.NOP or instruction.data == ENDBR64


def _with_register(opcode: int, register: int) -> bytes:
    return b"\x41" * (register >> 3) + bytes([opcode | register & 7])


def _rip_relative(opcode: int, register: int) -> bytes:
    return bytes([0x48 | register >> 3 << 2, opcode, (register & 7) << 3 | 5]) + bytes(4)


def _load(node: Node, jump: Instruction, register: int) -> Raw:
    """The target, with rsp one word lower than the jump has it."""
    if node.slot is not None:
        return Raw(_rip_relative(0x8B, register), node.slot)
    is_on_stack = jump.decoded.memory_base == Register.RSP
    return with_operand(jump, Code.MOV_R64_RM64, register, 8 * is_on_stack)


def _compare_memory(node: Node, jump: Instruction, address: int) -> Raw:
    if node.slot is not None:
        load = Raw(_rip_relative(0x8B, 7), node.slot, 3)
    else:
        load = with_operand(jump, Code.MOV_R64_RM64, 7)
    # `mov rdi, operand` differs from `cmp operand, imm32` in its opcode alone.
    prefixes, _, rest = load.data.partition(b"\x8b")
    return load._replace(data=prefixes + b"\x81" + rest + address.to_bytes(4, "little"))
