"""As make_clip_references.py, for embedders and rerankers. It also needs sentence-transformers.

It writes tests/data/pooling: the files that sentence-transformers saves, and its results.
"""

import shutil
import tempfile
from pathlib import Path

import torch
import transformers
from make_clip_references import QWEN_MARKS, reference_files, resizing_with_pillow
from make_reference import write
from PIL import Image
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.base.modules import Normalize, Transformer
from sentence_transformers.cross_encoder.modules import LogitScore
from sentence_transformers.sentence_transformer.modules import Pooling
from transformers.video_utils import load_video

from tests.pooling_checkpoints import INPUTS, POOLING, QUERY, SENTENCES, VIDEO_SIZE, checkpoint

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
FLOAT32 = {"dtype": torch.float32}
OWN_FILES = "modules.json", "*sentence*.json", "[0-9]_*/config.json"
PROMPTS = {"default": "Represent the user's input.", "query": "Find a page."}
YES, NO = b"yn"
CONTENT = (
    "{% macro content(turn) %}{% for part in turn.content %}{{ part.text if part.type == 'text' "
    "else MARKS[part.type] }}{% endfor %}{% endmacro %}"
).replace("MARKS", repr(QWEN_MARKS))
CHAT_TEMPLATE = CONTENT + (
    "{% for turn in messages %}{{ turn.role }}: "
    "{{ turn.content if turn.content is string else content(turn) }}<end>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
PAIR_TEMPLATE = CONTENT + (
    "{% for role in ('system', 'query', 'document') %}"
    "{% for turn in messages if turn.role == role %}[{{ role }}]{{ content(turn) }}{% endfor %}"
    "{% endfor %}{% if add_generation_prompt %}<end>Relevant?{% endif %}"
)


def tiny_transformer(folder, name, template, **options):
    """With the processors that the other references use."""
    checkpoint(folder, name)
    (folder / "chat_template.jinja").write_text(CHAT_TEMPLATE)
    options["processing_kwargs"] = {"chat_template": {"add_generation_prompt": True, **template}}
    module = Transformer(str(folder), model_kwargs=FLOAT32, **options)
    processor = module.processor
    processor.tokenizer.pad_token = processor.tokenizer.eos_token
    processor.image_processor = transformers.Qwen2VLImageProcessorPil.from_pretrained(folder)
    colours = {key: getattr(processor.image_processor, key) for key in ("image_mean", "image_std")}
    videos = transformers.Qwen3VLVideoProcessor(patch_size=8, **VIDEO_SIZE, **colours)
    processor.video_processor = resizing_with_pillow(videos)
    return module


def opened(given, folder):
    if isinstance(given, str):
        return given
    if "video" in given:
        (folder / "clip.mov").write_bytes(reference_files()["clip.mov"])
        frames, metadata = load_video(str(folder / "clip.mov"), backend="pyav")
        return {"video": {"array": frames, "video_metadata": dict(metadata)}}
    return {**given, "image": Image.open(given["image"]).convert("RGB")}


def keep_files(model, name, folder):
    model.save_pretrained(str(folder / "saved"), create_model_card=False)
    for file in (file for each in OWN_FILES for file in (folder / "saved").glob(each)):
        kept = POOLING / name / file.relative_to(folder / "saved")
        kept.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, kept)


def rounded(values):
    return [round(value, 7) for value in values.reshape(-1).tolist()]


def embedder(name, mode, folder):
    module = tiny_transformer(folder, name, {})
    modules = [module, Pooling(module.get_embedding_dimension(), mode), Normalize()]
    model = SentenceTransformer(modules=modules, prompts=PROMPTS, default_prompt_name="default")
    keep_files(model, name, folder)
    (POOLING / name / "chat_template.jinja").write_text(CHAT_TEMPLATE)
    found = {key: model.encode([opened(given, folder)]) for key, given in INPUTS.items()}
    text = [INPUTS["text"]]
    found["query"] = model.encode(text, prompt_name="query")
    found["short"] = model.encode(text, truncate_dim=16, normalize_embeddings=True)
    found["cut"] = model.encode(text, processing_kwargs={"text": {"max_length": 100}})
    return {key: rounded(value) for key, value in found.items()}


def reranker(folder):
    named = {"chat_template": "reranker"}
    module = tiny_transformer(folder, None, named, transformer_task="any-to-any")
    module.processor.chat_template = {"default": CHAT_TEMPLATE, "reranker": PAIR_TEMPLATE}
    prompts = {"prompts": {"query": "Judge."}, "default_prompt_name": "query"}
    model = CrossEncoder(modules=[module, LogitScore(YES, NO)], **prompts)
    keep_files(model, "reranker", folder)
    (POOLING / "reranker/additional_chat_templates").mkdir(exist_ok=True)
    (POOLING / "reranker/additional_chat_templates/reranker.jinja").write_text(PAIR_TEMPLATE)
    pairs = {key: (QUERY, opened(given, folder)) for key, given in INPUTS.items()}
    pairs["image_query"] = opened(INPUTS["image"], folder), INPUTS["text"]
    clip = pairs.pop("video")[1]["video"]  # whose metadata cannot travel in a pair
    sampling = {"video": {"video_metadata": [clip["video_metadata"]]}}
    score = model.predict([(QUERY, {"video": clip["array"]})], processing_kwargs=sampling).item()
    scores = {key: model.predict([pair]).item() for key, pair in pairs.items()}
    return {**scores, "video": score}, module


def as_qwens_code(module):
    """Qwen3-VL-Reranker's prompt and score, with no files of sentence-transformers."""
    system = (
        "Judge whether the Document meets the requirements based on the Query and the Instruct "
        'provided. Note that the answer can only be "yes" or "no".'
    )
    instruction = "Given a search query, retrieve relevant candidates that answer the query."
    user = f"<Instruct>: {instruction}<Query>:{QUERY}\n<Document>:{QWEN_MARKS['image']}A house."
    image = Image.open(INPUTS["image"]["image"]).convert("RGB")
    text = f"system: {system}<end>user: {user}<end>assistant:"
    logits = module.model(**module.processor(text=text, images=[image], return_tensors="pt")).logits
    return torch.sigmoid(logits[0, -1, YES] - logits[0, -1, NO]).item()


def smollm2(mode, folder):
    plain = {"text": {"method": "forward", "method_output_name": "last_hidden_state"}}
    module = Transformer(
        SMOLLM2, model_kwargs=FLOAT32, modality_config=plain, module_output_name="token_embeddings"
    )
    modules = [module, Pooling(module.get_embedding_dimension(), mode), Normalize()]
    model = SentenceTransformer(modules=modules)
    if mode == "mean":
        keep_files(model, "smollm2-mean", folder)
    return [rounded(model.encode(sentence)) for sentence in SENTENCES]


if __name__ == "__main__":
    shutil.rmtree(POOLING, ignore_errors=True)
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        scratch = Path(scratch)
        scores, transformer = reranker(scratch / "reranker")
        expected = {
            "last": embedder("last", "lasttoken", scratch / "last"),
            "mean": embedder("mean", "mean", scratch / "mean"),
            "reranker": scores,
            "qwens_reranker": as_qwens_code(transformer),
            "smollm2-last": smollm2("lasttoken", scratch / "a"),
            "smollm2-mean": smollm2("mean", scratch / "b"),
        }
    write(POOLING / "expected.json", expected)
