"""`make pairs`: writes cases/pairs.toml, the setups that give nightly every pair of features.

It asks vLLM's config on this GPU, and starts no engine.
"""

import argparse
import itertools
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from random import Random

import tomli_w
from msgspec import Struct
from msgspec.structs import replace

from cgcheck.bugs.filters import engine_traits, fits
from cgcheck.bugs.records import built_in_bugs
from cgcheck.core.errors import Misfit
from cgcheck.core.evidence import Choices
from cgcheck.core.features import FEATURES, can_have, explored_features, with_features
from cgcheck.core.files import read_toml
from cgcheck.core.finding import DEATHS
from cgcheck.core.spec import EngineSpec
from cgcheck.core.user_model import text_of
from cgcheck.explore.config_check import survey_of
from cgcheck.explore.pairs import GRAPHS, Base, Combination, base_of, combinations, offered
from cgcheck.planning import assignment
from cgcheck.planning.arguments import add_run_options
from cgcheck.planning.host import open_host
from cgcheck.planning.matrix import CASES, PAIRS, MatrixEntry, PairCover, setup_of_model
from cgcheck.planning.options import read_options
from cgcheck.planning.plan import make_plan
from cgcheck.planning.planned_case import cases_of

PAIRED = (*explored_features(emulated=False), "mtp")
MOST_ADDED = 8
HEADER = "# Written by `make pairs`, from pair-bases.toml. Do not edit.\n\n"


class Refusal(Struct, forbid_unknown_fields=True):
    """What vLLM's config accepts, and its engine then turns down."""

    features: list[str]
    why: str
    backends: list[str] = []
    models: list[str] = []


class Bases(Struct, forbid_unknown_fields=True):
    families: dict[str, list[str]]
    slow: dict[str, list[str]]
    refusal: list[Refusal] = []


BASES = read_toml(CASES / "pair-bases.toml", Bases, 0)
EARLIER = read_toml(PAIRS, PairCover, 0).setup.values()
BUGS = built_in_bugs()


def family_of(setup):
    if setup.recurrent or setup.sparse:
        return "hybrid" if setup.recurrent else "sparse"
    return "latent" if text_of(setup.model).get("kv_lora_rank") else "attention"


def pairs_of(engine):
    return Combination(Base(engine, (), anonymous=True), (engine.graphs,)).pairs


def every_pair():
    names = sorted((*PAIRED, *GRAPHS))
    kinds = {name: FEATURES[name].kind if name in FEATURES else "graphs" for name in names}
    return {(a, b) for a, b in itertools.combinations(names, 2) if kinds[a] != kinds[b]}


def engine_of(combination):
    (base, added), features = combination, [n for n in FEATURES if n in combination.added]
    plain = base.engine.setup
    setup = with_features(plain, features)
    graphs = next((name for name in added if name in GRAPHS), "FULL_AND_PIECEWISE")
    name = "-".join([plain.name, "with", *features])
    return EngineSpec(base.engine.backend, replace(setup, name=name), graphs)


