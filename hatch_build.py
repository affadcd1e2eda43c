"""Gives an editable install a pytest entry point. A wheel has none, and so changes no other run."""

from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class CheckoutPlugin(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":
            self.metadata.core.entry_points["pytest11"] = {
                "cgcheck_checkout": "cgcheck.checkout_plugin"
            }
        else:
            build_data["force_include"]["cases"] = "cgcheck/_cases"
            for name in ("bug.toml", "fix.patch", "README.md"):
                for file in Path(self.root).glob(f"bugs/*/{name}"):
                    target = f"cgcheck/_bugs/{file.parent.name}/{name}"
                    build_data["force_include"][str(file)] = target
