"""What one case sends home. It rides on pytest's report, so workers need no shared disk."""

import base64
import zlib

import msgspec
from msgspec import Struct

from cgcheck.results.run import Case, EngineRecord, Run

ATTRIBUTE = "cgcheck_message"


class CaseMessage(Struct):
    case: Case
    engine: EngineRecord | None = None
    pointers: bytes = b""
    log: str = ""
    loaded: tuple[str, ...] = ()
    gpu_bytes: int = 0
    blank: Run | None = None
    """Comes with a remote worker's first case: the controller may be on a machine without a GPU."""
    planned: int = 0


def pack(message: CaseMessage) -> str:
    return base64.b64encode(zlib.compress(msgspec.msgpack.encode(message), 1)).decode()


def unpack(text: str) -> CaseMessage:
    return msgspec.msgpack.decode(zlib.decompress(base64.b64decode(text)), type=CaseMessage)
