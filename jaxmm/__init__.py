"""jaxmm: vision-language models on JAX, with memory planned exactly before they serve."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from jaxmm.errors import (
    EngineError,
    JaxmmError,
    KernelError,
    ModelError,
    OverloadedError,
    PlanError,
    RequestError,
    SettingsError,
)
from jaxmm.options.lora import LoRARequest
from jaxmm.params import PoolingParams, RawPrompt, SamplingParams
from jaxmm.reply import Embedding, Reply, Score, TokenLogprob, ToolCall

if TYPE_CHECKING:
    from jaxmm.llm import LLM, AsyncLLM, Plan, plan

__version__ = "0.1.0"  # pyproject.toml reads it from here

__all__ = [
    "LLM",
    "AsyncLLM",
    "Embedding",
    "EngineError",
    "JaxmmError",
    "KernelError",
    "LoRARequest",
    "ModelError",
    "OverloadedError",
    "Plan",
    "PlanError",
    "PoolingParams",
    "RawPrompt",
    "Reply",
    "RequestError",
    "SamplingParams",
    "Score",
    "SettingsError",
    "TokenLogprob",
    "ToolCall",
    "plan",
]


def __getattr__(name: str) -> Any:
    # The names of jaxmm.llm are imported on first use, because JAX takes seconds to import.
    if name in __all__:
        return getattr(import_module("jaxmm.llm"), name)
    raise AttributeError(f"module 'jaxmm' has no attribute {name!r}")
