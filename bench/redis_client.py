"""Just enough of Redis's protocol to set a server up and to look into it."""

import socket
import time

from bento import BentoError

_READY_SECONDS = 30


class RedisClient:
    def __init__(self, path: str) -> None:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(path)
            self._stream = connection.makefile("rwb", buffering=0)

    @classmethod
    def once_ready(cls, path: str) -> "RedisClient":
        deadline = time.monotonic() + _READY_SECONDS
        while time.monotonic() < deadline:
            try:
                if (client := cls(path)).call("PING") == b"PONG":
                    return client
            except OSError:
                pass
            time.sleep(0.02)
        raise BentoError(f"no Redis server answered on {path}")

    def call(self, *words: object) -> bytes | int:
        """For commands whose reply is one line."""
        parts = [str(word).encode() for word in words]
        self._stream.write(
            b"*%d\r\n" % len(parts) + b"".join(b"$%d\r\n%s\r\n" % (len(p), p) for p in parts)
        )
        if not (reply := self._stream.readline().rstrip()):
            raise ConnectionResetError
        return int(reply[1:]) if reply.startswith(b":") else reply[1:]
