"""vLLM's own command, on the emulated platform. A spawned engine runs this file too."""

from cgcheck.engine.entry import preload

preload(emulated=True)

from vllm.entrypoints.cli.main import main  # noqa: E402
from vllm.v1.worker.gpu.model_runner import GPUModelRunner  # noqa: E402

from cgcheck.engine.drive.patches import skip_kernel_warm_up  # noqa: E402

skip_kernel_warm_up()
GPUModelRunner._dummy_sampler_run = lambda *args, **kwargs: None  # It crashes the interpreter.
if __name__ == "__main__":
    main()
