"""Leading fences that the observer cannot see.

Before a flush it single-steps only as far as the first visible store, so it misses a locked
instruction that follows. That one is looked for in the code between the store and the flush.
"""

from functools import cache

from iced_x86 import Decoder, Instruction, Mnemonic, OpKind

from bento.elf import load_image
from bento.events import Kind, Trace
from bento.findings.binaries import stores_off_the_stack
from bento.verification.guarantees import Breach

_LONGEST_STRETCH = 512


class UnseenLocks:
    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._is_fenced = cache(self._ends_in_a_lock)

    def excuse(self, breach: Breach) -> bool:
        if breach.kind != "missing-leading-fence" or not breach.new or not breach.trigger:
            return False
        store, flush = (self._trace.sites[e.site] for e in (breach.trigger, breach.new.event))
        is_near = store.module == flush.module and flush.address - store.address <= _LONGEST_STRETCH
        unwatched = breach.trigger.kind == Kind.VISIBLE_STORE and store.module != 0
        return unwatched and is_near and self._is_fenced(store.module, store.address, flush.address)

    def _ends_in_a_lock(self, module: int, start: int, end: int) -> bool:
        code = load_image(self._trace.modules[module].path).read(start, end - start)
        ordering = [i for i in Decoder(64, code, ip=start) if _locks(i) or stores_off_the_stack(i)]
        return bool(ordering) and _locks(ordering[-1])


def _locks(instruction: Instruction) -> bool:
    exchanges = instruction.mnemonic == Mnemonic.XCHG and instruction.op0_kind == OpKind.MEMORY
    return bool(instruction.has_lock_prefix or exchanges)
