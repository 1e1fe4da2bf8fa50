"""Turns a finished draft, whose additions lie on edges, into edits of instructions."""

from bento.binary.facts.graph import Context, Node
from bento.binary.flow import Flow
from bento.rewriting.plan.edits import Edit, FunctionPlan, Inline, Ops
from bento.rewriting.rules.draft import Draft
from bento.rewriting.rules.ops import ReturnAddress


class NoPlaceError(Exception):
    """Something must run between two instructions, neither of which can move."""


def lower(draft: Draft) -> FunctionPlan:
    graph = draft.graph
    edits: dict[Node, Edit] = {}

    def edit_of(node: Node) -> Edit:
        assert node.instruction is not None
        return edits.setdefault(node, Edit(node.instruction))

    for node, op in draft.ops.items():
        if node.instruction is not None:
            if node.has_fixed_exits:
                raise NoPlaceError
            edit_of(node).body = () if op is None else (op,)
            continue
        (source,) = node.predecessors
        if source in draft.ops and source.instruction is None:
            continue
        ops, target = _chain(draft, node)
        if not ops:
            continue
        if not source.has_fixed_exits:
            assert source.instruction is not None
            flow = source.instruction.flow
            is_taken = flow is Flow.BRANCH and source.successors[1] is node
            if is_taken or (flow is Flow.JUMP and source.callee is None):
                edit_of(source).taken = ops
            else:
                edit_of(source).after = ops
        elif _can_move(target):
            edit_of(target).arrival = _union(edit_of(target).arrival, ops)
        elif source.instruction and source.instruction.flow is Flow.COMPUTED_JUMP:
            # Only fences lead to such a target, and one on the table's other ways does no harm.
            edit_of(source).before = _union(edit_of(source).before, ops)
        else:
            raise NoPlaceError
    # A real call would overwrite the slot that holds a coalesced line.
    for node in [*edits, *(node for node in draft.holding if node.callee)]:
        call = node if node.callee else node.context.call
        while call is not None:
            edit_of(call)
            call = call.context.call
    return FunctionPlan(graph.function, _edits_in(graph.root, edits))


def _chain(draft: Draft, node: Node) -> tuple[Ops, Node]:
    ops = []
    while node.instruction is None and node in draft.ops:
        if (op := draft.ops[node]) is not None:
            ops.append(op)
        (node,) = node.successors
    return tuple(ops), node


def _union(first: Ops, second: Ops) -> Ops:
    return tuple(dict.fromkeys(first + second))


def _can_move(node: Node) -> bool:
    instruction = node.instruction
    return bool(instruction and (node.callee or node.context.function.can_move(instruction)))


def _return_addresses(abort: Node) -> Ops:
    """A copy aborts through the original's call, with the frames that a backtrace expects."""
    ops, call = [], abort.context.call
    while call is not None:
        assert call.instruction is not None
        if call.instruction.flow is Flow.CALL and call.stack and abort.stack:
            slot = call.stack.offset - 8 - abort.stack.offset
            ops.append(ReturnAddress(slot, call.instruction.end))
        call = call.context.call
    return tuple(ops)


def _edits_in(context: Context, edits: dict[Node, Edit]) -> dict[int, Edit]:
    found = {}
    for address, node in context.nodes.items():
        edit = edits.get(node)
        callee = node.callee
        # Inside a copy every call is copied too, so that new code holds no return address.
        if callee is not None and (edit is not None or context.call is not None):
            assert node.instruction is not None
            edit = edit or Edit(node.instruction)
            inner = _edits_in(callee, edits)
            edit.inline = Inline(callee.function, list(callee.nodes), callee.returns_outside, inner)
        elif node.is_call and context.call is not None:
            assert node.instruction is not None
            edit = Edit(node.instruction, before=_return_addresses(node))
        if edit is not None:
            found[address] = edit
    return found
