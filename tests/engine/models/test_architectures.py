"""A class of vLLM's registry as a model, and the profile that has them all."""

import json

import pytest

from cgcheck.core.errors import BadInput
from cgcheck.core.user_model import ListArchitectures
from cgcheck.planning.matrix import architecture_tables
from cgcheck.planning.user_model import model_of_class, read_model
from cgcheck.process import group
from cgcheck.results.run import read_run
from tests.processes import CGCHECK, call

PROFILE = [*CGCHECK, "run", "--profile=architectures", "-n0"]


@pytest.fixture
def ask(launcher):
    folder, fault = launcher
    fault.write_text("")
    return lambda task: group.ask(folder, task, None)


def test_a_name_is_a_class_unless_a_folder_has_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert read_model("OPTForCausalLM", trusted=False).from_defaults
    (tmp_path / "OPTForCausalLM").mkdir()
    (tmp_path / "OPTForCausalLM/config.json").write_text('{"model_type": "mine"}')
    assert read_model("OPTForCausalLM", trusted=False).config == {"model_type": "mine"}


def test_every_table_is_for_a_class_that_can_be_served_alone(ask):
    names = set(ask(ListArchitectures()))
    assert set(architecture_tables()) <= names and len(names) > 296
    assert not names & {"EagleLlamaForCausalLM", "TransformersForCausalLM"}


def test_a_class_gets_fewer_heads_of_the_same_size_and_keeps_its_reference(ask):
    shrunk = ask(model_of_class("MistralForCausalLM"))
    keys = "num_attention_heads", "num_key_value_heads", "hidden_size", "architectures"
    assert [shrunk.config[key] for key in keys] == [4, 1, 512, ["MistralForCausalLM"]]
    assert "num_attention_heads 32 -> 4" in shrunk.changes and not shrunk.no_reference


def test_widths_that_repeat_the_hidden_size_follow_it(ask):
    config = ask(model_of_class("Lfm2ForCausalLM")).config
    assert config["conv_dim"] == config["block_dim"] == config["hidden_size"] == 256


@pytest.mark.parametrize(
    ("name", "kind"),
    [("BertModel", "encoder_only"), ("WhisperForConditionalGeneration", "encoder_decoder")],
)
def test_a_class_has_the_kind_that_vllm_gives_it(ask, name, kind):
    assert ask(model_of_class(name)).kind.attention == kind


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("LlamaForCasualLM", "Did you mean LlamaForCausalLM"),
        ("MiMoMTPModel", "config of its own"),
        ("CLIPModel", "dual encoder"),
    ],
)
def test_a_name_that_gives_no_config_is_refused_with_the_cause(ask, name, cause):
    with pytest.raises(BadInput, match=cause):
        ask(model_of_class(name))


def test_shrinking_stops_at_its_limit_of_memory(ask, monkeypatch):
    monkeypatch.setattr(group, "_MOST_BYTES_TO_SHRINK", 1)
    with pytest.raises(BadInput, match="shrinking it takes more than 0 GiB of memory"):
        ask(model_of_class("LlamaForCausalLM"))


def test_a_published_model_that_is_refused_is_offered_a_real_run(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "llama", "num_hidden_layers": 501}')
    status, output = call([*CGCHECK, "run", "--model=."], tmp_path)
    assert status == 4 and "the limit is 500. `cgcheck diagnose --real` checks" in output, output


def test_shards_split_the_classes_and_their_merge_counts_them_all(tmp_path):
    both = ["--engine=GPT2LMHeadModel", "--engine=CanaryForConditionalGeneration", "--batch=q1s5"]
    for shard in "01":
        part = ["--shard-id", shard, "--num-shards=2", "--results", shard]
        status, output = call([*PROFILE, *both, *part], tmp_path)
        assert status == 0 and "1 architecture got a verdict" in output, output
    assert call([*CGCHECK, "merge", "-o", "all", "0", "1"], tmp_path)[0] == 0
    cases = read_run(tmp_path / "all").cases
    assert {(case.id.split("/")[1], case.verdict) for case in cases} == {
        ("gpt2lmheadmodel", "pass"),
        ("canaryforconditionalgeneration", "pass"),
    }


def test_encoders_that_transformers_cannot_judge_are_calibrated_on_whole_prompts(tmp_path):
    classes = ["--engine=GteForSequenceClassification", "--engine=BertForTokenClassification"]
    status, output = call([*PROFILE, *classes, "--batch=q5_q2"], tmp_path)
    cases = read_run(tmp_path / "results/latest").cases
    assert status == 0 and ["solo" in case.checks for case in cases] == [True, True], output


def test_a_scale_that_vllm_applies_before_the_head_is_in_the_reference_too(tmp_path):
    config = {"model_type": "minicpm3", "hidden_size": 64, "dim_model_base": 16}
    config |= {"num_attention_heads": 2, "num_key_value_heads": 2, "max_position_embeddings": 16}
    (tmp_path / "config.json").write_text(json.dumps(config))
    status, output = call([*CGCHECK, "run", "--model=.", "--engine=NONE", "--batch=q5"], tmp_path)
    assert status == 0, output
    assert "reference" in read_run(tmp_path / "results/latest").cases[0].checks


def test_a_class_that_was_asked_for_and_cannot_run_is_refused(tmp_path):
    status, output = call([*PROFILE, "--engine=DeepseekV3ForCausalLM"], tmp_path)
    assert status == 4 and "cannot run: vLLM cannot build it here: latent" in output, output
