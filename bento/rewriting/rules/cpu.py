"""What is cheap on each kind of processor. It decides what pays, never what is sound."""

from contextlib import suppress
from typing import NamedTuple

from bento.rewriting.device import measurement
from bento.support.errors import BentoError
from bento.support.host import Host, read_host

CPU_NAMES = ("intel", "amd", "host", "any")


class Cpu(NamedTuple):
    name: str
    unfenced_clflush_is_cheap: bool
    locked_no_op_beats_mfence: bool = True
    prefetch_pays: bool = True
    converts_every_flush: bool = False


INTEL = Cpu("intel", unfenced_clflush_is_cheap=False, converts_every_flush=True)
AMD = Cpu("amd", unfenced_clflush_is_cheap=True, prefetch_pays=False)
# A file for any processor carries the versions for both, and picks at start-up.
ANY = Cpu("any", unfenced_clflush_is_cheap=False)


def cpu_named(name: str) -> Cpu:
    if name not in CPU_NAMES:
        raise BentoError(f"unknown CPU {name!r}; choose from {', '.join(CPU_NAMES)}")
    if name == "host":
        return _host_profile(read_host())
    return {"intel": INTEL, "amd": AMD, "any": ANY}[name]


def _host_profile(host: Host) -> Cpu:
    is_amd = host.vendor in ("AuthenticAMD", "HygonGenuine")
    # A measurement that is of no use must not stop a patch: `bento doctor` says what is wrong.
    with suppress(BentoError, KeyError):
        if measured := measurement.load(host.identity):
            return Cpu(
                "measured",
                unfenced_clflush_is_cheap=measured.rewrites["unfenced-clflush"].overall < 1,
                locked_no_op_beats_mfence=measured.rewrites["locked-fence"].overall > 1,
                prefetch_pays=not is_amd,
            )
    return AMD if is_amd else INTEL._replace(converts_every_flush=False)
