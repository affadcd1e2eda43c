"""Makes a published config small, and keeps its attention geometry and its kinds of layer."""

import contextlib
import itertools
import re
import tempfile
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from msgspec.structs import replace
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES
from vllm.model_executor.layers.mamba.abstract import MambaBase

from cgcheck.core.errors import BadInput, BrokenRun
from cgcheck.core.secrets import message_of
from cgcheck.core.user_model import CODE, Part, ShrunkModel, UserModel, heads_of_a_rank, text_key
from cgcheck.engine.drive.checkpoints import Checkpoints
from cgcheck.engine.hooks import table as hooks
from cgcheck.engine.models.architectures import default_config
from cgcheck.engine.models.folders import model_folder, write_config
from cgcheck.engine.models.language_model import language_models, served_part
from cgcheck.engine.models.reference import Reference
from cgcheck.engine.models.skeleton import Serving, Skeleton
from cgcheck.engine.models.weights.routing import ACTIVE_COUNTS, EXPERT_COUNTS
from cgcheck.engine.models.with_images import multimodal_class, with_images
from cgcheck.engine.models.with_quantization import quantization_of, with_quantization
from cgcheck.scenarios.tokens import Weights

_MOST_PARAMETERS, _MOST_REFERENCE_PARAMETERS = 2_000_000_000, 400_000_000
_VOCABULARY, _WIDTH, _EXPERTS, _ACTIVE_EXPERTS = 512, 256, 8, 2
_WIDE = 1024
_VOCABULARIES = re.compile(r"vocab_size\w*|(un)?padded_vocab_size")
_MOST_DRAFTING_LAYERS = 3
"""Their entries may follow those of the model's layers."""
_WIDTHS = (
    *("intermediate_size", "ffn_dim", "ffn_hidden_size", "n_inner", "block_ff_dim"),
    *("intermediate_size_mlp", "moe_intermediate_size", "shared_intermediate_size"),
    *("shared_expert_intermediate_size", "moe_shared_expert_intermediate_size"),
    *("dense_intermediate_size", "encoder_ffn_dim", "decoder_ffn_dim"),
)
_EXPERT_GROUPS = ("n_group", "num_expert_group", "topk_group")
_SHARING, _DENSE_FIRST = "num_kv_shared_layers", "first_k_dense_replace"
_HEADS = ("num_attention_heads", "num_key_value_heads")
_FEWEST_HEADS, _FEWEST_LATENT_HEADS = 4, 16
_SIZES = (
    *("num_hidden_layers", _SHARING, _DENSE_FIRST, "hidden_size", "vocab_size"),
    *_HEADS,
    *(*_WIDTHS, *EXPERT_COUNTS, *ACTIVE_COUNTS),
)


class _Candidate:
    """A config, and vLLM's model of it."""

    def __init__(self, values: dict[str, Any], serving: Serving) -> None:
        self.values, self.serving = values, serving
        self._text_key = text_key(values)
        self.stated: dict[str, Any] = values[self._text_key] if self._text_key else values
        write_config(values, folder := Path(tempfile.mkdtemp(dir=serving.scratch)))
        self.skeleton = Skeleton(folder, serving)
        self.kind, self.kinds = self.skeleton.kind, self.skeleton.kinds

    def get(self, key: str) -> Any:
        """Where layers differ in a value, Transformers refuses to give one for all."""
        try:
            return getattr(self.skeleton.text, key, None)
        except Exception:
            return getattr(self.skeleton.text.per_layer_config[0], key, None)

    def spelt(self, key: str) -> str:
        return str(self.skeleton.text.attribute_map.get(key, key))

    def changed(self, changes: dict[str, Any], same_heads: bool = True) -> "_Candidate | None":
        """None if the changes break the model, or touch what has to be kept."""
        spelt = {self.spelt(key): new for key, new in changes.items()}
        # A published config may have a value under its other name, or under both.
        text = {key: spelt.get(self.spelt(key), old) for key, old in self.stated.items()} | spelt
        values = self.values | {self._text_key: text} if self._text_key else text
        try:
            model = _Candidate(values, self.serving)
        except Exception:
            traceback.print_exc()
            return None
        old, new = set(self.kinds), set(model.kinds)
        return model if (old == new if same_heads else len(old) == len(new)) else None


