"""Asks vLLM's registry, platform and builders which backends can run here."""

import functools
import os
import traceback
from collections.abc import Callable, Iterable, Mapping, Set
from typing import Any

import torch
from msgspec.structs import replace
from vllm import envs
from vllm.config import set_current_vllm_config
from vllm.platforms import current_platform
from vllm.platforms.interface import DeviceCapability
from vllm.v1.attention.backends.registry import AttentionBackendEnum, MambaAttentionBackendEnum
from vllm.v1.attention.selector import AttentionSelectorConfig

from cgcheck.core.errors import BrokenRun
from cgcheck.core.features import has_experts
from cgcheck.core.secrets import message_of
from cgcheck.core.spec import GraphConfig, GraphSupport, Kernel, Setup, most_support
from cgcheck.core.survey import AcceptedSetup, Backend, Picks, Survey, SurveyTask
from cgcheck.engine.backend_purpose import GENERATIONS, why_not_offered
from cgcheck.engine.config import vllm_config
from cgcheck.engine.environment import environment
from cgcheck.engine.hooks import table as hooks
from cgcheck.engine.kernels import can_build_experts_kernel, compiler_of, kernels_offered, why_not
from cgcheck.engine.models.folders import model_folder
from cgcheck.engine.observe.backends import declared_support
from cgcheck.engine.older_vllm import too_old_for
from cgcheck.engine.source_files import PACKAGE, plugin_commits, vllm_commit
from cgcheck.process.side_work import side_work


def survey(task: SurveyTask, emulated: bool) -> Survey:
    if not emulated:
        require_cuda()
    with side_work(not (emulated or task.narrow)) as start:
        drawn = (s.model for s in task.setups if not (s.recurrent or s.no_reference))
        for model in {repr(model): model for model in drawn}.values():
            start(model_folder, model)  # A question waits for its folder, or meets the same error.
        may_import = task.own_setups and not emulated
        purposes = {
            member: start(why_not_offered, member, may_import)
            for member in AttentionBackendEnum
            if member.value or member.is_overridden()
        }
        return _survey(task, emulated, purposes)


def _survey(task: SurveyTask, emulated: bool, purposes: Mapping[Any, Callable[[], str]]) -> Survey:
    """`purposes` say of each backend why vLLM does not offer it."""
    questions, refusals = [], {}
    absent = {setup.name: why for setup in task.setups if (why := too_old_for(setup))}
    attending = [s for s in task.setups if not s.recurrent and s.name not in absent]
    for setup in attending or task.setups:
        try:
            graphs: GraphConfig = "FULL_DECODE_ONLY" if setup.verifies_adaptively else "NONE"
            questions.append(Question(setup, vllm_config(setup, None, graphs, emulated)))
        except Exception as error:
            traceback.print_exc()
            kind = "" if isinstance(error, BrokenRun) else f"{type(error).__name__}: "
            refusals[setup.name] = kind + " ".join(message_of(error).split())[:400]
    if not questions:
        return Survey(environment(emulated), (), refusals)
    kernels = {question.setup: question.kernels for question in questions}
    for setup in task.setups:
        if setup.kernel and setup.kernel not in kernels.get(setup.name, (setup.kernel,)):
            absent[setup.name] = why_not(setup.kernel)
    questions = [question for question in questions if question.setup not in absent] or questions
    named = {name.upper() for name in task.named}
    backends = [
        _ask(member, purpose, questions, task, emulated)
        if member.name.upper() in named or not task.narrow
        else Backend(member.name)
        for member, purpose in purposes.items()
    ]
    taken = {backend.name for backend in backends}
    backends += [
        _ask_recurrent(member, task, questions[0])
        if member.name.upper() in named or not task.narrow
        else Backend(member.name)
        for member in MambaAttentionBackendEnum
        if (member.value or member.is_overridden()) and member.name not in taken
    ]
    backends.sort(key=lambda backend: backend.name)
    found = replace(environment(emulated), vllm_commit=vllm_commit(), plugins=plugin_commits())
    picks = _picks(task.setups, questions, refusals.keys() | absent, emulated)
    return Survey(found, tuple(backends), refusals, absent, str(PACKAGE), task.narrow, picks)


