"""The Pin engine: builds analysis/pin against the user's kit, and runs the command under it."""

import os
import subprocess
from pathlib import Path

from bento.running.tracers.arena import ArenaSession
from bento.running.tracers.maps import Region
from bento.running.tracers.run import Launch
from bento.support.errors import BentoError
from bento.support.files import shipped


def pin_root() -> Path:
    root = os.environ.get("PIN_ROOT")
    if not root:
        raise BentoError("the pin engine needs PIN_ROOT: set it to an Intel Pin kit's folder")
    if not Path(root, "source/tools/Config/makefile.config").is_file():
        raise BentoError(f"PIN_ROOT is {root}, which is not an Intel Pin kit")
    return Path(root).resolve()


def build_tool(folder: Path, target: str = "bento_pin.so") -> Path:
    """With the kit's own make rules, since its flags change from release to release."""
    (folder / "analysis").symlink_to(shipped("analysis/pin").parent)
    command = ["make", "-f", "analysis/pin/Makefile", f"PIN_ROOT={pin_root()}", target]
    try:
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    except FileNotFoundError as error:
        raise BentoError("building the Pin tool needs make and g++") from error
    if done.returncode:
        lines = done.stderr.splitlines() or ["make failed"]
        cause = next((line for line in lines if "error" in line or "cannot" in line), lines[-1])
        raise BentoError(f"the Pin tool did not build: {cause}")
    return folder / target


class PinSession(ArenaSession):
    def prepare(self, folder: Path, arena: int) -> Launch:
        program, arguments, environment = self.launch
        pin, tool = str(pin_root() / "pin"), str(build_tool(folder))
        words = [pin, "-t", tool, "-arena", str(arena), "--", program, *arguments[1:]]
        return Launch(pin, words, environment)

    def notice_code(self, region: Region) -> None:
        """Pin sees all code, wherever it comes from."""
