"""Gemma 4's marks. Each is a special token."""

CALL_START = "<|tool_call>"
CALL_END = "<tool_call|>"
QUOTE = '<|"|>'
THOUGHT_START = "<|channel>"
THOUGHT_END = "<channel|>"
RESULT_START = "<|tool_response>"
RESULT_END = "<tool_response|>"
TURN_START = "<|turn>"
TURN_END = "<turn|>"

IN_REPLIES = (CALL_START, CALL_END, QUOTE, THOUGHT_START, THOUGHT_END)
ENDS = (TURN_END, RESULT_START)  # after its calls, the model opens the first result
# Calls, results and the model's next words all share one turn, so any mark could forge a part.
ALL = (
    *IN_REPLIES,
    *ENDS,
    *(RESULT_END, TURN_START, "<|tool>", "<tool|>", "<|think|>"),
    *("<|image>", "<image|>", "<|audio>", "<audio|>"),
)
