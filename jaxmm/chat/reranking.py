"""The turns in which a reranker is asked about a query and a document."""

from jaxmm.chat.messages import Part, text_part
from jaxmm.chat.ordering import Turn
from jaxmm.chat.template import ChatTemplate
from jaxmm.errors import ModelError
from jaxmm.model_files.folder import ModelFolder
from jaxmm.model_files.pooling import Pooling

# Qwen3-VL-Reranker was trained on these words.
_QUESTION = (
    "Judge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".'
)
_INSTRUCTION = "Given a search query, retrieve relevant candidates that answer the query."


def check_reranker(template: ChatTemplate, pooling: Pooling, folder: ModelFolder) -> None:
    if _writes_pairs(template, pooling):
        return
    if folder.read("config.json")["model_type"] != "qwen3_vl":
        raise ModelError(
            f"jaxmm does not know how {folder.name} is asked for a score. Give a --chat-template "
            "that writes messages with the roles query and document."
        )
    template.check(folder.name)


def reranker_turns(turns: list[Turn], template: ChatTemplate, pooling: Pooling) -> list[Turn]:
    """`turns` are any instruction, then the query and the document."""
    *system, query, document = turns
    if _writes_pairs(template, pooling):
        return [*system, {**query, "role": "query"}, {**document, "role": "document"}]
    parts = [
        text_part("<Instruct>: "),
        *(system[0]["content"] if system else [text_part(_INSTRUCTION)]),
        text_part("<Query>:"),
        *query["content"],
        text_part("\n<Document>:"),
        *document["content"],
    ]
    return [
        {"role": "system", "content": [text_part(_QUESTION)]},
        {"role": "user", "content": _joined(parts)},
    ]


def _writes_pairs(template: ChatTemplate, pooling: Pooling) -> bool:
    """A chat's template may write any role, but only the checkpoint can say that this is meant."""
    is_meant = pooling.declares_messages or not template.takes_chats
    return template.takes_pairs and is_meant


def _joined(parts: list[Part]) -> list[Part]:
    """Texts in a row become one, so that nothing is put between them."""
    joined: list[Part] = []
    for part in parts:
        if joined and "text" in part and "text" in joined[-1]:
            part = text_part(joined.pop()["text"] + part["text"])
        joined.append(part)
    return joined
