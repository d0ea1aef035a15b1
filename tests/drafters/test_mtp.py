"""A checkpoint's own MTP layer drafts by default, and as transformers' module does."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from fp8spec import LLM, Fp8SpecError
from fp8spec.kernels.reference import sampling
from fp8spec.layout import Item
from fp8spec.models.checkpoint import Checkpoint
from fp8spec.quantize.pipeline import quantize
from fp8spec.quantize.recipe import Recipe
from tests.helpers import published, tiny
from tests.helpers.drafts import watch_drafts
from tests.helpers.support import generate

PROMPT = [(5 * i * i + 3) % 250 for i in range(37)]
HOT = dict(temperature=4.0, seed=3, max_tokens=24)  # the shared noise has some drafts of a random layer accepted


@pytest.fixture(scope="module")
def glm(tmp_path_factory):
    return published.write_family(tmp_path_factory.mktemp("glm"), "glm4_moe")


def oracle(target, layer, known, drafts):
    """The logits of each draft after the known tokens, with no cache."""
    states, tokens = target.model(torch.tensor([known[:-1]])).last_hidden_state, known[1:]
    for draft in drafts:
        positions = torch.arange(len(tokens))[None]
        mask = torch.full((1, 1, len(tokens), len(tokens)), -torch.inf).triu(1)
        embedded, rotary = target.model.embed_tokens(torch.tensor([tokens])), target.model.rotary_emb(states, positions)
        newest = layer(embedded, states, rotary, mask, positions, None)[:, -1:]
        yield target.lm_head(newest)[0, 0]
        states, tokens = torch.cat([states, newest], 1), [*tokens, draft]


@pytest.mark.slow
@pytest.mark.parametrize("family", published.WITH_MTP)
def test_each_drafts_logits_are_those_of_transformers_module(tmp_path, monkeypatch, family):
    model, seen, pick = published.write_family(tmp_path, family), [], sampling.pick

    def watched(logits, index, state, batch):
        if batch.draft:
            seen.append((int(batch.samples.table[index, Item.POSITION]), logits.clone()))
        return pick(logits, index, state, batch)

    monkeypatch.setattr(sampling, "pick", watched)
    llm = LLM(model, dtype="float32", spec_tokens=3, max_num_batched_tokens=16)
    target = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).requires_grad_(False)
    layer, rows = published.mtp_layer(model), watch_drafts(llm)
    for _ in range(2):  # the second time, any prefix cache gives the layer's KV too
        text = PROMPT + list(generate(llm, PROMPT, **HOT)[0].token_ids)
        for row in rows:
            for index, expected in enumerate(oracle(target, layer, text[: row.anchor + 1], row.drafts)):
                position, found = seen.pop(0)
                assert position == row.anchor + index
                torch.testing.assert_close(found, expected, atol=2e-4, rtol=0)
        assert not seen and max(len(row.drafts) for row in rows) == 3
        rows.clear()
    stats = llm.engine.stats
    assert 0 < stats.accepted_tokens < stats.draft_tokens
    assert bool(stats.prefix_cache_hits) != family.startswith("qwen")


def test_it_is_the_default_and_gives_way_to_what_is_asked_for(glm, target):
    assert LLM(glm).engine.setup.methods == ["mtp", "suffix"]
    for method in ("mtp", "glm4_moe_mtp"):
        assert LLM(glm, speculative_config=dict(method=method, num_speculative_tokens=1)).engine.setup.methods == [
            "mtp"
        ]
    assert LLM(glm, spec_method="ngram").engine.setup.methods == ["ngram"]
    assert LLM(glm, spec_model=target).engine.setup.method == "draft_model"
    assert LLM(target, spec_model=glm).engine.setup.method == "draft_model"
    with pytest.raises(Fp8SpecError, match="has no MTP layer"):
        LLM(target, spec_method="mtp")


def test_a_layer_that_the_config_declares_and_the_checkpoint_lacks_is_left_out(tmp_path):
    model = tiny.write_model(tmp_path, **tiny.family("glm4_moe"))
    assert json.loads(Path(model, "config.json").read_text()).get("num_nextn_predict_layers", 1) == 1
    assert LLM(model).engine.setup.methods == ["suffix"]


def test_a_damaged_layer_is_named_and_does_not_keep_the_target_from_running_alone(glm, tmp_path):
    model = tiny.edit_weights(shutil.copytree(glm, tmp_path / "m"), lambda all: all.pop("model.layers.2.hnorm.weight"))
    with pytest.raises(Fp8SpecError, match=r"lacks the tensor model\.layers\.2\.hnorm\.weight"):
        LLM(model)
    assert generate(LLM(model, spec_method="none"), PROMPT) == generate(LLM(glm), PROMPT)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "deepseek_v3"])
def test_quantize_carries_it_over(tmp_path, family):
    source, out = Path(published.write_family(tmp_path / "source", family)), tmp_path / "out"
    quantize(str(source), out, Recipe.read(None, samples=2, length=32))
    before, after = Checkpoint(source), Checkpoint(out)
    names = [name for name in before.files if name.startswith(("mtp.", "model.layers.2."))]
    assert names and all(after.read(name).equal(before.read(name)) for name in names)
    plain = generate(LLM(out, spec_method="none"), PROMPT, **HOT)
    # Another tool may not list the layer among those that it left alone.
    published.edit_config(out, lambda config: config["quantization_config"].update(exclude=["lm_head"]))
    for asked, rounded in (("auto", False), ("fp8", True)):
        llm = LLM(out, speculative_config=dict(num_speculative_tokens=2, quantization=asked))
        assert llm.engine.runner.step.drafter.model.layers[0].feed_forward.down.format.fp8 == rounded
        assert generate(llm, PROMPT, **HOT) == plain and llm.engine.stats.accepted_tokens
