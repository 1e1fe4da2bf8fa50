"""Plans the redirects beside the rules' own edits."""

from typing import Any

from iced_x86 import Register

from bento.binary.flow import Program
from bento.rewriting.plan import EntryRoute, FunctionPlan, Version
from bento.rewriting.plan.outcomes import Action, SiteOutcome
from bento.rewriting.plan.planner import Planner
from bento.rewriting.plan.request import Request
from bento.rewriting.redirect.helpers import Redirect
from bento.rewriting.redirect.routines import PRIMITIVES, routine
from bento.rewriting.redirect.signature import constant_result, is_read, keeps_rax, takes_32_bits
from bento.support.errors import BentoError

# Each pair is `mov [rsp-64], r64; mov r32, r32` and `mov r64, [rsp-64]`: a slot that the routines
# leave free.
_NARROWING = {
    Register.RSI: (bytes.fromhex("48897424c0 89f6"), bytes.fromhex("488b7424c0")),
    Register.RDX: (bytes.fromhex("48895424c0 89d2"), bytes.fromhex("488b5424c0")),
}
_MOV_EAX, _MOV_RAX_RDI = b"\xb8", b"\x48\x89\xf8"


class RedirectingPlanner(Planner):
    """A redirected helper is unknown code to the rules: nothing copies it or leans on it."""

    def __init__(
        self, program: Program, request: Request, redirects: list[Redirect], **options: Any
    ) -> None:
        self._redirects = {redirect.helper: redirect for redirect in redirects}
        asked = (request.rule_set, request.settings, request.selection)
        super().__init__(program, *asked, opaque=self._redirects, **options)
        self._replacements = [self._replacement(redirect) for redirect in redirects]

    @property
    def plans(self) -> list[FunctionPlan]:
        return sorted(super().plans + self._replacements, key=lambda plan: plan.function.start)

    @property
    def outcomes(self) -> list[SiteOutcome]:
        redirected = {
            site.address: f"its function is redirected to {to.primitive}"
            for site in self._program.sites
            if (to := self._redirects.get(site.home))
        }
        others = [outcome for outcome in super().outcomes if outcome.address not in redirected]
        return others + [SiteOutcome(at, Action.REWRITTEN, why) for at, why in redirected.items()]

    @property
    def warnings(self) -> list[str]:
        return [
            f"nothing calls {redirect.symbol} directly; copies that the compiler inlined stay"
            for helper, redirect in self._redirects.items()
            if not self._program.callers(helper)
            and not self._program.layout.symbols.exported(helper.start, helper.start + 1)
        ]

    def _replacement(self, redirect: Redirect) -> FunctionPlan:
        helper, primitive = redirect.helper, PRIMITIVES[redirect.primitive]
        for number, argument in enumerate(primitive.arguments, 1):
            if not is_read(self._program, helper, argument):
                raise BentoError(
                    f"cannot redirect {redirect.symbol}: it never reads its argument {number}, "
                    "so the compiler may have changed what it takes"
                )
        detour = self.detours(helper).at_start(is_replaced=True)
        if detour is None:
            why = helper.pinned or "no jump fits at its start"
            raise BentoError(f"cannot redirect {redirect.symbol}: {why}")
        code = routine(redirect.primitive)
        if primitive.length is not None and takes_32_bits(self._program, helper, primitive.length):
            narrow, restore = _NARROWING[primitive.length]
            code = narrow + code + restore
        code += _result(self._program, redirect)
        return FunctionPlan(helper, [EntryRoute([detour], {Version.DEFAULT: code})])


def _result(program: Program, redirect: Redirect) -> bytes:
    """If the helper might return something: its constant, memcpy's result, or 0 for success."""
    if keeps_rax(program, redirect.helper):
        return b""
    constant = constant_result(redirect.helper)
    if constant is None and PRIMITIVES[redirect.primitive].copies:
        return _MOV_RAX_RDI
    return _MOV_EAX + (constant or 0).to_bytes(4, "little")
