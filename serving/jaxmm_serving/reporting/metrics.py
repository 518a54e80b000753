"""Prometheus metrics. Routers and dashboards read vLLM's names, so those are kept."""

import math
import time
from collections.abc import Iterator

import prometheus_client as prometheus
from prometheus_client.core import CounterMetricFamily as Counter
from prometheus_client.core import GaugeMetricFamily as Gauge
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from jaxmm.common.units import PAGE
from jaxmm.intake.backlog import Backlog
from jaxmm.llm import AsyncLLM
from jaxmm.reply import Reply
from jaxmm_serving.reporting.histogram import Histogram
from jaxmm_serving.reporting.record import RequestRecord

# Read from `Stats` when they are scraped.
_STATS = {
    "vllm:num_requests_running": (Gauge, "running", "Requests that hold KV pages."),
    "vllm:num_requests_waiting": (Gauge, "waiting", "Requests in the queue."),
    "vllm:kv_cache_usage_perc": (Gauge, "kv_usage", "The share of KV pages in use, from 0 to 1."),
    "vllm:prompt_tokens": (Counter, "prompt_tokens", "Prompt tokens, cached ones included."),
    "vllm:generation_tokens": (Counter, "generated_tokens", "Output tokens."),
    "vllm:num_preemptions": (Counter, "preemptions", "Requests stopped for want of pages."),
    "vllm:prefix_cache_queries": (Counter, "prompt_tokens", "Tokens sought in the prefix cache."),
    "vllm:prefix_cache_hits": (Counter, "cached_tokens", "Tokens found there."),
    "vllm:mm_cache_queries": (Counter, "images", "Images sought in the embedding cache."),
    "vllm:mm_cache_hits": (Counter, "cached_images", "Images found there."),
    "vllm:spec_decode_num_drafts": (Counter, "drafts", "Times that a request had drafts."),
    "vllm:spec_decode_num_draft_tokens": (Counter, "draft_tokens", "Tokens drafted."),
    "vllm:spec_decode_num_accepted_tokens": (Counter, "accepted_tokens", "Those that were right."),
    "jaxmm_queued_bytes": (Gauge, "queued_bytes", "Host memory that prepared requests hold."),
    "jaxmm_encoded_images": (Counter, "encoded_images", "Images run through the vision tower."),
    "jaxmm_state_rebuilds": (Counter, "rebuilds", "Times that a step ran short of memory."),
    "jaxmm_vision_batch_patches": (Gauge, "vision_batch_patches", "The most in a vision batch."),
}
_PLAN = {
    "jaxmm_peak_planned_bytes": ("peak_bytes", "The planned peak of XLA's buffers."),
    "jaxmm_peak_measured_bytes": ("peak_measured_bytes", "The allocator's peak in warm-up."),
    "jaxmm_reserve_planned_bytes": ("reserve_bytes", "The estimate of all other device memory."),
    "jaxmm_reserve_measured_bytes": ("reserve_measured_bytes", "That memory, after warm-up."),
}
_SECONDS = [round(10.0**power * step, 4) for power in range(-3, 3) for step in (1, 2.5, 5, 7.5)]
_TOKENS = [10**power * step for power in range(6) for step in (1, 2, 5)]
_HISTOGRAMS = {
    "time_to_first_token_seconds": "From a request's arrival to its first token.",
    "inter_token_latency_seconds": "Between two tokens of a request.",
    "request_time_per_output_token_seconds": "A request's mean time between tokens.",
    "e2e_request_latency_seconds": "From a request's arrival to its last token.",
    "request_queue_time_seconds": "In the queue.",
    "request_prefill_time_seconds": "From admission to the first token.",
    "request_decode_time_seconds": "From the first token to the last.",
    "request_inference_time_seconds": "From admission to the last token.",
    "request_prompt_tokens": "A request's prompt tokens.",
    "request_generation_tokens": "A request's output tokens.",
}


class _Histograms(Collector):
    def __init__(self, model_name: str) -> None:
        self._labels = {"model_name": model_name}
        self.by_name = {
            name: Histogram(f"vllm:{name}", text, _SECONDS if name.endswith("seconds") else _TOKENS)
            for name, text in _HISTOGRAMS.items()
        }

    def collect(self) -> Iterator[Metric]:
        for histogram in self.by_name.values():
            yield histogram.family(self._labels)


