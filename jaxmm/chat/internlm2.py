"""InternLM2's SentencePiece tokenizer, which transformers reads only by running the model's code.

It is rebuilt as a `tokenizers` BPE, since replies and grammars need one.
"""

import re
from typing import TYPE_CHECKING, Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, processors
from tokenizers.pre_tokenizers import Split

if TYPE_CHECKING:
    from jaxmm.model_files.files import Files

_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"


def load_internlm2(files: "Files") -> Any:
    """As transformers' tokenizer. None if the files hold another kind."""
    config = files.read("tokenizer_config.json")
    if "InternLM2" not in config.get("tokenizer_class", "") or not files.has("tokenizer.model"):
        return None
    from sentencepiece.sentencepiece_model_pb2 import ModelProto
    from transformers import PreTrainedTokenizerFast

    proto = ModelProto.FromString((files.path / "tokenizer.model").read_bytes())
    added = {index: text for text, index in files.read("added_tokens.json").items()}
    added |= {int(i): each["content"] for i, each in config.get("added_tokens_decoder", {}).items()}
    backend = _backend(proto, added)
    start = proto.trainer_spec.bos_piece
    if config.get("add_bos_token", True):
        backend.post_processor = processors.TemplateProcessing(
            f"{start} $A", special_tokens=[(start, backend.token_to_id(start))]
        )
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token=start, eos_token=proto.trainer_spec.eos_piece
    )


def _backend(proto: Any, added: dict[int, str]) -> Tokenizer:
    """An added token may take the id of a spare piece, as `<|im_start|>` does."""
    spec = proto.normalizer_spec
    if proto.trainer_spec.model_type != proto.trainer_spec.BPE or spec.remove_extra_whitespaces:
        raise ValueError("tokenizer.model is not a BPE that keeps spaces, as InternLM2's is")
    names = dict(enumerate(piece.piece for piece in proto.pieces)) | added
    vocabulary = {name: index for index, name in names.items()}
    kept = [piece for index, piece in enumerate(proto.pieces) if index not in added]
    scores = {piece.piece: piece.score for piece in kept if piece.type == piece.NORMAL}
    whole = [piece.piece for piece in kept if piece.type == piece.USER_DEFINED]

    # SentencePiece joins whichever two neighbours make the piece with the best score.
    merges = [
        (name[:cut], name[cut:])
        for name in sorted(scores, key=scores.__getitem__, reverse=True)
        for cut in range(1, len(name))
        if name[:cut] in scores and name[cut:] in scores
    ]
    unknown = proto.trainer_spec.unk_piece
    backend = Tokenizer(
        models.BPE(
            vocabulary,
            merges,
            unk_token=unknown,
            fuse_unk=True,
            byte_fallback=True,
            ignore_merges=bool(whole),  # which keeps those in one piece
        )
    )
    steps: list[Any] = (
        [normalizers.Precompiled(spec.precompiled_charsmap)] if spec.precompiled_charsmap else []
    )
    back = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if spec.add_dummy_prefix:
        steps.append(normalizers.Prepend(_SPACE))
        back.append(decoders.Strip(" ", left=1))
    backend.normalizer = normalizers.Sequence([*steps, normalizers.Replace(" ", _SPACE)])
    backend.decoder = decoders.Sequence(back)
    if whole:
        longest_first = sorted(whole, key=len, reverse=True)
        backend.pre_tokenizer = Split(Regex("|".join(map(re.escape, longest_first))), "isolated")
    backend.add_special_tokens([AddedToken(text, normalized=False) for text in added.values()])
    return backend
