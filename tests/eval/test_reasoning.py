"""Chat answers lose their reasoning, for families whose templates show where it ends."""

import pytest
from lm_eval.api.instance import Instance

from fp8spec.eval.jobs import Encoder
from fp8spec.structured.reasoning import FINAL
from tests.helpers.replies import FAMILIES, with_special_tags


@pytest.mark.parametrize("name", ["openai", "gemma4", "glm45"])
def test_only_the_answer_of_a_chat_is_scored(target, tmp_path, name):
    tokenizer, family = with_special_tags(target, tmp_path), FAMILIES[name]
    tokenizer.hf.chat_template = "{{ enable_thinking }}" + family.template
    encoder = Encoder(tokenizer, 4096, enable_thinking=True if name == "gemma4" else None)

    def job(encoder, context):
        return encoder.encode(Instance("generate_until", {}, (context, {"until": ["m"]}), 0), (0,)).jobs[0]

    chat = job(encoder, encoder.chat([{"role": "user", "content": "Hi"}]))
    reply = tokenizer.encode(family.thought + (FINAL if name == "openai" else "") + "42 m")
    assert chat.answer(chat.text(reply, tokenizer)) == "42 "
    assert job(Encoder(tokenizer, 4096), "Plain text").think_end is None