def _picks(
    setups: Iterable[Setup], questions: list["Question"], left_out: Set[str], emulated: bool
) -> dict[str, Picks]:
    """A recurrent model is not configured here. Its compiler changes no promised mode."""
    asked = {question.setup: question for question in questions}
    found = {}
    for setup in (s for s in setups if (s.defaults or s.first_choice) and s.name not in left_out):
        experts = setup.defaults and has_experts(setup.model) and not emulated
        experts = experts and can_build_experts_kernel()
        if setup.recurrent:
            found[setup.name] = Picks(setup.recurrent, setup.compiler, experts)
        else:
            question = asked[setup.name]
            found[setup.name] = Picks(
                question.first_choice(), compiler_of(question.config), experts
            )
    return found


def require_cuda() -> None:
    if torch.version.cuda is None or not current_platform.is_cuda():
        raise BrokenRun(
            "a GPU is present, but this build of PyTorch or vLLM cannot use it; "
            "install CUDA builds, or pass --emulate"
        )
    major, minor = current_platform.get_device_capability()
    os.environ.setdefault("FLASHINFER_CUDA_ARCH_LIST", f"{major}.{minor}")
    hooks.TORCH_CAPABILITY.replace(lambda device=None: (major, minor))
    cached = functools.cache(hooks.TOTAL_MEMORY.original(on=current_platform))
    hooks.TOTAL_MEMORY.replace(cached, on=current_platform)


class Question:
    """One setup, in the terms that vLLM's validation uses."""

    def __init__(self, setup: Setup, config: Any) -> None:
        self.setup = setup.name
        self.config = config
        model, cache = config.model_config, config.cache_config
        self._capability = current_platform.get_device_capability()
        self._selector = AttentionSelectorConfig(
            head_size=model.get_head_size(),
            dtype=model.dtype,
            kv_cache_dtype=cache.cache_dtype,
            block_size=cache.block_size if cache.user_specified_block_size else None,
            use_mla=model.use_mla,
            has_sink=setup.sinks,
            use_sparse=setup.sparse,
            use_mm_prefix=model.is_mm_prefix_lm,
            attn_type=setup.kind.attention,
            has_sliding_window=bool(model.get_sliding_window()),
            use_batch_invariant=envs.VLLM_BATCH_INVARIANT,
            use_kv_connector=setup.has_connector,
            **({"use_dcp": True} if setup.ranks.decode_context > 1 else {}),
            **({"use_pcp": True} if setup.ranks.prefill_context > 1 else {}),
        )
        self.fixed_backends = [AttentionBackendEnum[name] for name in setup.fixed_backends]
        self.candidates = self.fixed_backends or self._offered()

    @property
    def kernels(self) -> tuple[Kernel, ...]:
        return kernels_offered(self.config)

    def _offered(self) -> set[Any]:
        with set_current_vllm_config(self.config):
            valid, invalid = current_platform.get_valid_backends(self._capability, self._selector)
        return {candidate.backend for candidate in valid} | set(invalid)

    def picked(self) -> Any:
        """Raises if the backend that the config names is turned down."""
        named = self.config.attention_config.backend
        heads = self.config.model_config.get_num_attention_heads(self.config.parallel_config)
        with set_current_vllm_config(self.config):
            path = current_platform.get_attn_backend_cls(named, self._selector, num_heads=heads)
        members = (m for m in AttentionBackendEnum if m.value or m.is_overridden())
        return named or next(member for member in members if member.get_path() == path)

    def first_choice(self) -> str:
        """Empty if no backend takes the setup."""
        if self.fixed_backends:
            able = (m for m in self.fixed_backends if not self.objections(m.get_class(), True))
            return next((str(member.name) for member in able), "")
        return str(self.picked().name) if self.valid() else ""

    def valid(self) -> list[Any]:
        """vLLM's first choice first."""
        with set_current_vllm_config(self.config):
            valid, _ = current_platform.get_valid_backends(self._capability, self._selector)
        return [each.backend for each in valid if not self.objections(each.backend.get_class())]

    def objections(self, backend: Any, fixed: bool = False) -> list[str]:
        with set_current_vllm_config(self.config):
            if fixed:
                return self._dictated_objections(backend)
            given = self._selector._asdict()
            return list(backend.validate_configuration(device_capability=self._capability, **given))

    def _dictated_objections(self, backend: Any) -> list[str]:
        """A model that picks its backend makes it fit, unless the GPU or an option forbids."""
        asked, cache = self._selector, self._selector.kv_cache_dtype
        answers = {
            "compute capability": backend.supports_compute_capability(self._capability),
            "dtype": backend.supports_dtype(asked.dtype),
            "block_size": backend.supports_block_size(asked.block_size),
            "DCP": not getattr(asked, "use_dcp", False) or backend.supports_dcp(),
            "PCP": not getattr(asked, "use_pcp", False) or backend.supports_pcp(),
            "kv_cache_dtype": cache == "auto" or backend.supports_kv_cache_dtype(cache),
            "kernel version": self._has_kernels_for(backend),
        }
        return [f"{name} not supported" for name, supported in answers.items() if not supported]

    def _has_kernels_for(self, backend: Any) -> bool:
        """Models ask this of some backends, but not of one that their user has named."""
        ask = getattr(backend, "is_supported_on_current_device", None)
        keys, model = self._selector.head_size, self.config.model_config.hf_text_config
        return not ask or ask(keys, getattr(model, "v_head_dim", keys), self._selector.has_sink)

    def graph_support(self, backend: Any) -> GraphSupport:
        return declared_support(backend, self.config)


