"""The rows that go into the sampler and come out of it. The host fills and reads them too."""

import numpy as np

from jaxmm.params import MAX_TOP_LOGPROBS

# One row for each request that samples. `row` is its last token's place among the step's tokens.
# `position` counts its output tokens.
SAMPLING = np.dtype(
    [
        ("row", "i4"),
        ("slot", "i4"),
        ("position", "i4"),
        ("temperature", "f4"),
        ("top_p", "f4"),
        ("top_k", "i4"),
        ("min_p", "f4"),
        ("presence_penalty", "f4"),
        ("frequency_penalty", "f4"),
        ("repetition_penalty", "f4"),
        ("top_logprobs", "i4"),
        ("seed_low", "u4"),
        ("seed_high", "u4"),
        ("adjusts", "i4"),  # whether the slot's history and biases are this request's
    ]
)
COLUMNS = {name: index for index, name in enumerate(SAMPLING.names or ())}
NO_SLOT = 2**30  # of a padding row
SCORING_SLOT = NO_SLOT - 1  # of a row that scores a prompt's token: sampled, but kept in no slot
GREEDY_BELOW = 1e-5  # a temperature

# What comes back for each. Entry 0 is the sampled token, which is -1 if the logits were not finite.
SAMPLED = np.dtype([("ids", "i4", 1 + MAX_TOP_LOGPROBS), ("logprobs", "f4", 1 + MAX_TOP_LOGPROBS)])
REJECTED = -2  # in place of the token that would have followed a wrong draft

# A token's count is twice the times that it has been written, plus 1 if the prompt has it.
MAX_COUNT = 2**16 - 1
