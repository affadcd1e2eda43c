"""Names the source line that an exception came from, or the function that made a call."""

import re
import sys
import sysconfig
import traceback
from collections.abc import Sequence
from pathlib import Path

import cgcheck

_BYSTANDERS = {"torch", "triton", cgcheck.__name__}
"""They report a sync or a failed compilation, and the line that asked for it is their caller's."""
_COMPILERS = re.compile(
    r"torch\W_dynamo\W(convert_frame|exc)|torch\W_inductor\Wexc|triton\Wcompiler"
)


def origin(chain: Sequence[BaseException]) -> str:
    """`chain` runs from the last exception to the first, which is the one that counts."""
    frames = [frame for error in chain for frame in traceback.extract_tb(error.__traceback__)]
    # Dynamo takes its own frames out of a traceback, and then only the exception's type tells.
    places = [*(frame.filename for frame in frames), *(type(error).__module__ for error in chain)]
    compiling = any(map(_COMPILERS.search, places))
    line = culprit(frames)
    return line and f"{'It was compiling for' if compiling else 'It came from'} {line}"


def culprit(frames: Sequence[traceback.FrameSummary]) -> str:
    """The innermost line that is no bystander's."""
    for frame in reversed(frames):
        root, path = _split(Path(frame.filename))
        standard = root == Path(sysconfig.get_path("stdlib"))
        if frame.line and not standard and path.parts[0] not in _BYSTANDERS:
            return f"{path}:{frame.lineno}, in {frame.name}: {frame.line}"
    return ""


def calling_function() -> str:
    """The qualified name of the innermost function on the stack that is no bystander's."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        module = frame.f_globals.get("__name__", "")
        package = module.partition(".")[0]
        if package not in _BYSTANDERS and package not in sys.stdlib_module_names:
            return f"{module}.{frame.f_code.co_qualname}"
    return ""


def _split(file: Path) -> tuple[Path | None, Path]:
    """The folder that it is imported from, and the rest."""
    roots = {*map(Path, sys.path), Path(cgcheck.__file__).parents[1]}
    root = next((parent for parent in file.parents if parent in roots), None)
    return root, file.relative_to(root) if root else file
