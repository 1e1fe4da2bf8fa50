"""What is cheap on each kind of processor. It decides what pays, never what is sound."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from bento.rewriting.device import measurement
from bento.support.errors import BentoError

CPU_NAMES = ("intel", "amd", "host")


class Cpu(NamedTuple):
    name: str
    unfenced_clflush_is_cheap: bool
    locked_no_op_beats_mfence: bool = True


INTEL = Cpu("intel", unfenced_clflush_is_cheap=False)
AMD = Cpu("amd", unfenced_clflush_is_cheap=True)


class Host(NamedTuple):
    vendor: str
    model: str
    flags: frozenset[str]
    # Virtual machines give many generations one model name.
    identity: str


def read_host(path: Path = Path("/proc/cpuinfo")) -> Host:
    try:
        first = path.read_text(errors="replace").partition("\n\n")[0]
    except OSError:
        first = ""
    fields = {
        k.strip(): v.strip() for k, _, v in (line.partition(":") for line in first.split("\n"))
    }
    flags = frozenset(fields.get("flags", "").split())
    vendor, model, family, number = (
        fields.get(key, "unknown") for key in ("vendor_id", "model name", "cpu family", "model")
    )
    return Host(vendor, model, flags, f"{model} (family {family}, model {number})")


def cpu_named(name: str) -> Cpu:
    if name not in CPU_NAMES:
        raise BentoError(f"unknown CPU {name!r}; choose from {', '.join(CPU_NAMES)}")
    if name == "host":
        return _host_profile(read_host())
    return AMD if name == "amd" else INTEL


def _host_profile(host: Host) -> Cpu:
    # A measurement that is of no use must not stop a patch: `bento doctor` says what is wrong.
    with suppress(BentoError, KeyError):
        if measured := measurement.load(host.identity):
            return Cpu(
                "measured",
                unfenced_clflush_is_cheap=measured.rewrites["unfenced-clflush"].overall < 1,
                locked_no_op_beats_mfence=measured.rewrites["locked-fence"].overall > 1,
            )
    return AMD if host.vendor in ("AuthenticAMD", "HygonGenuine") else INTEL
