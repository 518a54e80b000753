"""Tiny embedders and rerankers, and their inputs. The references are made from the same.

Each is tiny-qwen3-vl under the files of one folder of data/pooling.
"""

import json
import shutil
from pathlib import Path

DATA = Path(__file__).parent / "data"
POOLING = DATA / "pooling"
HOUSE = str(DATA.parents[1] / "docs/house.png")
VIDEO_SIZE = {"size": {"shortest_edge": 1024, "longest_edge": 25600}}
QUERY = "Which of these shows a red house with a door? " * 3
INPUTS = {
    "text": "The sky is blue because air scatters short waves. " * 3,
    "image": {"image": HOUSE},
    "image_and_text": {"image": HOUSE, "text": "A house."},
    "video": {"video": "clip.mov"},
}
SENTENCES = ["Why is the sky blue?", "The harbour office counted the copper pipes. " * 20]


def checkpoint(folder, name=None):
    """As in Qwen3-VL-Embedding, an embedder's tokenizer ends every text with the end token."""
    shutil.copytree(DATA / "tiny-qwen3-vl", folder, dirs_exist_ok=True)
    if name in ("last", "mean"):
        file = folder / "tokenizer.json"
        tokenizer = json.loads(file.read_text())
        text = {"Sequence": {"id": "A", "type_id": 0}}
        tokenizer["post_processor"] = {
            "type": "TemplateProcessing",
            "single": [text, {"SpecialToken": {"id": "<end>", "type_id": 0}}],
            "pair": [text, {"Sequence": {"id": "B", "type_id": 0}}],
            "special_tokens": {"<end>": {"id": "<end>", "ids": [256], "tokens": ["<end>"]}},
        }
        file.write_text(json.dumps(tokenizer))
    if name and (POOLING / name).is_dir():
        shutil.copytree(POOLING / name, folder, dirs_exist_ok=True)
    return folder
