"""With persistent caches assumed, the start-up code drops flushes only where it sees it may."""

import lzma
from pathlib import Path

import pytest

import bento
from tests.tools import compile_program, run

SAMPLES = Path(__file__).parent / "samples"
# It prints whether a flush ran: one of an unmapped line faults.
PROBE = """
#include <immintrin.h>
#include <signal.h>
#include <unistd.h>
__attribute__((noipa)) void put(long *slot, char *line) {
    *slot = 1, _mm_clflush(line), _mm_sfence();
}
static void on_fault(int number) { (void)number, _exit(write(1, "safe", 4) != 4); }
int main(void) {
    static long slot;
    signal(SIGSEGV, on_fault), put(&slot, 0);
    return write(1, "fast", 4) != 4;
}
"""
CPU, ND = "bus/cpu/devices/cpu0", "bus/nd/devices"


def region(domain):
    files = {"devices/region0/persistence_domain": f"{domain}\n"} if domain else {}
    return {"devices/region0": None, **files, f"{ND}/region0": Path("devices/region0")}


def dax(below, listed="bus/dax/devices"):
    return {f"{below}/dax0.0": None, f"{listed}/dax0.0": Path(f"{below}/dax0.0")}


# A folder for None, a link for a path, and a file for text.
HOSTS = {
    "no PM, and no driver for it": ("fast", {CPU: None}),
    "no PM": (
        "fast",
        {CPU: None, ND: None, "bus/dax/devices": None, "bus/cxl/devices/root0": None},
    ),
    "persistent caches": ("fast", region("cpu_cache")),
    "device-dax in such a region": ("fast", region("cpu_cache") | dax("devices/region0/dax0.1")),
    "the same as a class": (
        "fast",
        region("cpu_cache") | dax("devices/region0/dax0.1/dax", "class/dax"),
    ),
    "no sysfs": ("safe", {}),
    "gVisor's empty folder of buses": ("safe", {"bus": None}),
    "a sandbox that shows one device": ("safe", {"bus/pci/devices/0000:00:04.0": None}),
    "volatile caches": ("safe", {CPU: None, **region("memory_controller")}),
    "an unknown domain": ("safe", {CPU: None, **region(None)}),
    "device-dax with no region": ("safe", {CPU: None, ND: None, **dax("devices/hmem.0")}),
    "device-dax beside a region": ("safe", region("cpu_cache") | dax("devices/hmem.0")),
    "device-dax as a class": ("safe", {CPU: None, **dax("devices/hmem.0/dax", "class/dax")}),
    "a CXL region": ("safe", {CPU: None, ND: None, "bus/cxl/devices/region0": None}),
    "a list that cannot be read": ("safe", {CPU: None, "bus/dax/devices": "a file"}),
}


@pytest.fixture(scope="module")
def probe(tmp_path_factory):
    (source := tmp_path_factory.mktemp("probe") / "probe.c").write_text(PROBE)
    program = compile_program(source.with_suffix(""), "-O2", source)
    return bento.patch(program, assume=["persistent-caches"]).output


@pytest.mark.parametrize("host", HOSTS)
def test_what_the_kernel_shows_decides(probe, tmp_path, host):
    if run("unshare", "-m", "true", status=None).returncode:
        pytest.skip("this needs a mount namespace")
    version, tree = HOSTS[host]
    for name, contents in tree.items():
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(contents, Path):
            path.symlink_to(tmp_path / contents)
        elif contents is None:
            path.mkdir(exist_ok=True)
        else:
            path.write_text(contents)
    script = 'mount --bind "$0" /sys; exec "$1"'
    assert run("unshare", "-m", "sh", "-ec", script, tmp_path, probe).stdout == version


@pytest.mark.parametrize(("sample", "verdict"), [("safe", "proved"), ("caches", "violation")])
def test_an_output_with_the_earlier_template(tmp_path, sample, verdict):
    """It is still proved, unless it relies on its own look at the devices."""
    for name in ("original", sample):
        (tmp_path / name).write_bytes(lzma.decompress((SAMPLES / f"{name}-2.xz").read_bytes()))
    assert bento.verify(tmp_path / "original", tmp_path / sample, static=True).verdict == verdict
