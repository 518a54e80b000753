"""Converts generated pages of known text to Markdown, and gives the error rate and the speed.

Usage: scripts/run python -m scripts.measurements.documents [--python PYTHON] [FLAG...]

The flags are those of `jaxmm batch`. With --python, which has PyTorch, transformers
reads the same pixels instead, greedily and in batches of five. Neither time includes the start-up.
The error rate is the edit distance over all pages, divided by their characters, once Markdown's
marks are taken off and white space is made single.
"""

import argparse
import json
import random
import re
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path

MODEL = "ibm-granite/granite-docling-258M"
PAGES = 10
SUBJECTS = "The harbour office,Our northern depot,Each night shift,The repair crew,A local supplier"
VERBS = "inspected,delivered,ordered,returned,counted,replaced,weighed,stored"
GOODS = "copper pipes,oak planks,glass panels,steel cables,paper reels,brass valves,wool bales"
PLACES = "Lisbon,Gdansk,Tromso,Bilbao,Antwerp,Genoa,Riga,Cork,Malmo,Trieste"
ENDINGS = "before the frost,without any delay,after a long dispute,at a lower price,by rail"


class Page:
    """Draws an A4 page from its top, and keeps its text in reading order."""

    def __init__(self, number):
        self.random = random.Random(number)
        self.drawing = []
        self.text = []
        self.y = 780
        self.write(f"Report on {self.pick(GOODS)} in {self.pick(PLACES)}", 60, size=18)
        self.y -= 36
        if number % 2:
            top = self.y
            for x in (60, 310):
                self.y = top
                for _ in range(2):
                    self.paragraph(x, 44)
        else:
            self.paragraph(60, 92)
            self.table()
            self.paragraph(60, 92)

    def pick(self, choices):
        return self.random.choice(choices.split(","))

    def write(self, text, x, size=11):
        self.drawing.append(f"BT /F {size} Tf {x} {self.y} Td ({text}) Tj ET")
        self.text.append(text)

    def paragraph(self, x, columns):
        sentences = [
            f"{self.pick(SUBJECTS)} {self.pick(VERBS)} {self.random.randrange(12, 990)} "
            f"{self.pick(GOODS)} in {self.pick(PLACES)} {self.pick(ENDINGS)}."
            for _ in range(4)
        ]
        for line in textwrap.wrap(" ".join(sentences), columns):
            self.write(line, x)
            self.y -= 14
        self.y -= 16

    def table(self):
        rows = [["Port", "Goods", "Units", "Price"]]
        for _ in range(5):
            units, price = self.random.randrange(5, 5000), self.random.uniform(1, 900)
            rows.append([self.pick(PLACES), self.pick(GOODS), str(units), f"{price:.2f}"])
        for row in rows:
            for column, cell in enumerate(row):
                self.drawing.append(f"0.5 w {60 + 118 * column} {self.y - 7} 118 22 re S")
                self.write(cell, 66 + 118 * column)
            self.y -= 22
        self.y -= 16


def edit_distance(found, expected):
    above = list(range(len(expected) + 1))
    for number, letter in enumerate(found, 1):
        row = [number]
        for at, other in enumerate(expected):
            row.append(min(row[-1] + 1, above[at + 1] + 1, above[at] + (letter != other)))
        above = row
    return above[-1]


def plain(markdown):
    return " ".join(re.sub(r"<!--.*?-->|-{3,}|[#|]", " ", markdown).split())


def with_jaxmm(folder, flags):
    from jaxmm.batch.worker import Worker
    from jaxmm.cli import app

    real_run = Worker.run
    seconds = []

    def timed(*arguments):
        began = time.perf_counter()
        real_run(*arguments)
        seconds.append(time.perf_counter() - began)

    Worker.run = timed
    command = ["batch", MODEL, folder / "in", folder / "out.jsonl", "--markdown", folder / "md"]
    app([*map(str, command), *flags], standalone_mode=False)
    return [path.read_text() for path in sorted(folder.glob("md/*.md"))], sum(seconds)


def with_transformers(folder, python):
    from jaxmm.batch.doctags import to_markdown

    output = subprocess.check_output([python, __file__, "--as-transformers", folder])
    answers, seconds = json.loads(output.splitlines()[-1])
    return list(map(to_markdown, answers)), seconds


def as_transformers(folder):
    import torch
    import transformers
    from PIL import Image

    auto = transformers.AutoModelForImageTextToText
    network = auto.from_pretrained(MODEL, dtype=torch.float32)  # its quickest type on a CPU
    processor = transformers.AutoProcessor.from_pretrained(MODEL, padding_side="left")
    parts = [{"type": "image"}, {"type": "text", "text": "Convert this page to docling."}]
    turns = [{"role": "user", "content": parts}]
    prompt = processor.apply_chat_template(turns, add_generation_prompt=True)
    paths = sorted(folder.glob("in/*.png"))
    answers = []
    began = time.perf_counter()
    for at in range(0, len(paths), 5):
        images = [[Image.open(path)] for path in paths[at : at + 5]]
        inputs = processor(text=[prompt] * len(images), images=images, return_tensors="pt")
        output = network.generate(**inputs, max_new_tokens=2000, do_sample=False, use_cache=True)
        texts = processor.batch_decode(output[:, inputs["input_ids"].shape[1] :])
        answers += [text.partition(processor.tokenizer.eos_token)[0] for text in texts]
    print(json.dumps([answers, time.perf_counter() - began]))


def main(python, flags):
    import pypdfium2

    from tests.documents import pdf_drawing

    pages = [Page(number) for number in range(PAGES)]
    pdf = pypdfium2.PdfDocument(pdf_drawing([" ".join(p.drawing) for p in pages], (595, 842)))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "in").mkdir()
        for number, page in enumerate(pdf):
            page.render(scale=150 / 72).to_pil().save(folder / f"in/{number:02}.png")
        found, seconds = with_transformers(folder, python) if python else with_jaxmm(folder, flags)
    expected = [" ".join(page.text) for page in pages]
    errors = [edit_distance(plain(a), b) for a, b in zip(found, expected, strict=True)]
    characters = sum(map(len, expected))
    print(f"Errors on each page: {errors}", file=sys.stderr)
    print(
        f"{sum(errors) / characters:.2%} of {characters:,} characters wrong, "
        f"{60 * PAGES / seconds:.2f} pages a minute"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python")
    parser.add_argument("--as-transformers", type=Path, help=argparse.SUPPRESS)
    given, others = parser.parse_known_args()
    if given.as_transformers:
        as_transformers(given.as_transformers)
    else:
        main(given.python, others)
