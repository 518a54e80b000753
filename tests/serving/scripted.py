"""`jaxmm`, with a model that says what it is told to. A random one could never call a tool.

The script is in a request's chat_template_kwargs. Where it ends, the model goes on by itself.
A client that cannot send those puts one for each turn in its question, as <scripts>[...]</scripts>.
"""

import json
import re
import sys
import time

import numpy as np

from jaxmm.cli import main
from jaxmm.intake.job_builder import JobBuilder
from jaxmm_serving.replicas import supervisor

real_build = JobBuilder.build


def follow(job, tokens, pause):
    real_banned, job.restricted = job.banned, True

    def banned(vocab):
        time.sleep(pause)
        position = job.request.known - job.request.prompt_length - 1
        if position >= len(tokens):
            return real_banned(vocab)
        bits = np.full(-(-vocab // 32), 2**32 - 1, np.uint32)
        bits[tokens[position] // 32] ^= 1 << tokens[position] % 32
        return bits

    job.banned = banned


def script_in(turns):
    texts = (part.get("text", "") for turn in turns for part in turn["content"])
    found = re.search("<scripts>(.*)</scripts>", "\n".join(texts))
    return json.loads(found[1])[sum(turn["role"] == "assistant" for turn in turns)] if found else ""


def build(builder, conversation, params, options, *others):
    jobs = real_build(builder, conversation, params, options, *others)
    given = options.chat_template_kwargs or {}
    tokens = builder.tokenizer.backend.encode(
        given.get("script") or script_in(conversation.turns)
    ).ids
    for job in jobs:
        follow(job, tokens, given.get("pause", 0))
    return jobs


JobBuilder.build = build
supervisor.PROGRAM = sys.orig_argv[1:3]  # so that replicas are scripted too
main()
