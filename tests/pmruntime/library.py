"""Building pmruntime for tests, and the workload that exercises each primitive."""

from pathlib import Path

from tests.tools import BUILD, ROOT, WARNINGS, compile_program, run

SOURCES = ROOT / "pmruntime" / "src"
PROGRAMS = Path(__file__).parent / "programs"
WORKLOADS = ROOT / "bench" / "runtime"
TUNED = BUILD / "bench" / "runtime" / "pmr_workload"
LEGACY = BUILD / "bench" / "runtime" / "pmr_workload_legacy"
SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]

LOGS = [
    f"log-{kind}-{packing}"
    for kind in ("poplog", "rawl", "classic", "header", "dancing")
    for packing in ("padded", "packed")
]
PAGES = ["pages-cow", "pages-microlog", "pages-hybrid"]
CELLS = [f"cells-{kind}-{size}" for kind in ("fam", "cow", "log") for size in (16, 64)]
SUBJECTS = LOGS + PAGES + CELLS


class HookedLibrary:
    """The library with barrier_hook.h around each barrier."""

    def __init__(self, folder, *flags):
        self.folder = folder
        includes = [f"-I{each}" for each in (SOURCES, SOURCES.parent / "include", WORKLOADS)]
        self.flags = ["-std=c11", "-D_GNU_SOURCE", "-O1", "-g", "-pthread", *includes, *flags]
        sources = [*sorted(SOURCES.glob("*.c")), PROGRAMS / "barrier_hook.c"]
        hook = ["-include", PROGRAMS / "barrier_hook.h"]
        run("gcc", *WARNINGS, *self.flags, *hook, "-c", *sources, cwd=folder)

    def link(self, *sources):
        program = self.folder / sources[0].stem
        if not program.exists():
            compile_program(program, *self.flags, *sources, *sorted(self.folder.glob("*.o")))
        return program

    def workload(self):
        return self.link(WORKLOADS / "workload.c", WORKLOADS / "workload_subjects.c")


def new_pool(folder, subject):
    pool = folder / f"{subject}.pool"
    pool.unlink(missing_ok=True)
    run(TUNED, "init", subject, pool)
    return pool
