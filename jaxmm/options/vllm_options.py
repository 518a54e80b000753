"""The one table of vLLM's options that jaxmm does not have, for command lines and for `LLM`.

An option is accepted if it asks for what jaxmm does anyway, or only tunes vLLM's insides. It is
refused if it would change the results, the devices, the memory or who can reach the server.
"""

import logging
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from jaxmm.errors import SettingsError

logger = logging.getLogger("jaxmm")


class Lacking(NamedTuple):
    patterns: str  # names, or glob patterns, with spaces between
    advice: str  # the reason, and what to use
    harmless: tuple[str, ...] = ()  # the values that ask for nothing


_OFF = ("false", "none")
_LACKING = (
    Lacking(
        "pipeline-parallel-size nnodes decode-context-parallel-size prefill-context-parallel-size",
        "jaxmm divides a model only by --tensor-parallel-size, on one machine",
        ("1",),
    ),
    Lacking(
        "node-rank master-addr master-port headless data-parallel-* enable-elastic-ep",
        "jaxmm runs on one machine. Start a server on each, behind a router",
        ("0",),
    ),
    Lacking(
        "distributed-executor-backend", "Ray serves only jaxmm batch. Leave it out", ("mp", "uni")
    ),
    Lacking("device-ids device", "choose cards with CUDA_VISIBLE_DEVICES", ("auto", "cuda")),
    Lacking(
        "cpu-offload-* offload-* kv-offloading-*",
        "nothing is offloaded. Use --quantization, --kv-cache-dtype fp8 or more cards",
        ("0", "0.0"),
    ),
    Lacking("num-gpu-blocks-override", "use --kv-cache-memory-bytes"),
    Lacking("kv-cache-dtype-skip-layers", "--kv-cache-dtype applies to every layer"),
    Lacking("mamba-*cache-dtype", "recurrent state is kept in float32", ("auto", "float32")),
    Lacking("kv-transfer-config kv-events-config ec-*", "caches stay within one server"),
    Lacking("enable-sleep-mode", "memory is held until the server stops"),
    Lacking("default-mm-loras", "a request names its adapter as its model"),
    Lacking("lora-dtype", "adapters have the type of --dtype", ("auto",)),
    Lacking("lora-extra-vocab-size lora-target-modules", "an adapter applies to all its layers"),
    Lacking("spec-* speculative-model num-speculative-tokens", "use --speculative-config"),
    Lacking(
        "task convert pooler-config",
        "leave it out. The checkpoint's files say how to pool, or else it is by the last token",
        ("auto", "generate"),
    ),
    Lacking(
        "tokenizer tokenizer-revision hf-config-path skip-tokenizer-init",
        "the tokenizer and the config are MODEL's. Put others in its folder",
    ),
    Lacking(
        "tokenizer-mode config-format",
        "only Hugging Face's files are read",
        ("auto", "hf", "slow", "mistral"),  # whose repositories have both kinds of files
    ),
    Lacking("rope-scaling rope-theta disable-sliding-window", "use --hf-overrides"),
    Lacking("quantization-config", "use --quantization fp8 or int4"),
    Lacking("hf-token", "set HF_TOKEN"),
    Lacking("download-dir", "set HF_HUB_CACHE"),
    Lacking(
        "generation-config",
        "defaults come from MODEL's generation_config.json. Use --override-generation-config",
        ("auto",),
    ),
    Lacking("default-chat-template-kwargs", "send chat_template_kwargs, or use --chat-template"),
    Lacking("logprobs-mode", "they are those of the raw logits", ("raw_logprobs",)),
    Lacking("max-logprobs", "a request may ask for 20", tuple(map(str, range(21)))),
    Lacking("max-num-queued-reqs", "use --max-queued-requests"),
    Lacking("video-pruning-*", "use --max-video-tokens", ("0", "0.0")),
    Lacking("enable-prompt-embeds enable-mm-embeds", "send text and media, not embeddings"),
    Lacking("return-tokens-as-token-ids tokens-only", "use /tokenize"),
    Lacking("response-role", "replies are the assistant's", ("assistant",)),
    Lacking(
        "logits-processors *-plugin middleware scheduler-cls worker-*cls tool-server",
        "jaxmm runs no plug-ins",
    ),
    Lacking("ssl-* enable-ssl-refresh uds root-path grpc-port", "put a proxy in front for that"),
    Lacking("allow-credentials allowed-methods allowed-headers", "only --allowed-origins is set"),
    Lacking("otlp-traces-endpoint", "only jaxmm serve sends traces"),
)
_ACCEPTED = """
    additional-config all2all-backend api-server-count attention-backend attention-config block-size
    chat-template-content-format code-revision collect-detailed-traces compilation-config
    cudagraph-* cuda-graph-sizes
    disable-cascade-attn disable-chunked-mm-input disable-custom-all-reduce disable-fastapi-docs
    disable-hybrid-kv-cache-manager disable-log-* disable-mm-preprocessor-cache
    disable-uvicorn-access-log enable-auto-tool-choice enable-chunked-prefill enable-dbo enable-eplb
    enable-expert-parallel enable-flashinfer-autotune enable-log-* enable-prompt-tokens-details
    enable-reasoning enable-request-id-headers enable-tokenizer-info-endpoint encoder-cache-size
    enforce-eager eplb-config exclude-tools-when-tool-choice-none gdn-prefill-backend
    guided-decoding-backend interleave-mm-strings kernel-config linear-backend
    long-prefill-token-threshold mamba-backend mamba-block-size mamba-cache-mode
    max-cudagraph-capture-size max-log-len max-parallel-loading-workers max-seq-len-to-capture
    mm-encoder-attn-backend mm-encoder-tp-mode mm-processor-cache-* mm-shm-cache-* model-impl
    model-loader-extra-config moe-backend num-scheduler-steps optimization-level performance-mode
    prefix-caching-hash-algo reasoning-parser renderer-num-workers safetensors-* skip-mm-profiling
    stream-interval structured-outputs-config swap-space tool-call-parser trust-remote-code
    enable-tower-connector-lora fully-sharded-loras max-cpu-loras specialize-active-lora
    trust-request-mm-kwargs use-tqdm-on-load
"""
# Those that take no value on a command line.
_SWITCHES = """
    enable-* disable-* skip-* trust-* use-* exclude-* return-* allow-credentials enforce-eager
    fully-sharded-loras specialize-active-lora headless interleave-mm-strings tokens-only
    data-parallel-*-lb
"""
SHORT_FLAGS = {
    "-ac": "attention-config",
    "-cc": "compilation-config",
    "-dcp": "decode-context-parallel-size",
    "-ep": "enable-expert-parallel",
    "-n": "nnodes",
    "-O": "optimization-level",
    "-pp": "pipeline-parallel-size",
    "-r": "node-rank",
}
SEVERAL_VALUES = ("cudagraph-capture-sizes", "cuda-graph-sizes", "middleware")
DTYPES = {"half": "float16", "float": "float32"}
# The ways for vLLM to read the same weights. Mistral's repositories hold them in both layouts.
PLAIN_LOAD_FORMATS = (
    "safetensors",
    "hf",
    "fastsafetensors",
    "runai_streamer",
    "instanttensor",
    "mistral",
)