def _ask(
    member: Any,
    purpose: Callable[[], str],
    questions: list[Question],
    task: SurveyTask,
    emulated: bool,
) -> Backend:
    named = member.name.upper() in map(str.upper, task.named)
    from_plugin = member.is_overridden() or not member.get_path().startswith("vllm.")
    wanted = [
        q for q in questions if member in q.candidates or (from_plugin and not q.fixed_backends)
    ]
    passed_over = "" if wanted else purpose()
    if emulated and not from_plugin and member not in current_platform.dictatable:
        wanted, passed_over = [], passed_over or "cannot be emulated"
    # One that vLLM does not offer, and that belongs to nobody, is asked what speaks against it.
    asked = wanted or (questions if (named and not emulated) or not passed_over else [])
    if not (asked or task.ask_all):
        return Backend(member.name, reason=passed_over)
    try:
        backend = member.get_class()
        objections = {q: q.objections(backend, member in q.fixed_backends) for q in asked}
        accepted = tuple(
            AcceptedSetup(question.setup, question.graph_support(backend), by_default=bool(wanted))
            for question in asked
            if not objections[question]
        )
        declared = accepted[0].graph_support if accepted else _declared(backend, questions[0])
    except Exception as error:
        cause = f"{type(error).__name__}: {next(iter(message_of(error).splitlines()), '')}"
        if from_plugin or (wanted and not isinstance(error, ImportError | OSError)):
            raise BrokenRun(f"the backend {member.name} cannot be loaded: {cause}") from error
        return Backend(member.name, reason=cause if asked else passed_over, broken=bool(wanted))
    if accepted and wanted:
        return Backend(member.name, accepted, declared=declared, from_plugin=from_plugin)
    fewest: list[str] = min(objections.values(), key=len, default=[])
    unpicked = f"vLLM runs these models on it only if it is named: pass --backend {member.name}"
    reason = "; ".join(fewest) or passed_over or unpicked
    broken = task.own_setups and not from_plugin and _lacks_its_kernels(backend, wanted)
    return Backend(member.name, accepted if named else (), reason, declared, broken)


def _lacks_its_kernels(backend: Any, questions: list[Question]) -> bool:
    """It took no setup, though it declares all that one needs, this GPU included.

    `supports_combination` is then what objects, and there backends look for their extensions.
    Some also ask the platform there for its GPU, and would take another.
    """
    with hooks.SUPPORTS_COMBINATION.returns(None, on=backend):
        declared = [question for question in questions if not question.objections(backend)]
    for major in GENERATIONS if declared else ():
        other = DeviceCapability(major, 0)
        with hooks.PLATFORM_CAPABILITY.returns(other, on=type(current_platform)):
            if not all(question.objections(backend) for question in declared):
                return False
    return bool(declared)


def _ask_recurrent(member: Any, task: SurveyTask, question: Question) -> Backend:
    """There is nothing to validate, since a model's layers dictate such a backend.

    Its models are not configured here: importing their kernels could start CUDA.
    """
    names = [setup.name for setup in task.setups if setup.recurrent == member.name]
    if not names:
        declared = _declared(member.get_class(), question) if task.ask_all else None
        return Backend(
            member.name, (), "no setup of this profile has a model with its layers", declared
        )
    # A model may take a subclass that claims more. The started engine has the last word.
    backend = member.get_class()
    variants = (each for each in backend.__subclasses__() if each.__module__ == backend.__module__)
    claims = map(question.graph_support, (backend, *variants))
    graph_support = most_support(*claims)
    return Backend(
        member.name, tuple(AcceptedSetup(name, graph_support, by_default=True) for name in names)
    )


def _declared(backend: Any, question: Question) -> GraphSupport | None:
    """A builder that was written for another model may be unable to answer for this one."""
    try:
        return question.graph_support(backend)
    except Exception:
        return None
