"""What `scan --profile` and `patch --profile` share."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from bento.binary.flow import Program
from bento.judging.findings.savings import Profile
from bento.rewriting.plan.request import Request
from bento.rewriting.rewriter.results import SiteList, call_reports, site_reports
from bento.running.events import read_trace
from bento.support.assumptions import (
    FENCES_FOR_FLUSHES,
    PERSISTENT_CACHES,
    SINGLE_THREADED,
    UNORDERED_COPIES,
)
from bento.support.files import StrPath


def load_profile(trace: StrPath) -> Callable[[Program, Request, SiteList], dict[str, Any]]:
    return partial(_estimate, Profile(read_trace(trace)))


def _estimate(
    profile: Profile, program: Program, request: Request, plan: SiteList
) -> dict[str, Any]:
    """Plans again under each assumption that was not given, to see which would gain most."""
    given, image = request.settings.assumptions, program.image
    profile.require(image)
    savings = profile.savings(image, plan, PERSISTENT_CACHES in given)
    for name in (FENCES_FOR_FLUSHES, SINGLE_THREADED, UNORDERED_COPIES, PERSISTENT_CACHES):
        wider = request._replace(settings=replace(request.settings, assumptions=given | {name}))
        if (
            name not in given
            and profile.module_of(image) is not None
            and not wider.refusal(program)
        ):
            planner = wider.planner(program)
            other = SiteList(
                sites=site_reports(program, planner), calls=call_reports(program, planner)
            )
            savings.assumptions_ns[name.value] = max(
                profile.savings(image, other, False).total_ns - savings.total_ns, 0
            )
    return savings.to_json()
