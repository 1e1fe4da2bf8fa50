"""The counts that reports, verification and the CI gate all speak in."""

from collections import Counter

FLUSHES = ("clflush", "clflushopt", "clwb")
FENCES = ("sfence", "mfence")

METRICS = {
    "flushes": "flushes",
    "fences": "fences",
    **{name: name for name in FLUSHES + FENCES},
    "redundant_flushes": "redundant flushes",
    "redundant_fences": "redundant fences",
    "flushes_outside_pm": "flushes outside PM",
}
"""Each count's name in JSON and in settings, with its name in prose."""

SYNC_METRICS = {
    "syncs": "syncs",
    "redundant_syncs": "syncs with nothing to sync",
    "unsynced_bytes": "bytes unsynced at a reply or at exit",
}
"""The same for ordinary files."""

ALL_METRICS = METRICS | SYNC_METRICS

Counts = Counter[str]


def site_counts(kind: str, executed: int, redundant: int = 0, outside_pm: int = 0) -> Counts:
    family = "flushes" if kind in FLUSHES else "fences"
    counts = {kind: executed, family: executed, f"redundant_{family}": redundant}
    return +Counter({**counts, "flushes_outside_pm": outside_pm})


def every_metric(counts: Counts) -> dict[str, int]:
    return {name: counts[name] for name in METRICS}


def every_sync_metric(counts: Counts) -> dict[str, int]:
    return {name: counts[name] for name in SYNC_METRICS}


def change(before: float, after: float) -> str:
    if before == after:
        return "same"
    if not before:
        return "new"
    percent = 100 * (after - before) / before
    return f"{percent:+.2g}%" if abs(percent) < 1 else f"{percent:+,.0f}%"
