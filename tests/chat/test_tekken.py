"""Mistral Small's tokenizer.json has another model's rule for splitting words."""

import json

import pytest
from tokenizers import Regex, models, pre_tokenizers
from tokenizers import Tokenizer as Backend

from jaxmm.chat.tokenizer import Tokenizer
from jaxmm.media.processors import Processors
from jaxmm.model_files.folder import ModelFolder


@pytest.mark.parametrize(
    ("decoder", "words"), [("mistral", ["camel", "Case"]), ("qwen3", ["camelCase"])]
)
def test_only_mistrals_own_decoder_gets_tekkens_words(tmp_path, decoder, words):
    backend = Backend(models.BPE({f"t{number}": number for number in range(100_001)}, []))
    rule = pre_tokenizers.Split(Regex(r"\p{L}+"), "isolated")
    backend.pre_tokenizer = pre_tokenizers.Sequence([rule])
    backend.save(str(tmp_path / "tokenizer.json"))
    config = {"model_type": "mistral3", "text_config": {"model_type": decoder}}
    (tmp_path / "config.json").write_text(json.dumps({**config, "transformers_version": "4.50.0"}))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": "{{ messages }}"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    loaded = Tokenizer.load(ModelFolder(tmp_path), Processors()).backend
    assert [word for word, _ in loaded.pre_tokenizer.pre_tokenize_str("camelCase")] == words