def is_known(name: str) -> bool:
    """`name` is like `enforce-eager`."""
    return _matches(name, _ACCEPTED) or any(_matches(name, each.patterns) for each in _LACKING)


def is_switch(name: str) -> bool:
    return _matches(name, _SWITCHES)


def asks_to_pool(name: str, value: Any) -> bool:
    """Whether an option is one of vLLM's other ways to say --runner pooling."""
    return name in ("task", "convert") and value in ("embed", "embedding", "score")


def accept(given: Mapping[str, Any], other_refusals: Sequence[str] = ()) -> None:
    """Gives notice of known options, or else all the refusals at once.

    No value is shown, since one may be a secret.
    """
    reasons = []
    for name, value in given.items():
        for patterns, advice, harmless in _LACKING:
            if _matches(name, patterns) and str(value).lower() not in (*harmless, *_OFF):
                reasons.append(f"--{name}: {advice}.")
                break
    reasons += other_refusals
    if len(reasons) > 1:
        reasons.insert(0, "These options cannot be honoured:")
    if reasons:
        raise SettingsError("\n  ".join(reasons))
    give_notice(list(given))


def give_notice(names: list[str]) -> None:
    if names:
        flags = ", ".join(f"--{name}" for name in names)
        logger.warning(f"These options of vLLM's are not needed here, and change nothing: {flags}.")


def _matches(name: str, patterns: str) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns.split())
