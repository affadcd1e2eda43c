"""What vLLM says about this machine and its backends, before any engine starts."""

from msgspec import Struct

from cgcheck.core.spec import Compiler, EngineSpec, GraphConfig, GraphSupport, Setup, merged

EMULATED = "emulated"


class SurveyTask(Struct):
    setups: tuple[Setup, ...]
    named: tuple[str, ...]
    """Backends to try even if vLLM would not pick them itself."""
    ask_all: bool
    own_setups: bool = True
    """They are the matrix's, so no option of the user's is why a backend takes none."""
    narrow: bool = False
    """Only the named backends are asked."""


class AcceptedSetup(Struct, frozen=True):
    """A setup for which vLLM accepts a backend."""

    setup: str
    graph_support: GraphSupport
    by_default: bool
    """vLLM itself picks among these on this device, or a plugin registered it."""


class Backend(Struct, frozen=True):
    name: str
    accepted: tuple[AcceptedSetup, ...] = ()
    reason: str = ""
    """Why the matrix leaves it out, unless it is named."""
    declared: GraphSupport | None = None
    broken: bool = False
    """vLLM would pick it on this GPU, and its installation is at fault."""
    from_plugin: bool = False

    @property
    def complaint(self) -> str:
        return f"the backend {self.name} should run here, and cannot be loaded: {self.reason}"


class Environment(Struct, frozen=True, forbid_unknown_fields=True):
    device: str
    vllm: str = ""
    torch: str = ""
    triton: str = ""
    flashinfer: str = ""
    transformers: str = ""
    python: str = ""
    driver: str = ""
    cgcheck: str = ""
    vllm_commit: str = ""
    plugins: str = ""
    """The name and the commit of each."""
    capability: str = ""

    @property
    def emulated(self) -> bool:
        return self.device.strip().lower() == EMULATED

    @property
    def text(self) -> str:
        versions = {"vLLM": self.vllm, "PyTorch": self.torch}
        return ", ".join([self.device, *(f"{k} {v}" for k, v in versions.items() if v)])

    def has_the_kernels_of(self, other: "Environment") -> bool:
        """vLLM offers the same backends on GPUs of one compute capability."""
        same = self.device.strip().lower() == other.device.strip().lower()
        return same or (self.capability != "" and self.capability == other.capability)

    def changes_to(self, other: "Environment") -> list[str]:
        pairs = {key: (getattr(self, key), getattr(other, key)) for key in self.__struct_fields__}
        return [
            f"{key}: {old or 'unknown'} -> {new or 'unknown'}"
            for key, (old, new) in pairs.items()
            if old.strip().lower() != new.strip().lower()
        ]


class Picks(Struct, frozen=True):
    """What vLLM picks for a setup that leaves the choice to it."""

    backend: str
    compiler: Compiler
    has_experts_kernel: bool
    """The files that its default kernel for experts is built from can be had here."""


class Survey(Struct, frozen=True):
    environment: Environment
    backends: tuple[Backend, ...]
    refusals: dict[str, str] = {}
    """The setups that vLLM or Transformers cannot configure, with the cause."""
    absent: dict[str, str] = {}
    """The setups of which this vLLM has nothing to check on this machine, with the reason."""
    package: str = ""
    """The folder that vLLM is imported from."""
    narrow: bool = False
    """It knows only what the selection needs."""
    picks: dict[str, Picks] = {}
    """By setup, for those with `defaults` or `first_choice`."""

    def engine(self, backend: str, setup: Setup, graphs: GraphConfig) -> EngineSpec:
        """With all that vLLM picks for it."""
        if not (picks := self.picks.get(setup.name)):
            return EngineSpec(backend, setup, graphs)
        kernels = {"kernel_config": {"moe_backend": "auto"}} if picks.has_experts_kernel else {}
        changes = {"compiler": picks.compiler, "options": merged(kernels, setup.options)}
        return EngineSpec(backend, setup.changed(changes), graphs, backend == picks.backend)
