"""The vLLM under test, as far as it decides what to expect of a known bug."""

import base64
import functools
import hashlib
from importlib import metadata
from pathlib import Path

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from cgcheck.bugs.patches import is_applied, patched_sources
from cgcheck.core.known import KnownBug
from cgcheck.core.survey import EMULATED, Environment


class InstalledVllm:
    def __init__(self, environment: Environment, package: str) -> None:
        """`package` is the folder that it is imported from."""
        self.environment, self._package = environment, Path(package)
        self._version = Version(environment.vllm or "0")
        self.sources_with = functools.cache(functools.partial(patched_sources, self._package))
        self._has = functools.cache(functools.partial(is_applied, self._package))

    def why_not(self, bug: KnownBug) -> str:
        """Why the bug excuses nothing here, if it does not. Only a fix ends a built-in record."""
        version = self.environment.vllm
        if bug.vllm and not SpecifierSet(bug.vllm).contains(self._version, prereleases=True):
            return f"is for vLLM {bug.vllm}, and this is {version}"
        if bug.fixed and self._version >= Version(bug.fixed):
            return f"was fixed in vLLM {bug.fixed}, and this is {version}"
        return ""

    def has_the_patch_of(self, bug: KnownBug) -> bool:
        return bool(bug.patch) and self._has(bug.patch)

    def is_confirmed_with(self, bug: KnownBug) -> bool:
        """Whether the bug's record vouches for this very vLLM. A user's entry always does."""
        if not bug.built_in:
            return True
        return Version(bug.first) <= self._version <= Version(bug.confirmed) and self._is_a_release

    def may_have_fixed(self, bug: KnownBug) -> bool:
        """Whether it is newer than the bug's record, or modified."""
        return self._version > Version(bug.confirmed) or not self._is_a_release

    def runs_where_it_was_seen(self, bug: KnownBug) -> bool:
        return (self.environment.capability or EMULATED) in bug.seen_on

    @functools.cached_property
    def _is_a_release(self) -> bool:
        """Whether it is a released wheel as pip has installed it. A plugin can change anything."""
        if self._version.is_prerelease or self._version.local or self.environment.plugins:
            return False
        found = metadata.distributions(name="vllm", path=[str(self._package.parent)])
        files = [f for each in found for f in each.files or () if f.parts[0] == "vllm" and f.hash]
        return bool(files) and all(map(_is_unchanged, files))


def _is_unchanged(file: metadata.PackagePath) -> bool:
    """The compiled kernels take a gigabyte, so only their sizes are compared."""
    path, recorded = Path(file.locate()), file.hash
    if not (recorded and path.is_file() and path.stat().st_size == file.size):
        return False
    if path.suffix != ".py":
        return True
    digest = hashlib.new(recorded.mode, path.read_bytes()).digest()
    return base64.urlsafe_b64encode(digest).rstrip(b"=").decode() == recorded.value
