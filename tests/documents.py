"""PDFs written on the spot."""

HELVETICA = "<< /Type /Font /Subtype /Type1 /BaseFont /Helvetica >>"


def pdf_of(texts, points=(420, 595), rotation=0):
    """A page for each text."""
    drawings = []
    for text in texts:
        lines = " ".join(f"({line}) '" for line in text.splitlines())
        drawings.append(f"BT /F 28 Tf 44 TL 30 {points[1] - 20} Td {lines} ET")
    return pdf_drawing(drawings, points, page=f"/Rotate {rotation}")


def pdf_drawing(drawings, points=(420, 595), *, resource=HELVETICA, page="", catalog=""):
    """A page for each drawing, in which the resource is the font or the image /F.

    `page` and `catalog` are more entries for those. All text is in Latin-1.
    """
    kids = " ".join(f"{4 + 2 * number} 0 R" for number in range(len(drawings)))
    objects = [
        f"<< /Type /Catalog /Pages 2 0 R {catalog}>>",
        f"<< /Type /Pages /Kids [{kids}] /Count {len(drawings)} >>",
        resource,
    ]
    kind = "Font" if resource.startswith("<< /Type /Font") else "XObject"
    for drawing in drawings:
        objects.append(
            f"<< /Type /Page /Parent 2 0 R /MediaBox [0 0 {points[0]} {points[1]}] {page} "
            f"/Resources << /{kind} << /F 3 0 R >> >> /Contents {len(objects) + 2} 0 R >>"
        )
        objects.append(stream("", drawing))
    body = "%PDF-1.4\n"
    table = f"xref\n0 {len(objects) + 1}\n0000000000 65535 f \n"
    for number, content in enumerate(objects, 1):
        table += f"{len(body):010} 00000 n \n"
        body += f"{number} 0 obj\n{content}\nendobj\n"
    end = f"trailer\n<< /Size {len(objects) + 1} /Root 1 0 R >>\nstartxref\n{len(body)}\n%%EOF\n"
    return (body + table + end).encode("latin-1")


def stream(entries, content):
    return f"<< {entries}/Length {len(content)} >>\nstream\n{content}\nendstream"


def scan_of(data, size, kind="DCTDecode"):
    """A page that is one RGB image, with this data and filter."""
    width, height = size
    entries = (
        f"/Subtype /Image /Width {width} /Height {height} /ColorSpace /DeviceRGB "
        f"/BitsPerComponent 8 /Filter /{kind} "
    )
    image = stream(entries, data.decode("latin-1"))
    return pdf_drawing([f"{width} 0 0 {height} 0 0 cm /F Do"], size, resource=image)


def in_a_font_not_embedded(text, font, ordering, encoding, mode=0):
    """A page of text in one of Adobe's collections of Chinese, Japanese or Korean characters."""
    resource = (
        f"<< /Type /Font /Subtype /Type0 /BaseFont /{font} /Encoding /{encoding} /DescendantFonts "
        f"[<< /Type /Font /Subtype /CIDFontType0 /BaseFont /{font} /CIDSystemInfo << /Registry "
        f"(Adobe) /Ordering ({ordering}) /Supplement 1 >> /FontDescriptor << /Type /FontDescriptor "
        f"/FontName /{font} /Flags 6 /FontBBox [0 -148 1001 880] /ItalicAngle 0 /Ascent 880 "
        "/Descent -120 /CapHeight 880 /StemV 60 >> >>] >>"
    )
    drawing = f"BT /F 28 Tf {mode} Tr 10 20 Td <{text.encode('utf-16-be').hex()}> Tj ET"
    return pdf_drawing([drawing], (200, 60), resource=resource)
