"""Prefills under the chat templates that models were published with."""

import pytest

from megarl.chat.tokenizer import ChatTokenizer
from megarl.config.schema.data import DataConfig
from megarl.rollout.agents.prefill import append_prefill
from tests.support.published_templates import TEMPLATES, conversation


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_prefill_gives_the_text_that_transformers_would_continue(name, tmp_path):
    chat = ChatTokenizer(TEMPLATES[name].save_tokenizer(tmp_path), DataConfig())
    *history, prefill = conversation("no_call", seed=0)
    before, ids = append_prefill(chat, chat.encode_prompt(history, ""), prefill, {})
    expected = chat.tokenizer.apply_chat_template(
        [*history, prefill], continue_final_message=True, tokenize=False
    )
    assert chat.decode(before + ids, special=True) == expected
    assert chat.decode(ids).endswith(prefill["content"])
