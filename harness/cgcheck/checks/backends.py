"""Is the backend that a case is named for the one that ran?"""

from collections.abc import Iterator

from cgcheck.core.evidence import SETTING_UP, EngineFacts
from cgcheck.core.finding import Finding
from cgcheck.core.spec import EngineSpec


def wrong_backend(engine: EngineSpec, facts: EngineFacts) -> Iterator[Finding]:
    """A model that dictates its backends, as it does the recurrent ones, may have several."""
    others = {layer: name for layer, name in facts.backends.items() if name != engine.backend}
    fixed_backends = engine.setup.recurrent or engine.setup.fixed_backends
    if others and (len(others) == len(facts.backends) or not fixed_backends):
        layer, name = next(iter(others.items()))
        message = (
            f"{layer} runs {name}, and {engine.backend} was asked for. "
            f"Layers with another backend: {len(others)} of {len(facts.backends)}."
        )
        yield Finding("wrong-backend", message, SETTING_UP)
