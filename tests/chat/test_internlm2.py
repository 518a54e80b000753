"""InternLM2's tokenizer, against SentencePiece itself on a model trained here."""

import io
import json
import random
import re

import pytest
import sentencepiece

from jaxmm.chat.tokenizer import Tokenizer
from jaxmm.media.processors import Processors
from jaxmm.model_files.folder import ModelFolder
from tests.support import ROOT

LINES = (ROOT / "LICENSE").read_text().splitlines() + ["发票总额 是 多少"] * 5
ADDED = {3: "<|im_start|>", 600: "<IMG_CONTEXT>"}  # in a spare piece's place, and past the last


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    folder = tmp_path_factory.mktemp("internlm2")
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(LINES),
        model_writer=model,
        model_type="bpe",
        vocab_size=600,
        byte_fallback=True,
        split_digits=True,
        add_dummy_prefix=False,
        remove_extra_whitespaces=False,
        normalization_rule_name="identity",
        user_defined_symbols=["[UNUSED_TOKEN_0]", "\n\n", "▁▁", "▁▁▁▁"],
        minloglevel=2,
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    (folder / "config.json").write_text('{"model_type": "llama"}')
    config = {
        "tokenizer_class": "InternLM2Tokenizer",
        "added_tokens_decoder": {index: {"content": text} for index, text in ADDED.items()},
        "chat_template": "{{ bos_token }}<|im_start|>{{ messages[0].content }}",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    reference = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    return Tokenizer.load(ModelFolder(folder), Processors()), reference


def test_ids_and_text_are_sentencepieces(both):
    ours, reference = both
    rng = random.Random(0)
    words = [*re.findall(r"\w+|\W", "\n".join(LINES)), "é", "🙂", "   ", "     ", "\n\n\n", "2026"]
    for _ in range(500):
        text = "".join(rng.choices(words, k=rng.randint(1, 12)))
        ids = ours.encode(text, [])
        assert ids == reference.encode(text), text
        assert ours.decode(ids) == text
        assert b"".join(map(ours.token_bytes, ids)) == text.encode()


def test_added_tokens_keep_their_ids(both):
    ours, reference = both
    ids = ours.encode("<|im_start|>the<IMG_CONTEXT> use", [], add_special_tokens=True)
    assert ids == [reference.bos_id(), 3, *reference.encode("the"), 600, *reference.encode(" use")]
    assert reference.eos_id() in ours.stop_ids
