"""Plans both profiles on this machine, and saves results in which all goes as planned."""

import argparse
import sys
from pathlib import Path

from msgspec.structs import replace

from cgcheck.planning.arguments import add_run_options
from cgcheck.planning.host import open_host
from cgcheck.planning.options import read_options
from cgcheck.planning.plan import make_plan
from cgcheck.results.planned_run import planned_run
from cgcheck.results.run import Case, write_run


def as_planned(planned):
    about = planned.id, planned.engine.backend, planned.mode, planned.scenario.steps[-1].kind
    return Case(*about, None, "unsupported" if planned.unsupported else "pass", (), error=0.0)


if __name__ == "__main__":
    add_run_options((parser := argparse.ArgumentParser()).add_argument)
    options = read_options(parser.parse_args(["--profile=nightly", *sys.argv[1:]]), False)
    with open_host(options, None) as host:
        for profile in ("gate", "nightly"):
            selection = replace(options.selection, profile=profile)
            plan = make_plan(replace(options, selection=selection), host)
            cases = [as_planned(planned) for planned in plan.cases]
            write_run(Path(profile), replace(planned_run(plan), cases=cases))
