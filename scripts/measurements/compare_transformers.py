"""Runs jaxmm and transformers on the same work, one after the other, on this machine.

Usage: scripts/run python scripts/measurements/compare_transformers.py --python PYTHON
           [MODEL] [--workload NAME]

PYTHON has transformers and PyTorch, and needs no jaxmm. Without --workload it measures one stream,
eight streams and a first token. transformers gets its best case: left-padded batches of the same
size as jaxmm's concurrency, in which every reply has the same length, after a warm-up.
"""

import argparse
import asyncio
import json
import random
import statistics
import subprocess
import tempfile
import time
from pathlib import Path


def run_transformers(python, model, work, concurrency, dummy=False):
    return time_transformers(python, model, [(work, concurrency)], dummy)[0]


def time_transformers(python, model, runs, dummy=False):
    with tempfile.NamedTemporaryFile("w") as file:
        json.dump({"model": str(model), "runs": runs, "dummy": dummy}, file)
        file.flush()
        output = subprocess.check_output([python, __file__, "--as-transformers", file.name])
    return json.loads(output.splitlines()[-1])


def as_transformers(model, runs, dummy):
    import torch
    import transformers

    device, dtype = (
        ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    )
    auto = transformers.AutoModelForImageTextToText
    if dummy:
        with torch.device(device):
            network = auto.from_config(transformers.AutoConfig.from_pretrained(model), dtype=dtype)
        network.generation_config = transformers.GenerationConfig.from_pretrained(model)
        transformers.Qwen2_5_VLProcessor.check_argument_for_proper_class = lambda *_: None
        tokenizer = transformers.AutoTokenizer.from_pretrained(model)
        images = transformers.Qwen2VLImageProcessorPil.from_pretrained(model)
        processor = transformers.Qwen2_5_VLProcessor(
            images, tokenizer, None, tokenizer.chat_template
        )
    else:
        network = auto.from_pretrained(model, dtype=dtype).to(device)
        processor = transformers.AutoProcessor.from_pretrained(model)
    tokenizer = processor.tokenizer
    tokenizer.padding_side, tokenizer.pad_token = "left", tokenizer.pad_token or tokenizer.eos_token
    network.generation_config.pad_token_id = tokenizer.pad_token_id

    def answer(batch):
        histories, pictures, tokens = [[] for _ in batch], [[] for _ in batch], 0
        for turn in zip(*(turns for turns, _ in batch), strict=True):
            settings = {}
            for history, own, parts in zip(histories, pictures, turn, strict=True):
                urls = [part["image_url"] for part in parts if "image_url" in part]
                own += [transformers.image_utils.load_image(url["url"]) for url in urls]
                if any(url.get("detail") == "low" for url in urls):
                    settings = {"size": processor.image_processor.max_image_size}
                content = [part if "text" in part else {"type": "image"} for part in parts]
                history.append({"role": "user", "content": content})
            text = processor.apply_chat_template(histories, add_generation_prompt=True)
            images = pictures if pictures[0] else None
            inputs = processor(
                text=text, images=images, padding=True, return_tensors="pt", **settings
            )
            length = batch[0][1]
            output = network.generate(
                **inputs.to(device), max_new_tokens=length, do_sample=True, eos_token_id=[]
            )
            for history, reply in zip(
                histories, processor.batch_decode(output[:, -length:]), strict=True
            ):
                history.append({"role": "assistant", "content": [{"type": "text", "text": reply}]})
            tokens += length * len(batch)
        return tokens

    results = []
    answer([(runs[0][0][0][0], 2)])
    for work, size in runs:
        began = time.perf_counter()
        tokens = sum(answer(work[at : at + size]) for at in range(0, len(work), size))
        seconds = time.perf_counter() - began
        results.append({"seconds": seconds, "tokens_per_second": tokens / seconds})
    print(json.dumps(results))


