"""A process that has imported emulated vLLM. There is one for each set of environment variables."""

import fcntl
import hashlib
import os
import pickle
import select
import signal
import socket
import subprocess
import sys
from pathlib import Path

_READ_AFTER_THE_IMPORT = ("PLANTED_FAULT", "RUN_MARK", "TOLD", "CGCHECK_SECRET_")


def run_in_a_fork():
    own = {k: v for k, v in os.environ.items() if k.startswith(_READ_AFTER_THE_IMPORT)}
    numbers = [int(file.name) for file in [*Path("/proc/self/fd").iterdir()] if file.exists()]
    connection = _connect({k: v for k, v in os.environ.items() if k not in own})
    code = sys.orig_argv[sys.orig_argv.index("-c") + 1]
    message = pickle.dumps((code, sys.argv, os.getcwd(), own, numbers))
    socket.send_fds(connection, [message], numbers)
    if (status := int(connection.recv(16))) < 0:
        os.kill(os.getpid(), -status)
    os._exit(status)


def _connect(variables):
    folder = Path(variables["WARM_IMPORT"])
    address = folder / hashlib.sha256(repr(sorted(variables.items())).encode()).hexdigest()[:8]
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not address.exists():
            listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
            listener.bind(str(address))
            listener.listen()
            streams = {"stdin": listener, "stdout": subprocess.DEVNULL, "stderr": subprocess.STDOUT}
            command = [sys.executable, "-P", __file__]
            subprocess.Popen(command, env=variables, cwd="/", start_new_session=True, **streams)
            listener.close()
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    connection.connect(str(address))
    return connection


def _next_fork():
    """Returns in each fork, with the code that it is to run. The template ends with the tests."""
    listener, folder = socket.socket(fileno=os.dup(0)), Path(os.environ["WARM_IMPORT"])
    tests = Path("/proc", folder.suffix[1:])
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while folder.exists() and tests.exists():
        if select.select([listener], [], [], 1)[0]:
            with listener.accept()[0] as connection:
                if not os.fork():
                    listener.close()
                    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                    return _take_over(connection)
    os._exit(0)


def _take_over(connection):
    message, descriptors, *_ = socket.recv_fds(connection, 1 << 16, 32)
    if fork := os.fork():
        _stand_by(fork, connection)
    connection.close()
    code, sys.argv, folder, variables, numbers = pickle.loads(message)
    os.setsid()
    os.chdir(folder)
    os.environ.update(variables)
    spare = [fcntl.fcntl(descriptor, fcntl.F_DUPFD, 100) for descriptor in descriptors]
    for descriptor in descriptors:
        os.close(descriptor)
    for descriptor, number in zip(spare, numbers, strict=True):
        os.dup2(descriptor, number)
        os.close(descriptor)
    return code


def _stand_by(fork, connection):
    """Reports the fork's status, or kills it if the process that stands in for it has gone."""
    try:
        while not (ended := os.waitpid(fork, os.WNOHANG))[0]:
            if select.select([connection], [], [], 0.02)[0]:
                os.kill(fork, signal.SIGKILL)
        connection.send(b"%d" % os.waitstatus_to_exitcode(ended[1]))
    finally:
        os._exit(0)


if __name__ == "__main__":
    from cgcheck.engine import entry

    entry.preload(emulated=True)
    entry.preload = lambda emulated: None
    exec(_next_fork(), {"__name__": "__main__"})
