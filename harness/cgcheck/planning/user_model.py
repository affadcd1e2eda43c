"""Reads the config that `--model` names, from a folder or from the Hugging Face Hub."""

import re
from pathlib import Path

from cgcheck.core.errors import BadInput
from cgcheck.core.files import read_foreign_json, read_text
from cgcheck.core.secrets import hidden, message_of
from cgcheck.core.user_model import UserModel
from cgcheck.scenarios.scenario import slug_of

CONFIG = "config.json"
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def read_model(given: str, trusted: bool, revision: str | None = None) -> UserModel:
    """`given` is a folder, a config file, or a name on the Hugging Face Hub."""
    given = given.strip()
    path = Path(given).expanduser()
    if given and path.exists():
        file = path / CONFIG if path.is_dir() else path
        name = file.absolute().parent.resolve().name if file.name == CONFIG else file.stem
    elif _HUB_NAME.fullmatch(given):
        file, name = _download(given, trusted, revision), given.rpartition("/")[2]
    else:
        raise BadInput(f"--model {given!r} is neither a folder nor the name of a published model")
    config = hidden(read_foreign_json(file))
    if not isinstance(config.get("model_type"), str):
        raise BadInput(f"{file}: has no `model_type`, so it is not a Transformers config")
    sources = sorted(file.parent.glob("*.py")) if trusted and config.get("auto_map") else []
    code = {source.name: read_text(source) for source in sources}
    return UserModel(given, slug_of(name or "model"), config, code)


def _download(name: str, with_code: bool, revision: str | None) -> Path:
    import huggingface_hub

    try:
        file = Path(huggingface_hub.hf_hub_download(name, CONFIG, revision=revision))
        if with_code and read_foreign_json(file).get("auto_map"):
            huggingface_hub.snapshot_download(
                name, revision=file.parent.name, allow_patterns=["*.py"]
            )
    except BadInput:
        raise
    except Exception as error:
        cause = " ".join(message_of(error).split())[:400]
        raise BadInput(
            f"--model {name}: there is no such folder, and the Hugging Face Hub gave no {CONFIG}: "
            f"{type(error).__name__}: {cause}"
        ) from None
    return file
