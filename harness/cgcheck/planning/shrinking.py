"""Has vLLM shrink the model of `--model`, or each architecture in its registry."""

import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from msgspec.structs import replace

from cgcheck.core.errors import BadInput, BrokenRun
from cgcheck.core.user_model import ListArchitectures, Models, ShrunkModel, UserModel
from cgcheck.planning.gpus import Gpu
from cgcheck.planning.machine import engines_that_fit, first_gpu
from cgcheck.planning.options import RunOptions
from cgcheck.planning.selection import Selection, Shard
from cgcheck.planning.user_model import model_of_class
from cgcheck.process.group import ask
from cgcheck.scenarios.scenario import slug_of


def shrunk_models(options: RunOptions, launcher: Path, gpus: tuple[Gpu, ...]) -> Models:
    cache = str(options.engine.options.get("kv_cache_dtype", "auto"))
    named_backends = tuple(name.strip().upper() for name in options.selection.backends)

    def shrink(model: UserModel) -> ShrunkModel | str:
        model = replace(model, cache_dtype=cache, backends=named_backends)
        try:
            shrunk: ShrunkModel = ask(launcher, model, first_gpu(gpus))
        except BadInput as error:
            return str(error)
        return shrunk

    if model := options.model:
        if isinstance(shrunk := shrink(model), str):
            raise model.refused(shrunk)
        return Models({model.name: shrunk})
    if options.selection.profile != "architectures":
        return Models()
    every: tuple[str, ...] = ask(launcher, ListArchitectures(), first_gpu(gpus))
    named = _named(every, options.selection)
    names = _of_the_shard(named or every, options.selection.shard)
    pool = ThreadPoolExecutor(engines_that_fit(gpus))
    try:
        answers = dict(zip(names, pool.map(shrink, map(model_of_class, names)), strict=True))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)  # Ctrl-C must not wait for them all.
    refused = {name: why for name, each in answers.items() if (why := _why_not(name, each))}
    if refused and (named or len(refused) == len(names)):
        name, why = next(iter(refused.items()))
        raise (BadInput if named else BrokenRun)(f"the architecture {name} cannot run: {why}")
    able = ((n, each) for n, each in answers.items() if not isinstance(each, str))
    shrunk_ones = {slug_of(name): each for name, each in able if name not in refused}
    own = (each for each in options.selection.engines if _classes(each) & shrunk_ones.keys())
    return Models(shrunk_ones, refused, tuple(own) if named else ())


def _why_not(name: str, answer: ShrunkModel | str) -> str:
    """A verdict on another class, which has one of its own, would say nothing about this one."""
    if isinstance(answer, str):
        return answer
    if name in (answer.with_images or answer.config)["architectures"]:
        return ""
    cause = answer.lacks.get("images", "vLLM cannot build the rest")
    return f"only its text model {answer.config['architectures'][0]} could run: {cause}"


def _named(names: tuple[str, ...], selection: Selection) -> tuple[str, ...]:
    """Shrinking takes seconds for each, so it follows `--engine` if each of those names a class."""
    slugs = {slug_of(name) for name in names}
    parts = [slugs & _classes(engine) for engine in selection.engines]
    wanted = set().union(*parts) if all(parts) else set()
    return tuple(name for name in names if slug_of(name) in wanted)


def _classes(engine: str) -> set[str]:
    """The parts of an `--engine` that could name one."""
    return set(re.split("[/+]", engine.strip().lower()))


def _of_the_shard(names: tuple[str, ...], shard: Shard | None) -> tuple[str, ...]:
    if shard and shard.count > len(names):
        raise BadInput(f"--num-shards is {shard.count}, and there are {len(names)} architectures")
    return names[shard.id :: shard.count] if shard else names
