"""The recorder on an engine that cgcheck does not drive."""

import sys
from pathlib import Path

import msgspec

from cgcheck.checks.pointers import moved_pointers
from cgcheck.core.evidence import StepEvidence
from cgcheck.engine.models.folders import model_folder
from tests.engines import SETUPS
from tests.processes import call, environment


def generate(folder, how):
    script, model = Path(__file__).with_name("plain_llm.py"), model_folder(SETUPS["llama"].model)
    status, output = call(
        [sys.executable, script, model, how], folder, environment("cloned-seq-lens")
    )
    assert status == 0, output
    seen = (folder / "seen.json").read_bytes()
    return msgspec.json.decode(seen, type=tuple[list[int], list[StepEvidence]])


def test_it_sees_modes_and_a_moved_tensor_and_changes_no_token(tmp_path):
    tokens, steps = generate(tmp_path, "observed")
    seen = [(step.step.text, step.replayed, step.padded) for step in steps]
    assert seen == [("q3", (), False), ("q1s4", ("full",), True), ("q1s5", ("full",), True)]
    (finding,) = moved_pointers(steps[-1])
    assert finding.field.startswith("seq_lens of ")
    assert tokens == generate(tmp_path, "alone")[0]
