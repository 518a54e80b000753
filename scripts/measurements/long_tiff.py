"""The time that a batch takes to list and draw a TIFF of 100 pages, and one of 1,000.

python -m scripts.measurements.long_tiff
"""

import tempfile
import time
from pathlib import Path

from PIL import Image, ImageDraw

from jaxmm.batch.files import Documents


def seconds_for(folder, count):
    page = Image.new("1", (850, 1100), 1)
    ImageDraw.Draw(page).multiline_text((40, 40), ("A line of a scanned letter. " * 6 + "\n") * 70)
    path = folder / f"{count}.tif"
    page.save(path, compression="group4", save_all=True, append_images=[page] * (count - 1))
    files = Documents(path, "Read it.", {})
    began = time.perf_counter()
    problems = [files.question(item).problem for item in files.items()]
    assert problems == [None] * count
    return time.perf_counter() - began


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        seconds_for(Path(name), 2)  # which starts the decoder
        short, long = (seconds_for(Path(name), count) for count in (100, 1000))
    print(f"100 pages: {short:.1f} s. 1,000 pages: {long:.1f} s, or {long / short:.1f} times that.")
