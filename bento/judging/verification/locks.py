"""Leading fences that the ptrace engine cannot see.

Unless a PM store awaits its flush, it steps only as far as the first visible store, so it misses a
locked instruction that follows. A flush gets the benefit of the doubt if the code has one nearby.
"""

from functools import cache

from iced_x86 import Decoder, FlowControl, Instruction, Mnemonic, OpKind

from bento.binary.elf import Image, Symbols, load_image
from bento.binary.elf.unwind import UnwindTable
from bento.judging.findings.binaries import stores_off_the_stack
from bento.judging.verification.guarantees import Breach
from bento.judging.verification.history import Flush
from bento.running.events import Site, Trace

_LONGEST_STRETCH = 512


class UnseenLocks:
    def __init__(self, old: Trace, new: Trace) -> None:
        self._old, self._new = old, new
        self._is_near_a_lock = cache(self._look_for_a_lock)

    def excuse(self, breach: Breach) -> bool:
        old, new, store = breach.old, breach.new, breach.trigger
        if breach.kind != "missing-leading-fence" or not (old and store and isinstance(new, Flush)):
            return False
        return (
            self._new.header.engine == "ptrace"
            and new.follows_a_gap
            and self._is_near_a_lock(old.event.site, store.site, new.event.site)
        )

    def _look_for_a_lock(self, original: int, store: int, flush: int) -> bool:
        sites = self._new.sites
        return self._was_added(sites[store], sites[flush]) or self._was_there(original)

    def _was_added(self, store: Site, flush: Site) -> bool:
        """The patched code from the store to the flush has a lock after its last store."""
        size = flush.address - store.address
        if not store.module or store.module != flush.module or size > _LONGEST_STRETCH:
            return False
        code = _decode(load_image(self._new.modules[store.module].path), store.address, size)
        ordering = [each for each in code if _locks(each) or stores_off_the_stack(each)]
        return bool(ordering) and _locks(ordering[-1])

    def _was_there(self, flush: int) -> bool:
        """The original's function has a lock, or its caller does, or a function that they call."""
        site = self._old.sites[flush]
        if not site.module:
            return False
        image = load_image(self._old.modules[site.module].path)
        callers = [address - 1 for module, address in site.callers[:1] if module == site.module]
        code = [each for at in (site.address, *callers) for each in _function(image, at)]
        callees = {
            each.near_branch_target for each in code if each.flow_control == FlowControl.CALL
        }
        return any(map(_locks, code + [each for at in callees for each in _function(image, at)]))


def _function(image: Image, address: int) -> list[Instruction]:
    if symbol := Symbols(image).containing(address):
        return _decode(image, symbol.address, symbol.size)
    frame, _ = UnwindTable(image).around(address)
    if frame and address < frame.end:
        return _decode(image, frame.start, frame.end - frame.start)
    return []


def _decode(image: Image, start: int, size: int) -> list[Instruction]:
    return list(Decoder(64, image.read(start, size), ip=start))


def _locks(instruction: Instruction) -> bool:
    exchanges = instruction.mnemonic == Mnemonic.XCHG and instruction.op0_kind == OpKind.MEMORY
    return bool(instruction.has_lock_prefix or exchanges)
