"""Makes a generated scenario one for a pooling model or an encoder-decoder."""

import itertools
from random import Random

from cgcheck.core.spec import Setup
from cgcheck.scenarios.drawing.numbers import spread
from cgcheck.scenarios.kinds import most_audio
from cgcheck.scenarios.scenario import Inputs
from cgcheck.scenarios.script import Action, Script


def of_its_kind(script: Script, rng: Random, setup: Setup) -> Script:
    """Its batches keep their shapes, as far as such a model can have them."""
    kind, limits = setup.kind, setup.limits
    if kind.has_audio:  # Those of all live requests must fit the cache.
        most = max(1, min(most_audio(setup), limits.cache_tokens // limits.max_num_seqs))
        audio = [Inputs(request, audio=spread(rng, 1, most)) for request in script.contexts]
        return script._replace(inputs=audio)
    if not kind.pooling:
        return script
    steps = [[a._replace(verb="prompt") for a in step] for step in script.steps]
    if kind.whole_prompts:
        numbers = itertools.count()
        steps = [[Action(next(numbers), "prompt", a.tokens) for a in step] for step in steps]
        script = Script(dict.fromkeys(range(next(numbers)), 0), steps)
    pairs = (Inputs(a.request, rng.randrange(a.tokens)) for step in steps for a in step)
    inputs = {own.request: own for own in pairs if own.pair and kind.token_types}
    return script._replace(steps=steps, inputs=list(inputs.values()))
