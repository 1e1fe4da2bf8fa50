"""How long `bento patch` takes, as a whole command, and how much memory it needs."""

from functools import partial
from pathlib import Path

from bench.harness import Result, Settings, estimate, interleave, print_table, run_program
from bench.harness.programs import time_bento

LIBRARIES = Path("/usr/lib/x86_64-linux-gnu")
_FILLER_BYTES = 4000
_FEW, _MANY = 300, 3000

_FUNCTION = """
.macro function body:vararg
    .p2align 4
    .type f\\@, @function
f\\@: .cfi_startproc
    \\body
    ret
    .cfi_endproc
    .size f\\@, . - f\\@
.endm
.macro persist
    mov %rdx, (%rdi)
    mfence
1:  clflush (%rdi)
    add $64, %rdi
    cmp %rsi, %rdi
    jb 1b
.endm
.section .note.GNU-stack, "", @progbits
.text
.globl main
main: xor %eax, %eax
    ret
"""
# One call in 25 bytes is about as dense as compiled C++, and calls are what bento must index.
_FILLER = bytes.fromhex("488b07 4883c008 488907 488d7c2410 4889de 31d2 e8e7ffffff")


def measure(settings: Settings) -> Result:
    folder = settings.pool
    inputs = {
        "start-up": _program(folder / "empty", sites=2),
        "libpmem": LIBRARIES / "libpmem.so.1",
        "100 MB, 200 sites": _program(folder / "large", sites=200, megabytes=100),
        f"{_FEW:,} sites": _program(folder / "few", _FEW),
        f"{_MANY:,} sites": _program(folder / "many", _MANY),
    }
    for library in [] if settings.quick else sorted(LIBRARIES.glob("libLLVM-*.so.1"))[-1:]:
        inputs[f"{library.name}, no flush"] = library
    peaks: dict[Path, float] = {}
    runs = {name: partial(_patch, path, folder / "out", peaks) for name, path in inputs.items()}
    samples = interleave(runs, 2 if settings.quick else 7)
    seconds = {name: estimate(times) for name, times in samples.items()}
    print_table(
        "bento patch",
        ["input", "MB", "seconds", "peak MB"],
        [
            (name, f"{path.stat().st_size / 1e6:.1f}", seconds[name], f"{peaks[path]:.0f}")
            for name, path in inputs.items()
        ],
    )
    start_up, libpmem, large, few, many = (seconds[name].median for name in list(inputs)[:5])
    ratios = {
        "libpmem_patch_seconds": libpmem,
        "large_patch_seconds": large,
        "large_patch_peak_mb": peaks[folder / "large"],
        "ten_times_sites_time_ratio": (many - start_up) / max(few - start_up, 1e-3),
    }
    return Result(ratios, {"patch_seconds": seconds})


def _program(path: Path, sites: int, megabytes: int = 0) -> Path:
    filler, source = path.with_suffix(".bin"), path.with_suffix(".s")
    filler.write_bytes(_FILLER * (_FILLER_BYTES // len(_FILLER)))
    functions = sites // 2
    between = megabytes * 10**6 // _FILLER_BYTES // functions
    group = f'.rept {between}\nfunction .incbin "{filler}"\n.endr\nfunction persist\n'
    source.write_text(f"{_FUNCTION}.rept {functions}\n{group}.endr\n")
    run_program("gcc", source, "-o", path)
    return path


def _patch(binary: Path, output: Path, peaks: dict[Path, float]) -> float:
    seconds, peak = time_bento("patch", binary, "-o", output)
    peaks[binary] = max(peaks.get(binary, 0), peak)
    return seconds
