"""An entry point for the launcher: an engine that only stops as its scenarios' names say.

A name is `WHAT WHERE`. Faults reach every client of the same MPS server, as they do on a GPU.
"""

import os
import time
from pathlib import Path

from cgcheck.core.evidence import EngineFacts
from cgcheck.process import messages
from cgcheck.process.mps_keeper import SERVING


def preload(emulated):
    pass


def serve(job, channel):
    channel.enter("step", "running")
    channel.send(EngineFacts("ALWAYS", "NONE", 0.0))
    ran = []
    while True:
        asked = channel.receive()
        if isinstance(asked, messages.Explain):
            (job.log.parent / f"explained-{'under' if job.mps else 'without'}-mps").touch()
            channel.send(messages.Done())
            continue
        what, _, where = asked.scenario.name.partition(" ")
        due = {"": True, "under mps": job.mps, "after arm": "arm" in ran}[where]
        ran.append(what)
        if due and what == "raise":
            return channel.send(messages.Raised("its own assertion", left_no_work=True))
        if due and what == "fault":
            fault(job)
        if what == "linger" and job.mps:
            (job.log.parent / "lingering").touch()
            while not (job.mps / "fault").exists():
                time.sleep(0.01)
            return channel.send(messages.Raised("an illegal access"))
        channel.send(messages.Done(("under mps" if job.mps else "without", *ran)))


def fault(job):
    if job.mps:
        (job.mps / "fault").touch()
        time.sleep(0.3)  # Another client notices first.
    os._exit(7)


def serve_nobody(folder, uuid):
    """In the keeper's place: the server is only its file."""
    Path(folder, SERVING).touch()