def shrink_config(own: UserModel, scratch: Path) -> ShrunkModel:
    if hooks.CONFIG_RETRY.exists():
        hooks.CONFIG_RETRY.replace(lambda read, *args, **kwargs: read())
    if own.from_defaults:
        own = replace(own, config=default_config(own.given, own.config))
    own = served_part(own, scratch)
    stated = str(own.config.get("dtype") or own.config.get("torch_dtype"))
    dtype = "float16" if stated == "float16" else "bfloat16"
    serving = Serving(dtype, own.cache_dtype, scratch, runner="pooling" if own.pooling else "auto")
    published, changes = _first_that_builds(own, serving)
    model, kind = published, published.kind
    if (model.get(_DENSE_FIRST) or 0) > 1:
        model = model.changed({_DENSE_FIRST: 1}) or model
    model = next(filter(None, map(model.changed, _fewer_layers(model))), model)
    if own.from_defaults:  # Nobody serves these heads.
        model = _with_fewer_heads(model)
    attempts = list(_narrower(model))
    if all_at_once := model.changed({key: new for each in attempts for key, new in each.items()}):
        model, attempts = all_at_once, []
    for attempt in attempts:
        model = model.changed(attempt) or model
    if model.skeleton.parameters > _MOST_PARAMETERS:
        model = _with_fewer_heads(model)
    changes += {
        published.spelt(key): f"{key} {old or 'default'} -> {new}"
        for key in _SIZES
        if (old := published.get(key)) != (new := model.get(key))
    }.values()
    if (parameters := model.skeleton.parameters) > _MOST_PARAMETERS:
        raise BadInput(
            f"it cannot be shrunk below {parameters:,} parameters without changing its head size "
            f"or its kinds of layer, and the limit is {_MOST_PARAMETERS:,}"
        )
    no_reference, multimodal, quantized = _why_no_reference(model), None, None
    lacks: dict[Part, str] = {}
    with _else_noted("images", lacks):
        if kind.is_plain and multimodal_class(own.config):
            vocabulary = model.get("vocab_size")
            multimodal = with_images(own.config, model.values, vocabulary, model.serving)
    with _else_noted("quantization", lacks):
        if quantization_of(own.config):
            quantized = with_quantization(own.config, model.values, model.serving)
            changes.append("quantization only in its `quantized` engines")
    changes += (f"no {part} ({why})" for part, why in lacks.items())
    users = model.skeleton.cache_users.values()
    attending = [layer for layer in users if not isinstance(layer, MambaBase)]
    recurrent = {layer.mamba_type.name for layer in users if isinstance(layer, MambaBase)}
    return ShrunkModel(
        model.values,
        tuple(changes),
        dtype,
        _max_length(model),
        parameters,
        model.skeleton.cache_bytes_a_token,
        attends=model.skeleton.attends,
        recurrent=tuple(sorted(recurrent)),
        sinks=any(getattr(layer, "has_sink", False) for layer in attending),
        sparse=model.skeleton.sparse,
        fixed_backends=model.skeleton.dictated_backends,
        most_support=model.skeleton.most_support,
        no_reference=no_reference,
        with_images=multimodal,
        quantized=quantized,
        state_bytes=model.skeleton.state_bytes,
        lacks=lacks,
        kind=kind,
    )


def _first_that_builds(own: UserModel, serving: Serving) -> tuple[_Candidate, list[str]]:
    """With what it lacks."""
    errors = []
    for (values, changes), backend in itertools.product(
        language_models(own), (None, *own.backends)
    ):
        try:
            return _Candidate(values, serving._replace(backend=backend)), changes
        except BadInput:
            raise
        except Exception as error:
            traceback.print_exc()
            errors.append(_one_line(error))
    raise BadInput(f"vLLM cannot build it here: {errors[0]}")


