"""Draws the README's and the tests' media, which are committed as it left them."""

import sys
from pathlib import Path

import av
from PIL import Image, ImageDraw, ImageFont

ROOT = Path(__file__).parents[2]
INVOICES = {"Northwind": "128.50", "Brightside": "74.20", "Oakfield": "960.00"}


def house() -> Image.Image:
    image = Image.new("RGB", (640, 480), "#9fd4f5")
    draw = ImageDraw.Draw(image)
    draw.rectangle((0, 360, 640, 480), "#5aa84b")
    draw.ellipse((510, 30, 600, 120), "#ffd92e")
    draw.rectangle((130, 220, 370, 400), "#d32f2f")
    draw.polygon([(105, 220), (250, 100), (395, 220)], "#4e342e")
    draw.rectangle((225, 305, 275, 400), "#4e342e")
    for left in (152, 298):
        draw.rectangle((left, 250, left + 50, 300), "white", "#4e342e", 3)
        draw.line((left + 25, 250, left + 25, 300), "#4e342e", 3)
        draw.line((left, 275, left + 50, 275), "#4e342e", 3)
    draw.rectangle((488, 300, 512, 400), "#6d4c41")
    draw.ellipse((435, 190, 565, 320), "#2e7d32")
    return image


def sign() -> Image.Image:
    image = Image.new("RGB", (301, 517), "#fff8e1")
    draw = ImageDraw.Draw(image)
    draw.rectangle((20, 20, 280, 496), outline="#1a237e", width=8)
    font = ImageFont.load_default(64)
    draw.multiline_text((150, 258), "OPEN\n9 to 5", "#1a237e", font, "mm", 30, "center")
    return image


def page() -> Image.Image:
    """A heading, a sentence and a table."""
    image = Image.new("L", (512, 720), "white")
    draw = ImageDraw.Draw(image)
    draw.text((50, 50), "Harvest report", "black", ImageFont.load_default(28))
    font = ImageFont.load_default(17)
    draw.text((50, 110), "The orchard gave more fruit than last year.", "black", font)
    for row, cells in enumerate([("Fruit", "Crates"), ("Apples", "120"), ("Pears", "45")]):
        for column, cell in enumerate(cells):
            left, top = 50 + 200 * column, 170 + 36 * row
            draw.rectangle((left, top, left + 200, top + 36), outline="black")
            draw.text((left + 10, top + 8), cell, "black", font)
    return image


def ball(path):
    """Four seconds of a red ball that rolls over grass."""
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", 12, width=320, height=240)
        for number in range(48):
            picture = Image.new("RGB", (320, 240), "skyblue")
            draw = ImageDraw.Draw(picture)
            draw.rectangle((0, 170, 320, 240), "forestgreen")
            left = 10 + 5 * number
            draw.ellipse((left, 120, left + 60, 180), "red")
            container.mux(stream.encode(av.VideoFrame.from_image(picture)))
        container.mux(stream.encode(None))


def invoices(path):
    sys.path.append(str(ROOT))
    from tests.documents import pdf_of

    pages = [
        f"INVOICE\n\nFrom: {company}\nDate: 3 March 2026\n\nTotal: ${total}"
        for company, total in INVOICES.items()
    ]
    path.write_bytes(pdf_of(pages))


if __name__ == "__main__":
    invoices(ROOT / "docs/invoices.pdf")
    ball(ROOT / "docs/ball.mp4")
    house().save(ROOT / "docs/house.png", optimize=True)
    sign().save(ROOT / "tests/data/sign.png", optimize=True)
    page().save(ROOT / "tests/data/page.png", optimize=True)
