"""An entry point for the launcher: ranks that only ask each other about the topics they get."""

import ctypes
import os

from harness.process import messages


def keeping_the_gil(file):
    code = compile("libc.system(b'sleep 4')", file, "exec")
    return lambda: exec(code, {"libc": ctypes.PyDLL(None)})


SILENCES = {
    "compile": keeping_the_gil("/cutlass/base_dsl/compiler.py"),
    "wait": keeping_the_gil("/a/backend.py"),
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