def _with_fewer_heads(model: _Candidate) -> _Candidate:
    """Those of one tensor-parallel rank. A head keeps its size, and a group its heads."""
    known = model.stated | {key: model.get(key) for key in (*_HEADS, "hidden_size")}
    heads, groups = (known[key] if isinstance(known[key], int) else 0 for key in _HEADS)
    if (known.get("head_dim") or 0) * heads == known["hidden_size"]:
        known.pop("head_dim", None)  # Some models never read it, so the hidden size must follow.
    fewest = _FEWEST_LATENT_HEADS if model.get("kv_lora_rank") else _FEWEST_HEADS
    for ranks in () if model.skeleton.sparse else range(heads // fewest, 1, -1):
        even = not heads % ranks and not (groups or heads) % ranks
        if even and (fewer := model.changed(heads_of_a_rank(known, ranks, 1), same_heads=False)):
            return fewer
    return model


@contextlib.contextmanager
def _else_noted(part: Part, lacks: dict[Part, str]) -> Iterator[None]:
    """The model is checked without a part that cannot be had, and the summary says why."""
    try:
        yield
    except Exception as error:
        if _is_the_machine_s(error):
            raise
        traceback.print_exc()
        lacks[part] = _one_line(error)[:120]


def _why_no_reference(model: _Candidate) -> str:
    if model.skeleton.parameters > _MOST_REFERENCE_PARAMETERS:
        return f"the model keeps more than {_MOST_REFERENCE_PARAMETERS:,} parameters"
    if model.kind.has_audio:
        return "its encoder does not run"
    if model.values["architectures"][0].endswith(("ForTokenClassification", "ForMaskedLM")):
        return "vLLM's forward may include its head, and the reference's never does"
    if model.stated is not model.values:
        return "vLLM serves its text model only inside the multimodal one"
    if model.skeleton.sparse:
        return "its indexer would score all pairs of tokens at once, in many gigabytes"
    kind = model.values["model_type"]
    if CODE not in model.values and kind not in CONFIG_MAPPING_NAMES:
        return f"it has no model of the type {kind!r}"
    window = model.get("sliding_window")
    if isinstance(window, int) and (others := model.skeleton.windows - {window}):
        return f"its window has {window} tokens, and that of vLLM's model {min(others)}"
    stage = "it cannot build the model"
    try:
        folder = model_folder(model.values)
        stage = "vLLM cannot load its weights"
        loaded = Skeleton(folder, model.serving, with_weights=True)
        stage = "its model does not run"
        Reference(Checkpoints([folder]), torch.device("cpu"), 2).hidden_states(
            [[0, 1]], [Weights()]
        )
    except Exception as error:
        if _is_the_machine_s(error):
            raise
        traceback.print_exc()
        return f"{stage} ({_one_line(error)[:120]})"
    if unloaded := loaded.unloaded:
        return f"its model lacks {unloaded[0]}"
    same = type(loaded.module) is type(model.skeleton.module) and loaded.kinds == model.kinds
    return "" if same else "it reads the config as another model"


def _is_the_machine_s(error: Exception) -> bool:
    """Such trouble must not weaken the check. Transformers' OSErrors have no number."""
    return isinstance(error, MemoryError) or (isinstance(error, OSError) and bool(error.errno))


def _one_line(error: Exception) -> str:
    kind = "" if isinstance(error, BrokenRun | BadInput) else f"{type(error).__name__}: "
    return kind + " ".join(message_of(error).split())[:300]


def _fewer_layers(model: _Candidate) -> Iterator[dict[str, Any]]:
    """Ever longer runs of the first layers, from the shortest that can have all kinds."""
    if "decoder_layers" in model.stated:
        yield {"encoder_layers": 2, "decoder_layers": 2}
    count, sharing = len(model.kinds), model.get(_SHARING) or 0
    own = model.kinds[: count - sharing]
    for kept in range(max(2, 1 + max(map(own.index, own))), count // 2 if sharing else count):
        # The last layers use the caches of earlier ones, and need those kinds once more.
        total = 2 * kept if sharing else kept
        cut = {key: _first_layers(key, old, count, total) for key, old in model.stated.items()}
        changes = {key: new for key, new in cut.items() if new != model.stated[key]}
        yield changes | {"num_hidden_layers": total} | ({_SHARING: kept} if sharing else {})


def _first_layers(key: str, value: Any, count: int, kept: int) -> Any:
    """Cuts a list that has an entry for each layer, and a table whose keys are their numbers."""
    if isinstance(value, dict) and "layer" in key and all(map(str.isdigit, value)):
        return {name: entry for name, entry in value.items() if int(name) < kept}
    if key.endswith("target_layer_ids"):  # A built-in drafter reads the outputs of these layers.
        return list(range(kept))[-len(value) :] if value else value
    if key == "hybrid_layer_ids" and value:  # Each gets a KV cache, even if its layer is gone.
        return [number for number in value if number < kept]
    by_layer = isinstance(value, list) or (isinstance(value, str) and "pattern" in key)
    if by_layer and count <= len(value) <= count + _MOST_DRAFTING_LAYERS:
        return value[:kept] + value[count:]
    return value


def _narrower(model: _Candidate) -> Iterator[dict[str, Any]]:
    known = model.skeleton.text.to_dict()
    if model.get("vocab_size") > _VOCABULARY:
        ids = {key: 0 for key in known if key.endswith("_token_id")}
        yield ids | {key: _VOCABULARY for key in known if _VOCABULARIES.fullmatch(key)}
    for key in _WIDTHS:
        width = known.get(key, model.stated.get(key, 0))
        if width is None or (isinstance(width, int) and width > _WIDTH):
            yield {key: _WIDTH}
        elif isinstance(width, list):
            yield {key: [_WIDTH] * len(width)}
    most = dict.fromkeys(EXPERT_COUNTS, _EXPERTS) | dict.fromkeys(ACTIVE_COUNTS, _ACTIVE_EXPERTS)
    most |= dict.fromkeys(_EXPERT_GROUPS, 1)
    counts = ((key, model.get(key), new) for key, new in most.items())
    if fewer := {key: new for key, old, new in counts if isinstance(old, int) and old > new}:
        yield fewer
    # Where the config does not state the size of a head, vLLM works it out from the hidden size.
    heads = model.get("num_attention_heads")
    if heads and (known.get("head_dim") or known.get("qk_nope_head_dim")):
        narrow = 16 * heads
        if model.get("hidden_size") > max(narrow, _WIDE):
            head = {"head_dim": known["head_dim"]} if known.get("head_dim") else {}
            yield {"hidden_size": narrow * max(1, _WIDE // 2 // narrow)} | head


def _max_length(model: _Candidate) -> int | None:
    """Beyond these, vLLM applies LongRoPE and Llama 4's temperature by rules of its own."""
    rope = model.get("rope_parameters") or {}
    original = rope.get("rope_type") == "longrope" and rope.get("original_max_position_embeddings")
    cool = isinstance(floor := model.get("floor_scale"), int) and floor - 1
    lengths = [original, cool, model.get("max_position_embeddings")]
    if not model.kind.is_plain:  # RoBERTa's first positions are for padding.
        lengths.append(model.skeleton.config.model_config.max_model_len)
    return min((each for each in lengths if isinstance(each, int) and each > 0), default=None)