def dummy_qwen(folder, real):
    """Configs of Qwen2.5-VL-7B's shape, or of a toy, and a byte tokenizer for both sides."""
    import transformers
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    vocab = {letter: byte for byte, letter in bytes_to_unicode().items()}
    tokenizer = transformers.GPT2Tokenizer(vocab, [], eos_token="<end>", pad_token="<end>")
    marks = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
    tokenizer.add_tokens(marks, special_tokens=True)
    tokenizer.chat_template = (
        "{% for turn in messages %}{% for part in turn.content %}{{ part.get('text', "
        "'<|vision_start|><|image_pad|><|vision_end|>') }}{% endfor %}<end>{% endfor %}"
    )
    tokenizer.save_pretrained(folder)
    transformers.Qwen2VLImageProcessorPil().save_pretrained(folder)
    sampling = {"do_sample": True, "temperature": 0.7, "top_k": 20, "top_p": 0.8}  # Qwen3-VL's
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": 256, **sampling}))

    keys = "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"
    text = dict(zip(keys, (3584, 18944, 28, 28) if real else (128, 64, 1, 1), strict=True))
    text |= {"num_key_value_heads": 4 if real else 1, "vocab_size": 152064 if real else 320}
    text |= {
        "bos_token_id": None,
        "eos_token_id": 256,
        "max_position_embeddings": 32768 if real else 512,
    }
    text["rope_parameters"] = {
        "rope_type": "default",
        "rope_theta": 1e6,
        "mrope_section": [16, 24, 24],
    }
    keys = "hidden_size", "intermediate_size", "depth", "num_heads", "out_hidden_size"
    vision = dict(
        zip(keys, (1280, 3420, 32, 16, 3584) if real else (80, 64, 1, 1, 128), strict=True)
    )
    names = "vision_start_token_id", "vision_end_token_id", "image_token_id", "video_token_id"
    ids = dict(zip(names, tokenizer.convert_tokens_to_ids(marks), strict=True))
    transformers.Qwen2_5_VLConfig(text_config=text, vision_config=vision, **ids).save_pretrained(
        folder
    )
    return folder


def small_cases(repeats):
    """By title, the runs to take a median of. No two prompts share a page or an image."""
    from jaxmm.bench.workloads import Session, photo_part

    def story(number):
        return Session([[{"type": "text", "text": f"{number}. Tell me a long story."}]], 64)

    def look(seed):
        image = photo_part(random.Random(seed), 640, 480)
        image["image_url"]["detail"] = "low"
        return Session([[image, {"type": "text", "text": "What is this?"}]], 1)

    return {
        "One stream of 64 tokens": [([story(i)], 1) for i in range(repeats)],
        "Eight streams": [([story(i) for i in range(8)], 8)] * repeats,
        "First token of a one-tile image": [([look(i)], 1) for i in range(repeats)],
    }


def main(options):
    from jaxmm import AsyncLLM
    from jaxmm.bench.load import run_library
    from jaxmm.bench.workloads import sessions
    from jaxmm.options.settings import DEFAULT_MODEL

    model, cases = options.model or DEFAULT_MODEL, small_cases(options.repeats)
    if options.workload:
        work = sessions(options.workload, options.sessions, 0, options.output_tokens)
        cases = {options.workload: [(work, options.concurrency)]}
    theirs = iter(
        time_transformers(options.python, model, [run for runs in cases.values() for run in runs])
    )
    with AsyncLLM(model) as llm:
        for title, runs in cases.items():
            ours = [asyncio.run(run_library(llm, *run)) for run in runs]
            (our_seconds, our_rate), (their_seconds, their_rate) = (
                [
                    statistics.median(r[key] for r in results)
                    for key in ("seconds", "tokens_per_second")
                ]
                for results in (ours, [next(theirs) for _ in runs])
            )
            print(
                f"{title}: jaxmm {our_seconds:.2f} s ({our_rate:.1f} tokens/s), transformers "
                f"{their_seconds:.2f} s ({their_rate:.1f}), {their_seconds / our_seconds:.2f}x"
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?")
    parser.add_argument("--python", default="python3")
    parser.add_argument("--workload")
    parser.add_argument("--as-transformers", type=Path, help=argparse.SUPPRESS)
    for flag, default in (
        ("repeats", 3),
        ("sessions", 8),
        ("concurrency", 8),
        ("output-tokens", None),
    ):
        parser.add_argument(f"--{flag}", type=int, default=default)
    given = parser.parse_args()
    if given.as_transformers:
        as_transformers(**json.loads(given.as_transformers.read_text()))
    else:
        main(given)
