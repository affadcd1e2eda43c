"""Where prompts have their images."""

import itertools
from random import Random

from hypothesis import strategies as st
from msgspec.structs import replace

from cgcheck.core.limits import Limits
from cgcheck.scenarios.drawing.random_script import draw_script
from cgcheck.scenarios.images import ROWS
from cgcheck.scenarios.scenario import short_form
from cgcheck.scenarios.schedule import schedule
from cgcheck.scenarios.tokens import Tokens
from tests.engines import SETUPS
from tests.seeded import given

IMAGE = 15
SETUP = replace(SETUPS["mrope"], limits=Limits(7, 48, 120, 400, (8,)))


def images(row):
    runs = itertools.groupby(range(len(row)), lambda at: row[at] == IMAGE)
    return [list(run) for is_image, run in runs if is_image]


@given(st.integers(0, 1 << 30))
def test_each_image_is_a_whole_grid_within_one_prompt_chunk(seed):
    if not (scenario := draw_script(Random(seed), SETUP, [16], 12).scenario()):
        return
    tokens = Tokens(scenario, IMAGE + 1, SETUP)
    for query in (q for each in schedule(scenario, SETUP.limits) for q in each.step.queries):
        for image in images(tokens.through(query)):
            if image[-1] >= query.start:
                assert not query.decode and query.start < image[0] < image[-1] < query.end - 1
                assert len(image) % ROWS == 0 and image[0] // 48 == image[-1] // 48
    for share in scenario.shares:
        assert tokens.of[share.request][: share.tokens] == tokens.of[share.source][: share.tokens]


def test_a_batch_mixes_prompts_with_two_images_one_and_none():
    tokens = Tokens(short_form(None, ["q20_q4_q20_q3"]), IMAGE + 1, SETUP)
    assert [len(images(row)) for row in tokens.of.values()] == [2, 1, 0, 0]
