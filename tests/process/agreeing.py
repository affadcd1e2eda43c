"""An entry point for the launcher: ranks that only ask each other about the topics they get."""

import os

from harness.process import messages


def preload(emulated):
    pass


def serve(job, channel):
    channel.enter("step", "agreeing")
    topic = channel.receive()[job.rank.number]
    if topic == "exit":
        os._exit(7)
    if topic:
        channel.send(channel.gather(topic, job.rank.number * 10))
    channel.send(messages.Done())
    channel.receive()
