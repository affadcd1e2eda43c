"""Reads the config that `--model` names, from a folder or from the Hugging Face Hub."""

import contextlib
import re
from pathlib import Path
from typing import NamedTuple

from cgcheck.core.errors import BadInput
from cgcheck.core.files import read_foreign_json, read_text
from cgcheck.core.secrets import hidden, message_of, revealed
from cgcheck.core.user_model import UserModel
from cgcheck.planning.matrix import architecture_tables
from cgcheck.scenarios.scenario import slug_of

CONFIG = "config.json"
SPECULATORS = "speculators_config"
"""Marks a drafter in the speculators format."""
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_CLASS_NAME = re.compile(r"[A-Z]\w*")
"""The few models that the Hub has without an owner are in lower case."""


class Hub(NamedTuple):
    """How a serve line fetches its model."""

    revision: str | None = None
    code_revision: str | None = None
    token: str | bool | None = None
    download_dir: str | None = None


def read_model(given: str, trusted: bool, hub: Hub | None = None) -> UserModel:
    """`given` is a folder, a config file, a name on the Hugging Face Hub or a class of vLLM.

    Only a serve line has a `hub`, and only it may name a drafter.
    """
    given = given.strip()
    path, code_folder = Path(given).expanduser(), None
    if given and path.exists():
        file = path / CONFIG if path.is_dir() else path
        name = file.absolute().parent.resolve().name if file.name == CONFIG else file.stem
    elif _CLASS_NAME.fullmatch(given) and not hub:
        return model_of_class(given)
    elif _HUB_NAME.fullmatch(given):
        (file, code_folder), name = (
            _download(given, trusted, hub or Hub()),
            given.rpartition("/")[2],
        )
    else:
        raise BadInput(f"--model {given!r} is neither a folder nor the name of a published model")
    config = hidden(read_foreign_json(file))
    if not (isinstance(config.get("model_type"), str) or (hub and SPECULATORS in config)):
        raise BadInput(f"{file}: has no `model_type`, so it is not a Transformers config")
    sources = (
        sorted((code_folder or file.parent).glob("*.py"))
        if trusted and config.get("auto_map")
        else []
    )
    code = {source.name: read_text(source) for source in sources}
    return UserModel(given, slug_of(name or "model"), config, code)


def model_of_class(name: str) -> UserModel:
    return UserModel(name, slug_of(name), architecture_tables().get(name, {}), from_defaults=True)


def other_file(given: str, file_name: str, hub: Hub) -> Path | None:
    """One beside the model's config, if it has it. As for vLLM, an unreachable Hub has none."""
    from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError, HFValidationError

    if (path := Path(given.strip()).expanduser()).exists():
        file = (path if path.is_dir() else path.parent) / file_name
        return file if file.is_file() else None
    with contextlib.suppress(EntryNotFoundError, HfHubHTTPError, HFValidationError, OSError):
        return _fetch(given.strip(), file_name, hub)
    return None


def _fetch(name: str, file_name: str, hub: Hub) -> Path:
    """A download folder is read, and never written."""
    import huggingface_hub

    if hub.download_dir:
        folder = Path(hub.download_dir).expanduser()
        cached = huggingface_hub.try_to_load_from_cache(name, file_name, folder, hub.revision)
        if isinstance(cached, str):
            return Path(cached)
    token = revealed(hub.token)
    return Path(
        huggingface_hub.hf_hub_download(name, file_name, revision=hub.revision, token=token)
    )


def _download(name: str, with_code: bool, hub: Hub) -> tuple[Path, Path | None]:
    """Its config, and the folder of its code."""
    import huggingface_hub

    try:
        file = _fetch(name, CONFIG, hub)
        if not (with_code and read_foreign_json(file).get("auto_map")):
            return file, None
        revision = hub.code_revision or file.parent.name
        code = huggingface_hub.snapshot_download(
            name, revision=revision, allow_patterns=["*.py"], token=revealed(hub.token)
        )
    except BadInput:
        raise
    except Exception as error:
        cause = " ".join(message_of(error).split())[:400]
        raise BadInput(
            f"--model {name}: there is no such folder, and the Hugging Face Hub gave no {CONFIG}: "
            f"{type(error).__name__}: {cause}"
        ) from None
    return file, Path(code)
