"""vLLM's own command line, on the emulated platform. A spawned worker runs this file too."""

import os

from cgcheck.core.overrides import VARIABLES
from cgcheck.engine.entry import emulate_plain_vllm

_of_the_line = {name: os.environ[name] for name in VARIABLES if name in os.environ}
emulate_plain_vllm()
os.environ.update(_of_the_line)


def main() -> None:
    from vllm.entrypoints.cli import main as cli

    cli.main()


if __name__ == "__main__":
    main()
