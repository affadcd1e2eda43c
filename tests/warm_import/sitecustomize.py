"""Lets the tests' commands share an import of emulated vLLM, though each has its own variables."""

import os
import re
import sys

_IMPORTS_VLLM = r"; (run_emulated\(|main\(\*\('cgcheck\.engine\.entry', True)"

if re.search(_IMPORTS_VLLM, " ".join(sys.orig_argv)):
    from cgcheck.process.import_state import READ_LATER
    from cgcheck.process.kept_import import KEEP

    os.environ[KEEP] = "1"
    READ_LATER |= {"PLANTED_FAULT", "RUN_MARK", "TOLD"}
