"""What the user asked for, checked against itself, the binary and the host."""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from bento.binary.elf import demangle
from bento.binary.elf.library_names import unnamed_deep_flush
from bento.binary.elf.symbols import imported_names
from bento.binary.flow import Program
from bento.rewriting.plan.guards import why_unwritable
from bento.rewriting.plan.planner import Planner
from bento.rewriting.plan.selection import Selection
from bento.rewriting.rules import paper
from bento.rewriting.rules.catalogue import RuleSet, load_rule_set
from bento.rewriting.rules.cpu import ANY, cpu_named
from bento.rewriting.rules.draft import Settings
from bento.support.assumptions import (
    PERSISTENT_CACHES,
    SINGLE_THREADED,
    UNORDERED_COPIES,
    parse_assumptions,
)
from bento.support.files import StrPath
from bento.support.names import short_name
from bento.support.text import counted

_THREAD_STARTERS = ("pthread_create", "thrd_create", "clone", "__clone", "clone3")
_THREAD_IMPORTS = re.compile(
    r"_ZNSt6thread15_M_start_thread|GOMP_(parallel|task|teams)|__kmpc_fork_|g_thread_(try_)?new"
    r"|uv_thread_create|_ZN3tbb|_ZN5boost6thread|_ZN7QThread5start|io_uring_(queue_init|setup)"
)


class Request(NamedTuple):
    rule_set: RuleSet
    settings: Settings
    selection: Selection
    force: bool

    @classmethod
    def parse(
        cls,
        rules: StrPath,
        only: Iterable[str],
        skip: Iterable[str],
        assume: Iterable[str],
        cpu: str,
        force: bool,
    ) -> "Request":
        settings = Settings(cpu_named(cpu), parse_assumptions(assume))
        return cls(load_rule_set(rules), settings, Selection(_words(only), _words(skip)), force)

    def planner(self, program: Program, **options: Any) -> Planner:
        return Planner(program, self.rule_set, self.settings, self.selection, **options)

    def refusal(self, program: Program) -> str | None:
        """Why the file as a whole must not be patched."""
        if self.settings.assumptions & {PERSISTENT_CACHES, UNORDERED_COPIES}:
            if "paper" in self.rule_set.rules:
                return "the paper's rule takes no assumption about caches or copies"
        if PERSISTENT_CACHES in self.settings.assumptions:
            if name := unnamed_deep_flush(program.image, program.layout.symbols):
                return (
                    f"it holds libpmem's code and no symbol for {name}, so the deep flushes that "
                    f"--assume {PERSISTENT_CACHES} must keep cannot be found; patch it before "
                    "it is stripped"
                )
        if program.image.overlays or any(site.kind.is_flush for site in program.sites):
            if reason := why_unwritable(program.image):
                return reason
        if self.settings.one_thread and not self.force and (name := _thread_starter(program)):
            return (
                f"it can start threads with {short_name(demangle(name))}, so --assume "
                f"{SINGLE_THREADED} is refused; add --force if it never does"
            )
        return None

    def warnings(self, program: Program, planner: Planner) -> list[str]:
        warnings = [paper.WARNING] if "paper" in self.rule_set.rules else []
        for flag, globs in (("--only", self.selection.only), ("--skip", self.selection.skip)):
            unused = [glob for glob in globs if glob not in self.selection.matched]
            warnings += [f"{flag} {glob} matches no site" for glob in unused]
        for function, why in planner.fallbacks.items():
            warnings.append(f"{short_name(demangle(function.name))} got a stronger form: {why}")
        is_a_guess = planner.converts_flushes and not self.selection.only
        if is_a_guess and not planner.invalidation.shows_persistence:
            warnings.append(
                "nothing shows that this file persists data; if its flushes are there to "
                "invalidate or time the cache, the output will not do that"
            )
        unfenced = planner.unfenced_sites
        if (
            unfenced
            and self.settings.cpu is not ANY
            and PERSISTENT_CACHES not in self.settings.assumptions
            and cpu_named("host").unfenced_clflush_is_cheap
        ):
            warnings.append(
                f"on this CPU, converting {counted(unfenced, 'unfenced clflush site')} may be "
                "slower; --cpu host or --cpu any leaves such sites alone"
            )
        return warnings


def _words(words: Iterable[str]) -> list[str]:
    return [words] if isinstance(words, str) else list(words)


def _thread_starter(program: Program) -> str | None:
    for name in imported_names(program.image):
        if name in _THREAD_STARTERS or _THREAD_IMPORTS.match(name):
            return name
    # A static program carries its C library, so the symbols that it defines are the evidence.
    if not program.image.needed:
        if program.layout.symbols.defines("pthread_create"):
            return "pthread_create"
        if program.image.data.find(b"allocatestack.c\0") >= 0:
            return "pthread_create"
    return None
