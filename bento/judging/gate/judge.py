"""Which of a run's counts fail the gate."""

from collections import Counter
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass

from bento.judging.findings.counts import ALL_METRICS, METRICS, SYNC_METRICS, Counts, change
from bento.judging.findings.suppression import is_suppressed
from bento.judging.gate.baseline import Baseline, ByFunction
from bento.judging.gate.settings import ProjectSettings
from bento.support.names import short_name

# clwb and sfence are judged only within flushes and fences: moving to them is an improvement.
_WATCHED = [name for name in METRICS if name not in ("clwb", "sfence")]
_CULPRITS_SHOWN = 3
_BYTES_BY_CHANCE = 64

RULES = {
    "command-failed": "The traced command must succeed.",
    "no-flush": "The traced command must flush, or write or sync a file, at least once.",
    "incomplete-trace": "The trace must be whole.",
    "limit": "A count must stay within its configured limit.",
    "growth": "A count must not grow past the tolerance.",
    "durability": "A function must not leave more of its stores unpersisted.",
}


@dataclass(frozen=True)
class Check:
    rule: str
    name: str
    passed: bool
    message: str
    function: str | None = None
    """The function most to blame for a failure."""


def total(functions: ByFunction) -> Counts:
    return sum(functions.values(), Counter())


def check_limits(now: ByFunction, settings: ProjectSettings) -> Iterator[Check]:
    totals = total(now)
    for metric, limit in settings.limits.items():
        passed = totals[metric] <= limit
        message = f"{ALL_METRICS[metric]}: {totals[metric]:,} executed, and the limit is {limit:,}"
        blame, culprit = ("", None) if passed else _blame({}, now, metric)
        yield Check("limit", f"limit on {metric}", passed, message + blame, culprit)


def check_growth(
    before: ByFunction,
    now: ByFunction,
    settings: ProjectSettings,
    skipped: Container[str] = (),
    has_removed_flushes: bool = False,
    metrics: Iterable[str] = _WATCHED,
) -> Iterator[Check]:
    """Judge each total, and each known function where the total rose at all.

    A rebuild that renames or inlines a function moves counts without raising a total, so it
    passes. A small function that doubles cannot hide within a large total's tolerance.
    Each flush that `bento patch` has removed may leave one fence with nothing to wait for.
    """
    old_totals, new_totals = total(before), total(now)
    removed = (old_totals - new_totals)["flushes"] if has_removed_flushes else 0
    allowed = f"the tolerance is {float(settings.tolerance):g}%"
    for metric in (name for name in metrics if name not in skipped):
        old, new = old_totals[metric], new_totals[metric]
        message = f"{ALL_METRICS[metric]}: {_movement(old, new)}"
        new -= removed if metric == "redundant_fences" else 0
        if _too_much(old, new, settings):
            blame, culprit = _blame(before, now, metric)
            yield Check("growth", metric, False, f"{message}, and {allowed}{blame}", culprit)
            continue
        yield Check("growth", metric, True, message)
        for name in sorted(before.keys() & now.keys()):
            was, became = before[name][metric], now[name][metric]
            if _too_much(was, min(became, was + new - old), settings):
                where = f"in {short_name(name)}"
                message = f"{ALL_METRICS[metric]} {where}: {_movement(was, became)}, and {allowed}"
                yield Check("growth", f"{metric} {where}", False, message, name)


def check_syncs(before: ByFunction, now: ByFunction, settings: ProjectSettings) -> Iterator[Check]:
    """A function whose unsynced writes are suppressed may leave any number."""
    old, new = (
        {
            name: counts - Counter(unsynced_bytes=counts["unsynced_bytes"])
            if is_suppressed(settings.suppress, "unsynced-write", name)
            else counts
            for name, counts in functions.items()
        }
        for functions in (before, now)
    )
    if total(old) or total(new):
        yield from check_growth(old, new, settings, metrics=SYNC_METRICS)


def merged(first: ByFunction, second: ByFunction) -> ByFunction:
    return {n: first.get(n, Counter()) + second.get(n, Counter()) for n in {**first, **second}}


def check_durability(
    before: Baseline, now: Baseline, settings: ProjectSettings, has_threads: bool = False
) -> Iterator[Check]:
    """A rebuild that renames, inlines or splits a function moves its bytes to another.

    So a function may take over those of one that is gone, and a new one also those of one that
    shrank. A fix in one known function does not excuse a loss in another.
    """
    old, new = (
        {
            n: lost
            for n, lost in (run.unpersisted or {}).items()
            if not is_suppressed(settings.suppress, "unpersisted-store", n)
        }
        for run in (before, now)
    )
    gone = sum(lost for name, lost in old.items() if name not in new)
    shrunk = sum(max(lost - new[name], 0) for name, lost in old.items() if name in new)
    if 2 * sum(max(lost - old.get(name, 0), 0) for name, lost in new.items()) < gone:
        gone = 0  # Those functions were deleted, since their bytes did not move.
    failed = False
    for name in sorted(new, key=lambda name: (name in old, new[name] - old.get(name, 0))):
        was = old.get(name, 0)
        growth = max(new[name] - was, 0)
        split_off = 0 if name in old else min(growth, shrunk)
        taken_over = min(growth - split_off, gone)
        shrunk, gone = shrunk - split_off, gone - taken_over
        excused = was + split_off + taken_over
        has_new_site = before.losing_sites is not None and (now.losing_sites or {}).get(
            name, 0
        ) > before.losing_sites.get(name, 0)
        if has_threads and was:  # A schedule decides how often it runs, and down which branch.
            has_grown = _too_much(2 * excused + _BYTES_BY_CHANCE, new[name], settings)
            has_grown |= has_new_site and _too_much(excused + _BYTES_BY_CHANCE, new[name], settings)
        elif has_new_site:
            has_grown = new[name] - excused > settings.slack
        else:
            has_grown = _too_much(excused, new[name], settings)
        if has_grown:
            failed = True
            where = f"in {short_name(name)}"
            message = f"bytes stored and never persisted {where}: {_movement(was, new[name])}"
            yield Check("durability", f"unpersisted bytes {where}", False, message, name)
    if not failed:
        message = (
            f"bytes stored and never persisted: {_movement(sum(old.values()), sum(new.values()))}"
        )
        yield Check("durability", "unpersisted bytes", True, message)


def _too_much(old: int, new: int, settings: ProjectSettings) -> bool:
    return new - old > settings.slack and new - old > old * settings.tolerance / 100


def _movement(old: int, new: int) -> str:
    return f"{old:,} -> {new:,} ({change(old, new)})"


def _blame(before: ByFunction, now: ByFunction, metric: str) -> tuple[str, str]:
    growth = Counter({name: counts[metric] for name, counts in now.items()})
    growth -= Counter({name: counts[metric] for name, counts in before.items()})
    worst = growth.most_common(_CULPRITS_SHOWN)
    return "; " + ", ".join(f"+{count:,} in {short_name(name)}" for name, count in worst), worst[0][
        0
    ]
