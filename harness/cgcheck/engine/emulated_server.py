"""vLLM's own command line, on the emulated platform. A spawned worker runs this file too."""

from cgcheck.engine.entry import emulate_plain_vllm

emulate_plain_vllm()

if __name__ == "__main__":
    from vllm.entrypoints.cli.main import main

    main()
