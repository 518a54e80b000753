"""A started model, which turns conversations into jobs for its step loop."""

import secrets
from collections.abc import Mapping
from typing import Any

from jaxmm.config import SamplingParams, Settings
from jaxmm.engine.detokenizer import Detokenizer
from jaxmm.engine.request import Request, Sampling
from jaxmm.errors import ModelError, RequestError
from jaxmm.inputs.messages import Messages
from jaxmm.inputs.prompt import PromptBuilder
from jaxmm.inputs.tokenizer import Tokenizer
from jaxmm.runtime.checkpoint import dummy_reader, open_checkpoint
from jaxmm.runtime.loop import Job, StepLoop
from jaxmm.runtime.planner import Planner, open_model
from jaxmm.runtime.startup import start


class Engine:
    def __init__(self, model: Any, settings: Settings) -> None:
        blueprint = open_model(model, settings)
        folder, dummy = blueprint.folder, settings.load_format == "dummy"
        if folder.fetch_tokenizer():
            self._tokenizer = Tokenizer.load(folder, blueprint.rule)
        elif dummy:
            self._tokenizer = Tokenizer.of_bytes(blueprint.rule)
        else:
            raise ModelError(f"{folder.name} has no tokenizer. --load-format dummy needs none.")
        # A local checkpoint's faults show before the wait for compiling. A download waits until
        # the model is known to fit.
        read = dummy_reader(blueprint.dtype) if dummy else None
        if not (read or folder.on_hub):
            read = open_checkpoint(blueprint)
        planner = Planner(blueprint, settings)
        self.plan, runner = start(planner, lambda: read or open_checkpoint(blueprint))

        self._prompts = PromptBuilder(
            self._tokenizer,
            blueprint.rule,
            self.plan.max_model_len,
            self.plan.max_image_tokens,
            planner.workload.processor_kwargs,
            settings.max_images,
        )
        self._generation = folder.read("generation_config.json")
        eos = self._generation.get("eos_token_id")
        self._eos: set[Any] = {
            *(eos if isinstance(eos, list) else [eos]),
            *self._tokenizer.stop_ids,
        }
        self.loop = StepLoop(runner)

    def prepare(
        self,
        messages: Messages,
        params: SamplingParams | None,
        max_image_tokens: int | None,
        mm_processor_kwargs: Mapping[str, Any] | None,
    ) -> Job:
        """All of a request's checks and host work, on the caller's thread."""
        params = SamplingParams() if params is None else params
        if not isinstance(params, SamplingParams):
            raise RequestError(f"params must be a SamplingParams, not {type(params).__name__}.")
        prompt = self._prompts.build(
            messages, params.max_tokens, max_image_tokens, mm_processor_kwargs
        )
        room = self.plan.max_model_len - len(prompt.token_ids)
        max_length = len(prompt.token_ids) + (params.max_tokens or room)
        request = Request(prompt, max_length, self._sampling(params))
        return Job(request, Detokenizer(request, params, self._tokenizer, self._eos))

    def _sampling(self, params: SamplingParams) -> Sampling:
        def option(name: str, default: float) -> Any:
            given = getattr(params, name), self._generation.get(name), default
            return next(value for value in given if value is not None)

        return Sampling(
            temperature=option("temperature", 1.0),
            top_p=option("top_p", 1.0),
            top_k=option("top_k", 0),
            seed=secrets.randbits(64) if params.seed is None else int(params.seed),
            top_logprobs=params.logprobs or 0,
        )
