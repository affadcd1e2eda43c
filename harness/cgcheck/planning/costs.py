"""What the engines have cost in earlier runs, which the user's cache keeps."""

import contextlib
from collections.abc import Mapping
from typing import Literal

import msgspec

from cgcheck.core.caches import cache_folder
from cgcheck.core.errors import BadInput
from cgcheck.core.files import write_atomically
from cgcheck.planning.selection import Selection

Cost = Literal["durations", "gpu-bytes"]
"""The seconds of an average case, with its share of the start; and the peak of a rank."""
Costs = dict[str, dict[str, float]]
"""By device and engine."""


def peaks_key(device: str, selection: Selection) -> str:
    """In the device's place, since a peak depends on the scenarios. Empty for the user's own."""
    own = selection.scenarios or selection.changes_engines
    return "" if own else f"{device}, {selection.profile}"


def read_costs(kind: Cost) -> Costs:
    """They only make a run faster, so a file that cannot be read counts as none."""
    try:
        return msgspec.json.decode((cache_folder() / f"{kind}.json").read_bytes(), type=Costs)
    except (OSError, msgspec.DecodeError):
        return {}


def remember_costs(kind: Cost, device: str, by_engine: Mapping[str, float]) -> None:
    costs = read_costs(kind)
    costs.setdefault(device, {}).update(by_engine)
    with contextlib.suppress(BadInput):
        write_atomically(cache_folder() / f"{kind}.json", msgspec.json.encode(costs))
