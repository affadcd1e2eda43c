"""`cgcheck diagnose --real` on emulated servers that take images or audio."""

from msgspec.structs import replace

from cgcheck.core.limits import Limits
from cgcheck.results.run import read_run
from tests.diagnose.real_runs import LIMITS, command_of
from tests.engines import SETUPS
from tests.media_lines import clip, granite_vision, line_with_images, line_with_model, moss_audio
from tests.processes import call

PADDING_EACH_SOUND = Limits(4, 48, 48, capture_sizes=(4, 40))


def diagnosed(folder, write, setup, graphs, limits=LIMITS):
    setup = replace(SETUPS[setup], limits=limits)
    words, variables = command_of(line_with_model(write, setup, folder / "model", graphs, True))
    status, output = call(words, folder, variables)
    bugs = {bug.name for case in read_run(folder / "out").cases for bug in case.bugs}
    return status, bugs, " ".join(output.split())


def test_a_model_that_takes_images_gets_some(tmp_path):
    setup = replace(SETUPS["tower-compiled"], limits=LIMITS, compiler="none", compilation={})
    words, variables = command_of(line_with_images(setup, tmp_path / "model", "FULL", True))
    status, output = call(words, tmp_path, variables)
    assert status == 0 and "image requests" not in " ".join(output.split()), output
    (log,) = (tmp_path / "out/engine-logs").iterdir()
    assert log.read_text().count('"POST /v1/chat/completions HTTP/1.1" 200') > 2


def test_compiled_code_that_ignores_a_sound_is_found_and_avoided(tmp_path):
    found = diagnosed(tmp_path, moss_audio, "compiled", "FULL_AND_PIECEWISE", PADDING_EACH_SOUND)
    status, bugs, output = found
    assert (status, bugs) == (1, {"moss-audio-deepstack"}), output
    assert "torch.compile is at fault" in output and "This line passes" in output, output


def test_a_pooling_model_gets_images(tmp_path):
    status, bugs, output = diagnosed(tmp_path, clip, "llama", "PIECEWISE")
    assert (status, bugs) == (1, {"clip-image-embeddings"}), output
    assert "The CUDA graph is at fault" in output and "This line passes" in output, output


def test_an_image_that_spoils_later_steps_is_found_and_avoided(tmp_path):
    limits = replace(LIMITS, capture_sizes=(8,))
    status, bugs, output = diagnosed(tmp_path, granite_vision, "llama", "PIECEWISE", limits)
    assert (status, bugs) == (1, {"granite-vision-deepstack"}), output
    assert "The CUDA graph is at fault" in output and "This line passes" in output, output