class Metrics(Collector):
    def __init__(self, llm: AsyncLLM, model_name: str, bodies: Backlog, replies: Backlog) -> None:
        self._llm = llm
        self._bodies = bodies
        self._replies = replies
        self._model_name = model_name
        self._histogram_text = b""
        self._written_at = -math.inf
        self._histograms = _Histograms(model_name)
        self._histograms_changed = True  # since they were last written out
        self._finished = {"stop": 0, "length": 0, "repetition": 0}

    def observe(self, histogram: str, value: float, times: int = 1) -> None:
        self._histograms.by_name[histogram].observe(value, times)
        self._histograms_changed = True

    def count_finished(self, finish_reason: str | None) -> None:
        self._finished[finish_reason if finish_reason in self._finished else "stop"] += 1

    def text(self) -> bytes:
        # Histograms are nine tenths of the work, and a router that polls reads only the gauges.
        # So while requests run, they are written once a second at most.
        is_old = time.monotonic() > self._written_at + 1
        if self._histograms_changed and (is_old or self._llm.stats.running == 0):
            self._histogram_text = prometheus.generate_latest(self._histograms)
            self._histograms_changed = False
            self._written_at = time.monotonic()
        return prometheus.generate_latest(self) + self._histogram_text

    def collect(self) -> Iterator[Metric]:
        stats = self._llm.stats
        plan = self._llm.plan
        for name, (kind, field, text) in _STATS.items():
            yield self._labelled(kind, name, text, getattr(stats, field))
        for name, (field, text) in _PLAN.items():
            value = getattr(plan, field)
            yield self._labelled(Gauge, name, text, math.nan if value is None else value)
        text = "Host memory that requests' bodies hold."
        yield self._labelled(Gauge, "jaxmm_body_bytes", text, self._bodies.held)
        text = "Host memory that unsent replies hold."
        yield self._labelled(Gauge, "jaxmm_reply_bytes", text, self._replies.held)
        pool = {"block_size": str(PAGE), "num_gpu_blocks": str(plan.kv_cache_tokens // PAGE)}
        yield self._labelled(Gauge, "vllm:cache_config_info", "The KV pool's size.", 1, **pool)
        ended = Counter(
            "vllm:request_success", "Finished requests.", labels=["model_name", "finished_reason"]
        )
        for reason, count in self._finished.items():
            ended.add_metric([self._model_name, reason], count)
        yield ended
        accepted = Counter(
            "vllm:spec_decode_num_accepted_tokens_per_pos",
            "Right drafts, by their place.",
            labels=["model_name", "position"],
        )
        for position, count in enumerate(stats.accepted_by_position):
            accepted.add_metric([self._model_name, str(position)], count)
        yield accepted
        yield Counter(
            "jaxmm_compilations_after_ready",
            "XLA compilations in this process since start-up ended. It should stay 0.",
            value=stats.compilations_after_ready,
        )

    def _labelled(self, kind: type, name: str, text: str, value: float, **labels: str) -> Metric:
        metric = kind(name, text, labels=["model_name", *labels])
        metric.add_metric([self._model_name, *labels.values()], value)
        return metric


class Observer:
    """Feeds the histograms, and its record, from the pieces of one HTTP request."""

    def __init__(self, metrics: Metrics, record: RequestRecord) -> None:
        self._metrics = metrics
        self._record = record
        self._arrived = record.arrived
        # Both are by choice.
        self._last_token_at: dict[int, float] = {}
        self._tokens: dict[int, int] = {}

    def see(self, pieces: list[Reply]) -> None:
        now = time.monotonic()
        for piece in pieces:
            self._see(piece, now)

    def _see(self, piece: Reply, now: float) -> None:
        observe = self._metrics.observe
        is_text = piece.pooled is None  # an embedding or a score has no tokens to time
        earlier_tokens = self._tokens.get(piece.index, 0)
        tokens = earlier_tokens + len(piece.token_ids)
        if earlier_tokens and piece.token_ids:  # a last piece may have none
            between = (now - self._last_token_at[piece.index]) / len(piece.token_ids)
            observe("inter_token_latency_seconds", between, len(piece.token_ids))
        elif not earlier_tokens and is_text:
            self._record.first_token_at = self._record.first_token_at or now
            observe("time_to_first_token_seconds", now - self._arrived)
        self._last_token_at[piece.index] = now
        self._tokens[piece.index] = tokens

        timing = piece.timing
        if not timing:  # only a choice's last piece has it
            return
        self._record.add_last_piece(piece)
        self._metrics.count_finished(piece.finish_reason)
        if is_text:
            per_token = timing.decode / (tokens - 1) if tokens > 1 else 0
            observe("request_time_per_output_token_seconds", per_token)
        observe("e2e_request_latency_seconds", now - self._arrived)
        observe("request_queue_time_seconds", timing.queued)
        observe("request_prefill_time_seconds", timing.prefill)
        observe("request_decode_time_seconds", timing.decode)
        observe("request_inference_time_seconds", timing.prefill + timing.decode)
        observe("request_prompt_tokens", piece.prompt_tokens)
        observe("request_generation_tokens", tokens)
