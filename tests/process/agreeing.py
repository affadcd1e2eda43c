"""An entry point for the launcher: ranks that only ask each other about the topics they get."""

import ctypes
import os

from cgcheck.process import messages


def silent(file, function="work", library=ctypes.PyDLL):
    """A call through PyDLL keeps the GIL."""
    code = compile(f"def {function}(): libc.system(b'sleep 4')\n{function}()", file, "exec")
    return lambda: exec(code, {"libc": library(None)})


SILENCES = {
    "compile": silent("/cutlass/base_dsl/compiler.py"),
    "wait": silent("/a/backend.py"),
    "load": silent("/triton/compiler/compiler.py", "_init_handles", ctypes.CDLL),
    "launch": silent("/cutlass/base_dsl/jit_executor.py"),
}


def preload(emulated):
    pass


def serve(job, channel):
    channel.enter("step", "agreeing")
    topic = channel.receive()[job.rank.number]
    if topic == "exit":
        os._exit(7)
    if topic in SILENCES:
        SILENCES[topic]()
    elif topic:
        channel.send(channel.gather(topic, job.rank.number * 10))
    channel.send(messages.Done())
    channel.receive()
