from bento.findings.binaries import Binary
from bento.findings.sites import SiteRow


class Remedies:
    def __init__(self, binaries: dict[str, Binary]) -> None:
        self._binaries = binaries

    def fix(self, kind: str, row: SiteRow) -> str:
        patchable = kind in ("redundant-flush", "redundant-fence", "evicting-flush")
        return "unknown" if patchable else "source"
