"""Plans both profiles on this machine, and saves results in which all goes as planned."""

import argparse
import sys
from pathlib import Path

from harness.results.known import matches
from msgspec.structs import replace

from harness.core.finding import Finding
from harness.planning.arguments import add_run_options
from harness.planning.host import open_host
from harness.planning.options import read_options
from harness.planning.plan import make_plan
from harness.results.blank import blank_run
from harness.results.run import Case, write_run


def as_planned(plan, planned):
    entries = [] if planned.unsupported else [e for e in plan.known if matches(e, planned)]
    verdict = "unsupported" if planned.unsupported else "known" if entries else "pass"
    findings = tuple(Finding(entry.kinds[0], entry.reason) for entry in entries)
    about = planned.id, planned.engine.backend, planned.mode, planned.scenario.steps[-1].kind
    return Case(*about, None, verdict, findings, error=0.0)


if __name__ == "__main__":
    add_run_options((parser := argparse.ArgumentParser()).add_argument)
    options = read_options(parser.parse_args(["--profile=nightly", *sys.argv[1:]]), False)
    with open_host(options, None) as host:
        for profile in ("gate", "nightly"):
            selection = replace(options.selection, profile=profile)
            plan = make_plan(replace(options, selection=selection), host)
            cases = [as_planned(plan, planned) for planned in plan.cases]
            write_run(Path(profile), replace(blank_run(plan), cases=cases))
