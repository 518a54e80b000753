"""As make_reference.py: greedy tokens for a page of a document, and under bans on n-grams.

It writes granite-docling.json and tiny-idefics3/ngrams.json, under tests/data.
"""

import torch
import transformers
from make_reference import DATA, conversation, write

GRANITE_DOCLING = "ibm-granite/granite-docling-258M"
TINY = DATA / "tiny-idefics3"
PROMPT = list(b"user: a%a%a%aa aaa%%% aeea%e aae. assistant:")
BIAS = {"37": 6, "97": 6, "101": 6}  # towards the prompt's letters, so that the model loops
BANS = {
    "none": {},
    "1": {"no_repeat_ngram_size": 1},
    "3": {"no_repeat_ngram_size": 3},
    "12": {"no_repeat_ngram_size": 12},
    "output": {"vllm_xargs": {"no_repeat_ngram_size": 3}},
    "window": {"vllm_xargs": {"ngram_size": 3, "window_size": 9}},
    "whitelist": {"vllm_xargs": {"ngram_size": 3, "window_size": 9, "whitelist_token_ids": [101]}},
}


def load(name):
    return transformers.AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)


class OnOutput(transformers.LogitsProcessor):
    """transformers' own ban, shown only the tokens that `vllm_xargs` looks at."""

    def __init__(self, xargs):
        size = xargs.get("ngram_size") or xargs["no_repeat_ngram_size"]
        self._ban = transformers.NoRepeatNGramLogitsProcessor(size)
        self._window = xargs.get("window_size", 10**6)
        self._whitelist = xargs.get("whitelist_token_ids", [])

    def __call__(self, ids, scores):
        banned = self._ban(ids[:, len(PROMPT) :][:, -self._window :], scores.clone())
        banned[:, self._whitelist] = scores[:, self._whitelist]
        return banned


def under_ban(model, options):
    xargs = options.get("vllm_xargs")
    ids = model.generate(
        input_ids=torch.tensor([PROMPT]),
        max_new_tokens=80,
        do_sample=False,
        eos_token_id=[],
        sequence_bias=[[[int(token)], float(bias)] for token, bias in BIAS.items()],
        no_repeat_ngram_size=options.get("no_repeat_ngram_size", 0),
        logits_processor=[OnOutput(xargs)] if xargs else [],
    )
    tokens = ids[0, len(PROMPT) :].tolist()
    return {"options": {**options, "logit_bias": BIAS}, "prompt_ids": PROMPT, "token_ids": tokens}


def converted_page():
    """The whole reply, up to its end token."""
    processor = transformers.AutoProcessor.from_pretrained(GRANITE_DOCLING)
    images = transformers.Idefics3ImageProcessorPil.from_pretrained(GRANITE_DOCLING)
    processor.image_processor = images
    settings = {"size": {"longest_edge": 2048}}
    messages, pages = conversation(["tests/data/page.png", "Convert this page to docling."])
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    inputs = processor(text=text, images=pages, return_tensors="pt", **settings)
    output = load(GRANITE_DOCLING).generate(
        **inputs,
        max_new_tokens=300,
        do_sample=False,
        use_cache=True,
        output_logits=True,
        return_dict_in_generate=True,
    )
    tokens = output.sequences[0, inputs["input_ids"].shape[1] :]
    logprobs = torch.cat(output.logits).log_softmax(-1)[range(len(tokens)), tokens]
    return {
        "messages": messages,
        "mm_processor_kwargs": settings,
        "prompt_ids": inputs["input_ids"][0].tolist(),
        "token_ids": tokens.tolist(),
        "logprobs": [round(value, 6) for value in logprobs.tolist()],
        "text": processor.decode(tokens),
    }


if __name__ == "__main__":
    tiny = load(TINY)
    write(TINY / "ngrams.json", {name: under_ban(tiny, ban) for name, ban in BANS.items()})
    write(DATA / "granite-docling.json", {"page": converted_page()})
