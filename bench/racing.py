"""The time and the memory of `bento races` on a long run."""

from bench.harness import Result, Settings, built, print_table
from bench.harness.programs import time_bento


def measure(settings: Settings) -> Result:
    """Two runs, of which the second has holds. Each makes a store for every ten loads."""
    loads = 1_000_000 if settings.quick else 10_000_000
    command = built("bench/flushing/sharing"), settings.pool / "sharing", loads
    seconds, peak = time_bento("races", "--budget", 1, "--", *command)
    row = f"{loads:,}", f"{seconds:.1f}", f"{peak:.0f}"
    print_table("bento races, two runs", ["loads a run", "seconds", "peak MB"], [row])
    name = f"races_{loads // 1_000_000}m_loads"
    return Result({f"{name}_seconds": seconds, f"{name}_peak_mb": peak})
