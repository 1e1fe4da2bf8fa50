"""Plans the redirects beside the rules' own edits."""

from iced_x86 import Register

from bento.binary.elf import demangle
from bento.binary.flow import Flow, Function, Instruction, Program, Site
from bento.binary.flow.instructions import ENDBR64, decode_one
from bento.rewriting.plan import Edit, FunctionPlan, Unfit
from bento.rewriting.plan.planner import Action, Outcome, Planner
from bento.rewriting.plan.request import Request
from bento.rewriting.redirect.helpers import Redirect
from bento.rewriting.redirect.routines import PRIMITIVES, routine
from bento.rewriting.redirect.signature import constant_result, keeps_rax, takes_32_bits
from bento.rewriting.rules.ops import Raw
from bento.support.errors import BentoError

# Each pair is `mov [rsp-64], r64; mov r32, r32` and `mov r64, [rsp-64]`: a slot that the routines
# leave free.
_NARROWING = {
    Register.RSI: (bytes.fromhex("48897424c0 89f6"), bytes.fromhex("488b7424c0")),
    Register.RDX: (bytes.fromhex("48895424c0 89d2"), bytes.fromhex("488b5424c0")),
}
_JUMP_SIZED_RET = bytes.fromhex("2e2e2e2ec3")
_MOV_EAX, _MOV_RAX_RDI, _RET = b"\xb8", b"\x48\x89\xf8", b"\xc3"


class RedirectingPlanner(Planner):
    def __init__(self, program: Program, request: Request, redirects: list[Redirect]) -> None:
        self._whole = program
        self._redirects = {redirect.helper: redirect for redirect in redirects}
        self._replacements = [_plan(program, redirect) for redirect in redirects]
        rest = WithoutHelpers(program, redirects)
        super().__init__(rest, request.rule_set, request.settings, request.selection)

    @property
    def plans(self) -> list[FunctionPlan]:
        return sorted(super().plans + self._replacements, key=lambda plan: plan.function.start)

    @property
    def outcomes(self) -> list[Outcome]:
        return super().outcomes + [
            Outcome(site.address, Action.REWRITTEN, f"its function is redirected to {to.primitive}")
            for site in self._whole.sites
            if (to := self._redirects.get(site.home))
        ]

    @property
    def warnings(self) -> list[str]:
        return [
            f"nothing calls {redirect.symbol} directly; copies that the compiler inlined stay"
            for helper, redirect in self._redirects.items()
            if not self._whole.callers(helper)
            and not self._whole.layout.symbols.exported(helper.start, helper.start + 1)
        ]

    def retreat(self, failures: list[Unfit]) -> None:
        for plan, _, reason in failures:
            if plan in self._replacements:
                raise BentoError(f"cannot redirect {demangle(plan.function.name)}: {reason}")
        super().retreat(failures)


class WithoutHelpers(Program):
    """Here a redirected helper is unknown code: nothing copies it, leans on it or moves it."""

    def __init__(self, program: Program, redirects: list[Redirect]) -> None:
        vars(self).update(vars(program))
        self._whole, self._helpers = program, {redirect.helper for redirect in redirects}

    @property
    def sites(self) -> list[Site]:
        return [site for site in self._whole.sites if site.home not in self._helpers]

    def function_at(self, address: int) -> Function | None:
        function = self._whole.function_at(address)
        return None if function in self._helpers else function


def _plan(program: Program, redirect: Redirect) -> FunctionPlan:
    helper, primitive = redirect.helper, PRIMITIVES[redirect.primitive]
    code = routine(redirect.primitive)
    if primitive.length is not None and takes_32_bits(program, helper, primitive.length):
        narrow, restore = _NARROWING[primitive.length]
        code = narrow + code + restore
    stub, door = _stub(redirect)
    code += _result(program, redirect)
    if door.flow is Flow.RETURN:
        edit = Edit(door, before=(Raw(code),))
    else:
        edit = Edit(door, body=(Raw(code + _RET),))
    return FunctionPlan(stub, {door.address: edit})


def _stub(redirect: Redirect) -> tuple[Function, Instruction]:
    """The helper as a back end should see it, and the instruction to replace.

    Its body is dead, so it is presented as one return with room for a jump. That works even if its
    first bytes hold a call or a loop, which a back end would not move.
    """
    helper = redirect.helper
    first = helper.instructions[helper.start]
    start = (
        first.end if first.data == ENDBR64 and first.end in helper.instructions else helper.start
    )
    covered = range(start + 1, start + len(_JUMP_SIZED_RET))
    others = helper.entries - {helper.start}
    targets = {instruction.target for instruction in helper.instructions.values()}
    if covered.stop > helper.end or (others and (others | targets) & {*covered}):
        if helper.instructions[start].flow is Flow.CALL:
            raise BentoError(f"cannot redirect {redirect.symbol}: other code jumps into it")
        return helper, helper.instructions[start]
    door = decode_one(_JUMP_SIZED_RET, start)
    stub = Function(helper.start, helper.end, helper.names, entries={helper.start})
    stub.instructions = {helper.start: first, start: door}
    if start != helper.start:
        stub.anchored.add(helper.start)
    return stub, door


def _result(program: Program, redirect: Redirect) -> bytes:
    """If the helper might return something: its constant, memcpy's result, or 0 for success."""
    if keeps_rax(program, redirect.helper):
        return b""
    constant = constant_result(redirect.helper)
    if constant is None and PRIMITIVES[redirect.primitive].copies:
        return _MOV_RAX_RDI
    return _MOV_EAX + (constant or 0).to_bytes(4, "little")
