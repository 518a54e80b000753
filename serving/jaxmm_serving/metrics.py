"""The engine's counters for Prometheus, read only when they are scraped."""

import math
from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily as Counter
from prometheus_client.core import GaugeMetricFamily as Gauge
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from jaxmm.llm import AsyncLLM

# Routers and dashboards read vLLM's names, so those are kept where the meaning is the same.
_METRICS = {
    "running": (Gauge, "vllm:num_requests_running", "Requests that hold KV pages."),
    "waiting": (Gauge, "vllm:num_requests_waiting", "Requests in the queue."),
    "kv_usage": (Gauge, "vllm:kv_cache_usage_perc", "The share of KV pages in use, from 0 to 1."),
    "prompt_tokens": (Counter, "vllm:prompt_tokens", "Prompt tokens, cached ones included."),
    "cached_tokens": (Counter, "vllm:prefix_cache_hits", "Prompt tokens found in the cache."),
    "generated_tokens": (Counter, "vllm:generation_tokens", "Output tokens."),
    "preemptions": (Counter, "vllm:num_preemptions", "Requests stopped for want of pages."),
    "encoded_images": (Counter, "jaxmm_encoded_images", "Images run through the vision tower."),
    "rebuilds": (Counter, "jaxmm_state_rebuilds", "Times that a step ran short of memory."),
    "vision_batch_patches": (Gauge, "jaxmm_vision_batch_patches", "The most in a vision batch."),
}
_PLAN = {
    "peak_bytes": ("jaxmm_peak_planned_bytes", "The planned peak of XLA's buffers."),
    "peak_measured_bytes": ("jaxmm_peak_measured_bytes", "The allocator's peak in warm-up."),
    "reserve_bytes": ("jaxmm_reserve_planned_bytes", "The estimate of all other device memory."),
    "reserve_measured_bytes": ("jaxmm_reserve_measured_bytes", "That memory, after warm-up."),
}


class EngineMetrics(Collector):
    def __init__(self, llm: AsyncLLM, model_name: str) -> None:
        self._llm, self._model_name = llm, model_name

    def collect(self) -> Iterator[Metric]:
        stats = self._llm.stats
        for field, (kind, name, text) in _METRICS.items():
            metric = kind(name, text, labels=["model_name"])
            metric.add_metric([self._model_name], getattr(stats, field))
            yield metric
        for field, (name, text) in _PLAN.items():
            value = getattr(self._llm.plan, field)
            yield Gauge(name, text, value=math.nan if value is None else value)
        yield Counter(
            "jaxmm_compilations_after_ready",
            "XLA compilations in this process since start-up ended. It should stay 0.",
            value=stats.compilations_after_ready,
        )
