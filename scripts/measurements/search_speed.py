"""Measures SmolLM2-135M as an embedder and as a reranker, with its real weights.

Usage: scripts/run python -m scripts.measurements.search_speed PART [--python PYTHON]

  start   a server's cold start, beside that of the same model for chat
  embed   texts a second. With --python, which has sentence-transformers, that library's instead.
  rerank  the tokens that 100 documents under one long query cost
"""

import argparse
import random
import subprocess
import tempfile
import time

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WORDS = "the harbour office counted copper pipes and oak planks before a long frost came by rail"
TEXTS = 64
PAIR_TEMPLATE = (
    "{% for turn in messages if turn.role != 'user' %}{{ turn.role }}: {{ turn.content }}\n"
    "{% endfor %}Relevant?"
)


def text(words, seed):
    return " ".join(random.Random(seed).choices(WORDS.split(), k=words))


def time_embedding(embed):
    """Each of three rounds has new texts of 20 to 300 words, so no cache helps."""
    rates = []
    for first in range(0, 3 * TEXTS, TEXTS):
        texts = [text(20 + 280 * n // TEXTS, first + n) for n in range(TEXTS)]
        random.Random(0).shuffle(texts)
        began = time.perf_counter()
        embed(texts)
        rates.append(TEXTS / (time.perf_counter() - began))
    print(f"{sorted(rates)[1]:.2f} texts a second, the median of three rounds")


def embed_with_sentence_transformers():
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.base.modules import Transformer
    from sentence_transformers.sentence_transformer.modules import Pooling

    plain = {"text": {"method": "forward", "method_output_name": "last_hidden_state"}}
    module = Transformer(
        MODEL,
        model_kwargs={"dtype": "float32"},
        modality_config=plain,
        module_output_name="token_embeddings",
    )
    model = SentenceTransformer(modules=[module, Pooling(576, "lasttoken")])
    time_embedding(lambda texts: model.encode(texts, batch_size=8, normalize_embeddings=True))


def embed():
    from jaxmm import LLM

    with LLM(MODEL, runner="pooling", dtype="float32") as llm:
        time_embedding(llm.embed)


def rerank():
    from jaxmm import LLM

    overrides = {"classifier_from_token": ["no", "yes"]}
    with LLM(MODEL, hf_overrides=overrides, chat_template=PAIR_TEMPLATE) as llm:
        tokenizer = llm.get_tokenizer()

        def of_tokens(count, seed):
            return tokenizer.decode(tokenizer.encode(text(count, seed))[:count])

        llm.score(of_tokens(2000, -1), [of_tokens(500, seed) for seed in range(2, 102)])
        own = 2000 + 100 * 500
        print(f"{llm.stats.tokens:,} tokens computed, {llm.stats.tokens / own:.3f}x their own")


def start():
    from scripts.measurements.startup_times import ROOT, run

    for runner in "generate", "pooling":
        with tempfile.TemporaryDirectory() as cache:
            print(runner, run(ROOT, ["serve", MODEL, "--port=0", f"--runner={runner}"], cache))


if __name__ == "__main__":
    parts = {
        each.__name__: each for each in (start, embed, rerank, embed_with_sentence_transformers)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--python")
    given = parser.parse_args()
    if given.python:
        subprocess.run([given.python, __file__, "embed_with_sentence_transformers"], check=True)
    else:
        parts[given.part]()