class Cover:
    """That of one family."""

    def __init__(self, plan, family):
        self._plan, self._family = plan, family
        self._refused = defaultdict(dict)
        self._answers = {}
        self.engines = []
        # vLLM may pick another compiler for a setup with `defaults` tomorrow.
        running = (c.engine for c in plan.cases if not (c.unsupported or c.engine.setup.defaults))
        own = (e for e in running if family_of(e.setup) == family and "-with" not in e.setup.name)
        self.ran = set().union(*map(pairs_of, own))

    def fill(self):
        """The last list's engines stay while they can run, so that their cases keep their ids."""
        bases = list(self._bases())
        by_id = {base.id: base for base in bases}
        for table in EARLIER:
            added = (*table["features"], *table["nightly"])
            if base := by_id.get(f"{table['only'][0]}/{table['model']}"):
                self._try(Combination(base, added))
        slow = [base for base in bases if base.engine.backend in BASES.slow["backends"]]
        for some, most in (([b for b in bases if b not in slow], MOST_ADDED), (slow, 3)):
            while set(offered(some, self._refused)) - self.ran:
                seeded = Random(f"{self._family} {len(self.engines)}")
                self._try(next(combinations(seeded, some, self.ran, self._refused, most)))

    def refusals(self):
        """By feature or pair, why it has no engine."""
        found, taken = {}, {name for pair in self.ran for name in pair}
        for pair in sorted(every_pair() - self.ran):
            for names in [(name,) for name in pair if name not in taken] or [pair]:
                found[" ".join(names)] = self._reason(set(names))
        return found

    def _reason(self, names):
        sets = (item for of_a_base in self._refused.values() for item in of_a_base.items())
        reasons = [why for added, why in sets if added and added <= names]
        for model in BASES.families[self._family]:
            try:
                with_features(setup_of_model(model), names - set(GRAPHS))
            except Misfit as error:
                reasons.append(str(error))
        return "; ".join(dict.fromkeys(reasons)) or "no backend takes both"

    def _bases(self):
        for model in BASES.families[self._family]:
            setup = setup_of_model(model)
            earlier = (table["features"] for table in EARLIER if table["model"] == model)
            self._ask(model, [(), *((name,) for name in PAIRED), *earlier])
            for backend in self._answers[model, frozenset()]:
                if setup.recurrent in (None, backend):
                    base = base_of(EngineSpec(backend, setup, "NONE"), GRAPHS, PAIRED)
                    self._learn(base, [(name,) for name in base.additions])
                    yield base._replace(anonymous=True)

    def _learn(self, base, sets):
        """Notes those that are turned down, and says whether there are any."""
        self._ask(base.engine.setup.name, sets)
        found = {frozenset(each): self._why_not(Combination(base, each)) for each in sets}
        refused = {added: why for added, why in found.items() if why}
        self._refused[base.id] |= refused
        return bool(refused)

    def _backends(self):
        return sorted({case.engine.backend for case in self._plan.cases})

    def _try(self, combination):
        """One that is turned down teaches the fewest additions that are."""
        base, added = combination
        if not self._why_not(combination):
            self.engines.append((engine_of(combination), combination))
            self.ran |= combination.pairs | pairs_of(engine_of(combination))
            return
        if self._learn(base, list(itertools.combinations(added, 2))):
            return
        for name in reversed(added):
            fewer = tuple(other for other in added if other != name)
            added = fewer if self._why_not(Combination(base, fewer)) else added
        self._learn(base, [added])

    def _why_not(self, combination):
        try:
            engine = engine_of(combination)
        except Misfit as error:
            return str(error)
        base, added = combination
        for each in BASES.refusal:
            mine = engine.backend in (each.backends or [engine.backend])
            mine &= base.engine.setup.name in (each.models or [base.engine.setup.name])
            if mine and set(each.features) <= set(added):
                return each.why
        self._ask(model := base.engine.setup.name, [added])
        answer = self._answers[model, frozenset(added) - set(GRAPHS)]
        if isinstance(answer, str) or not (support := answer.get(engine.backend)):
            return answer if isinstance(answer, str) else "the backend does not take it"
        # A hybrid's attention layers need a backend too, and vLLM picks that.
        attending = [name for name in answer if name != engine.setup.recurrent]
        if engine.setup.recurrent and not attending:
            return "no backend takes its attention layers"
        if bug := stopping_bug(engine, attending if engine.setup.recurrent else [engine.backend]):
            return f"the known bug {bug} keeps the engine from starting"
        if not set(added) & set(GRAPHS):
            return ""
        matrix = self._plan.matrix
        few = (each for each in matrix.scenarios if each.name in matrix.few)
        entry = [MatrixEntry(engine.setup, ())]
        cases = cases_of(engine, support, (each for each in few if assignment.fits(entry, each)))
        if not any(case.mode == engine.mode and not case.unsupported for case in cases):
            return f"the builders declare {support}, so the mode has no case of its own"
        return ""

    def _ask(self, model, sets):
        """An answer is each backend's graph support, or why vLLM cannot configure the setup."""
        plain, wanted = setup_of_model(model), {frozenset(each) - set(GRAPHS) for each in sets}
        new = [e for e in wanted if (model, e) not in self._answers and can_have(plain, e)]
        setups = {
            e: replace(with_features(plain, e), name=" ".join([model, *sorted(e)])) for e in new
        }
        if not setups:
            return
        asked = [*setups.values()]
        asked += [replace(setup, recurrent=None) for setup in asked if setup.recurrent]
        survey = survey_of(self._plan, asked, self._backends())
        for features, setup in setups.items():
            offers = ((b.name, o) for b in survey.backends for o in b.accepted if o.by_default)
            supports = {name: o.graph_support for name, o in offers if o.setup == setup.name}
            why = (survey.refusals | survey.absent).get(setup.name)
            self._answers[model, features] = why or supports


def stopping_bug(engine, backends):
    """An open bug that ends the engine as it starts would keep all its other pairs from running."""
    traits = engine_traits(
        engine, Choices(head_size=text_of(engine.setup.model).get("head_dim", 0))
    )
    for bug in (each for each in BUGS if not each.fixed):
        for trigger in bug.triggers:
            dies = all(pattern.partition(":")[0] in DEATHS for pattern in trigger.findings)
            mine = not trigger.backends or not set(backends).isdisjoint(trigger.backends)
            always = not (trigger.step or trigger.request or trigger.engine or trigger.kernel)
            if dies and mine and always and trigger.needs and fits(trigger.needs, traits):
                return bug.name
    return ""


def table_of(engine, combination):
    features = [name for name in FEATURES if name in combination.added]
    table = {"model": combination.base.engine.setup.name, "features": features}
    return table | {"only": [engine.backend], "few_scenarios": ["nightly"]}


def main():
    add_run_options((parser := argparse.ArgumentParser()).add_argument)
    options = read_options(parser.parse_args(["--profile=nightly", "--require-gpu"]), False)
    setups, refused = {}, {}
    with open_host(options, None) as host:
        plan = make_plan(options, host)
        covers = {family: Cover(plan, family) for family in BASES.families}
        with ThreadPoolExecutor(plan.workers) as pool:
            list(pool.map(Cover.fill, covers.values()))
    for family, cover in covers.items():
        for engine, combination in cover.engines:
            name = engine.setup.name
            name += f"-on-{engine.backend}-{engine.graphs}".lower() if name in setups else ""
            setups[name] = table_of(engine, combination) | {"nightly": [engine.graphs]}
        refused[family] = cover.refusals()
        print(f"{family}: {len(cover.engines)} engines, for {len(cover.ran & every_pair())} pairs")
    PAIRS.write_text(HEADER + tomli_w.dumps({"setup": setups, "refused": refused}))


if __name__ == "__main__":
    main()
