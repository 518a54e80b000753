"""A started model, as the library uses it."""

import os
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

from jaxmm.engine.adapters import Adapters
from jaxmm.engine.loop import StepLoop
from jaxmm.engine.stats import Stats
from jaxmm.errors import EngineError, RequestError
from jaxmm.intake.call import Call
from jaxmm.intake.defaults import Defaults
from jaxmm.intake.intake import CallOptions, Intake
from jaxmm.memory.plan import Plan
from jaxmm.model_files.pooling import Pooling
from jaxmm.params import PoolingParams, PromptOptions, SamplingParams

_POOLING_USES = {
    "embed": ("an embedder", "/v1/embeddings, or embed in the library"),
    "score": ("a reranker", "/v1/rerank, or score in the library"),
}


class Engine:
    """`startup.start_engine` makes one."""

    def __init__(
        self,
        plan: Plan,
        pooling: Pooling | None,
        adapters: Adapters,
        defaults: Defaults,
        intake: Intake,
        loop: StepLoop,
    ) -> None:
        self.plan = plan
        self.pooling = pooling
        self.adapters = adapters
        self.defaults = defaults
        self.has_priorities = intake.backlog.has_priorities
        self.image_sizer = intake.image_sizer
        self.tokenizer = intake.tokenizer
        self._intake = intake
        self._loop = loop
        self._process = os.getpid()

    def check_running(self) -> None:
        self.check_process()
        self._loop.check_running()

    def check_process(self) -> None:
        if os.getpid() != self._process:
            raise EngineError(
                "This engine's threads and device stayed in the process from which this one was "
                "forked. Call it from there, or use multiprocessing's spawn method."
            )

    def new_call(
        self,
        prompts: Sequence[Any],
        params: Sequence[SamplingParams | PoolingParams],
        options: CallOptions,
    ) -> Call:
        self.check_running()
        if self.pooling and any(isinstance(each, SamplingParams) for each in params):
            kind, use = _POOLING_USES[self.pooling.task]
            raise RequestError(f"This model is {kind}, and writes no text. Use {use}.")
        return Call(self._intake, self._loop, prompts, params, options, self.plan.max_num_seqs)

    def tokenizing(
        self, prompt: Any, options: PromptOptions
    ) -> AbstractContextManager[Future[list[int]]]:
        self.check_running()
        return self._intake.loop.running(self._intake.tokenize(prompt, options))

    def stats(self) -> Stats:
        return replace(self._loop.stats(), queued_bytes=self._intake.backlog.held)

    def close(self) -> None:
        if os.getpid() != self._process:  # a forked child has no threads to wait for
            return
        self._loop.close()
        self._intake.close()
