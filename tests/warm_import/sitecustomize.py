"""Hands a process that would import emulated vLLM to a template that has already done so.

Most of a command's test would go to that import. The template is forked, and the fork takes this
process's descriptors, folder and code. This process stands in for it: each ends with the other.
"""

import os
import re
import sys

_IMPORTS_VLLM = r"; (run_emulated\(|main\(\*\('cgcheck\.engine\.entry', True)"

if "WARM_IMPORT" in os.environ and re.search(_IMPORTS_VLLM, " ".join(sys.orig_argv)):
    from template import run_in_a_fork

    run_in_a_fork()
