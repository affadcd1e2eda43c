"""The models of a deployment, as published and as shrunk."""

import contextlib
import copy
from typing import Any, NamedTuple

from msgspec.structs import replace

from cgcheck.core.deployment import Deployment, Gap, Speculators, Translated
from cgcheck.core.errors import BadInput
from cgcheck.core.ranks import Ranks
from cgcheck.core.spec import merged
from cgcheck.core.user_model import CODE, ShrunkModel, UserModel, text_of
from cgcheck.diagnose.configs import (
    fewest_ranks,
    rank_options,
    stated_ranks,
    with_a_rank_s_heads,
)
from cgcheck.diagnose.line import flag
from cgcheck.diagnose.model_files import (
    QUANTIZATION,
    Ask,
    is_made_to_pool,
    quantization_of,
    read_config,
    with_its_quantization,
)
from cgcheck.planning.user_model import SPECULATORS

_FP8_ON_LOADING = {"quant_method": "fp8", "activation_scheme": "dynamic"}


class Models(NamedTuple):
    published: UserModel
    """With the overrides of the line, and the heads of the twin's ranks."""
    shrunk: ShrunkModel
    ranks: Ranks
    drafter: UserModel | None
    changes: list[str]
    gaps: list[Gap]

    @property
    def config(self) -> dict[str, Any]:
        """The published one, less what this machine cannot configure."""
        config, code = copy.deepcopy(self.published.config), self.published.code
        if not self.shrunk.quantized:
            config.pop(QUANTIZATION, None)
            text_of(config).pop(QUANTIZATION, None)
        config.setdefault("architectures", self.shrunk.config["architectures"])
        return (
            config | {CODE: code} if code else {k: v for k, v in config.items() if k != "auto_map"}
        )


def with_its_verifier(deployment: Deployment, ask: Ask) -> Deployment:
    """A drafter in the speculators format may stand in the model's place, and names its target."""
    if SPECULATORS not in (config := _target(deployment, ask).config):
        return deployment
    drafter: Translated = ask(Speculators(config))
    given = dict(deployment.given)
    own = {"model": deployment.model, "revision": given.pop("revision", None)}
    given["speculative_config"] = drafter.speculation | given.get("speculative_config", {}) | own
    return replace(deployment, model=drafter.verifier, given=given)


def _target(deployment: Deployment, ask: Ask) -> UserModel:
    given = deployment.given
    return read_config(given.get("hf_config_path", deployment.model), given, given, ask)


def shrink_models(deployment: Deployment, speculation: dict[str, Any], ask: Ask) -> Models:
    given, changes, name = deployment.given, [], deployment.model
    gaps: list[Gap] = []
    model = with_its_quantization(_target(deployment, ask), name, given)
    model = replace(model, pooling=is_made_to_pool(name, given))
    config = merged(model.config, given.get("hf_overrides", {}))
    if (method := given.get("quantization")) and not quantization_of(config):
        if method == "fp8":
            config[QUANTIZATION] = _FP8_ON_LOADING
        else:
            lost = f"--quantization {method}, as only a checkpoint's and fp8 are drawn"
            gaps.append(Gap(lost, "--quantization"))
    model = replace(model, config=config, cache_dtype=given.get("kv_cache_dtype", "auto"))
    if backend := given.get("attention_backend") or given.get("attention_config", {}).get(
        "backend"
    ):
        model = replace(model, backends=(backend,))
    stated = stated_ranks(given)
    ranks, shrunk = fewest_ranks(stated), None
    if ranks.tensor < stated.tensor:
        narrow = replace(model, config=with_a_rank_s_heads(config, stated.tensor, ranks.tensor))
        with contextlib.suppress(BadInput):
            shrunk = ask(narrow) if narrow != model else None
        if shrunk:
            model = narrow
            changes.append(f"{ranks.tensor} ranks with the heads of {stated.tensor} ranks each")
        else:
            gaps.append(Gap(f"the heads that each of {stated.tensor} ranks has"))
    try:
        shrunk = shrunk or ask(model)
    except BadInput as error:
        raise model.refused(error) from None
    if shrunk.no_reference and ranks.pipeline > 1:
        ranks = replace(ranks, pipeline=1)
    if replace(ranks, tensor=stated.tensor) != stated:
        dropped = (flag(name) for name in rank_options(stated) if name not in rank_options(ranks))
        lost = "data, context or pipeline parallelism beyond the twin's ranks"
        gaps.append(Gap(lost, next(dropped, "")))
    if quantization_of(config) and not shrunk.quantized:
        lost = f"the quantized weights ({shrunk.lacks.get('quantization', 'not drawn')})"
        gaps.append(Gap(lost, "--quantization" if method else ""))
    if "images" in shrunk.lacks and not given.get("language_model_only"):
        gaps.append(Gap(f"images ({shrunk.lacks['images']})"))
    return Models(model, shrunk, ranks, _drafter(deployment, speculation, ask, gaps), changes, gaps)


def _drafter(
    deployment: Deployment, speculation: dict[str, Any], ask: Ask, gaps: list[Gap]
) -> UserModel | None:
    name = speculation.get("model")
    if not name or name in (deployment.model, "ngram", "[ngram]", "suffix"):
        return None
    try:
        drafter = read_config(name, deployment.given, speculation, ask)
        if SPECULATORS in drafter.config:
            return replace(drafter, config=ask(Speculators(drafter.config)).config, code={})
        return drafter
    except BadInput as error:
        gaps.append(Gap(f"the drafter's config ({str(error)[:160]})", "--speculative-config"))
        return None
