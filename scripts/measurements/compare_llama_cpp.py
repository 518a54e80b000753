"""Decodes with jaxmm and with llama.cpp on this machine's CPU, in 16 bits.

    scripts/run python scripts/measurements/compare_llama_cpp.py PATH/TO/llama-batched-bench

It needs the gguf package. llama.cpp gets random weights of the shape of SmolVLM-256M's decoder, and
its best case: its benchmark neither samples nor makes text.
"""

import asyncio
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import gguf
import numpy as np

from jaxmm import AsyncLLM
from jaxmm.bench.load import run_library
from jaxmm.bench.workloads import Session
from jaxmm.options.settings import DEFAULT_MODEL

LAYERS, HIDDEN, INNER, HEADS, KV_HEADS, HEAD, VOCAB = 30, 576, 1536, 9, 3, 64, 49_280
TOKENS = 64
STREAMS = (1, 8)
REPEATS = 5


def write_gguf(path):
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(LAYERS)
    writer.add_context_length(8192)
    writer.add_embedding_length(HIDDEN)
    writer.add_feed_forward_length(INNER)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(KV_HEADS)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_vocab_size(VOCAB)
    writer.add_tokenizer_model("none")

    layer = {
        "attn_norm": (HIDDEN,),
        "attn_q": (HEADS * HEAD, HIDDEN),
        "attn_k": (KV_HEADS * HEAD, HIDDEN),
        "attn_v": (KV_HEADS * HEAD, HIDDEN),
        "attn_output": (HIDDEN, HEADS * HEAD),
        "ffn_norm": (HIDDEN,),
        "ffn_gate": (INNER, HIDDEN),
        "ffn_up": (INNER, HIDDEN),
        "ffn_down": (HIDDEN, INNER),
    }
    shapes = {"token_embd": (VOCAB, HIDDEN), "output_norm": (HIDDEN,), "output": (VOCAB, HIDDEN)}
    for index in range(LAYERS):
        shapes |= {f"blk.{index}.{name}": shape for name, shape in layer.items()}
    rng = np.random.default_rng(0)
    for name, shape in shapes.items():
        dtype = np.float16 if len(shape) == 2 else np.float32
        writer.add_tensor(f"{name}.weight", rng.normal(0, 0.02, shape).astype(dtype))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def their_rate(program, model, streams):
    sizes = ["-c", "2048", "-npp", "16", "-ntg", str(TOKENS), "-npl", str(streams)]
    command = [program, "-m", model, "-t", str(os.cpu_count()), *sizes, "--output-format", "jsonl"]
    output = subprocess.check_output(command, text=True, stderr=subprocess.STDOUT)
    return json.loads(next(line for line in output.splitlines() if "speed_tg" in line))["speed_tg"]


def our_rate(llm, streams):
    """Without the prefill, like theirs."""
    work = [Session([[{"type": "text", "text": f"{n}. A story."}]], TOKENS) for n in range(streams)]
    result = asyncio.run(run_library(llm, work, streams))
    return streams / result["per_token_seconds"]["median"]


def main(program):
    with tempfile.TemporaryDirectory() as folder, AsyncLLM(DEFAULT_MODEL) as llm:
        model = Path(folder, "model.gguf")
        write_gguf(model)
        for streams in STREAMS:
            runs = [
                (our_rate(llm, streams), their_rate(program, model, streams))
                for _ in range(REPEATS)
            ]
            ours, theirs = (statistics.median(rates) for rates in zip(*runs, strict=True))
            print(
                f"{streams} at once: jaxmm {ours:.1f} tokens/s, llama.cpp {theirs:.1f}, "
                f"{ours / theirs:.2f}x"
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
