"""Pages of known text: WikiText-2's sentences under headings, with lists and a table of figures."""

import random
import re

import numpy as np
import pypdfium2
from harness import SHARED
from PIL import Image, ImageFilter
from reportlab.lib.pagesizes import A4
from reportlab.lib.styles import getSampleStyleSheet
from reportlab.platypus import ListFlowable, PageBreak, Paragraph, SimpleDocTemplate, Spacer, Table

TOPICS = [
    "Background",
    "Methods",
    "Results",
    "History",
    "Reception",
    "Summary",
    "Sources",
    "Discussion",
    "Overview",
    "Legacy",
]
PLACES = ["Lisbon", "Oslo", "Nairobi", "Lima", "Hanoi", "Perth", "Quito", "Dublin", "Accra", "Sofia", "Tunis", "Osaka"]
SCAN_DPI = 150


def sentences():
    text = "\n".join(path.read_text() for path in sorted((SHARED / "data/kv").glob("*.txt")))
    found = re.findall(r"(?<=\. )[A-Z][A-Za-z0-9 ,]{50,220} \.", text.replace(" @-@ ", " "))
    return list(dict.fromkeys(re.sub(r" ([,.])", r"\1", sentence) for sentence in found))


def write_clean(path, count):
    """Returns each page's text, in reading order."""
    rng, pool, story, texts = random.Random(0), sentences(), [], []
    for number in range(count):
        styles, size = getSampleStyleSheet(), rng.choice([10, 11, 12])
        body, words = styles["BodyText"], []
        body.fontName, body.fontSize, body.leading = rng.choice(["Helvetica", "Times-Roman"]), size, size + 3
        picked = iter(rng.sample(pool, 12))

        def paragraph(text, style=body, words=words):
            words.append(text)
            return Paragraph(text, style)

        for heading in rng.sample(TOPICS, 2):
            story.append(paragraph(heading, styles["Heading1"]))
            story += [paragraph(f"{next(picked)} {next(picked)}") for _ in range(2)]
        if number % 2:
            story.append(ListFlowable([paragraph(next(picked)) for _ in range(3)], bulletType="bullet"))
        cells = [["City", "Year", "Visitors", "Share"]]
        for place in rng.sample(PLACES, 5):
            share = "" if rng.random() < 0.25 else f"{rng.uniform(1, 99):.1f}"
            cells.append([place, str(rng.randint(1950, 2020)), f"{rng.randint(1000, 99999):,}", share])
        words += [cell for row in cells for cell in row]
        story += [Spacer(1, 18), Table(cells, 90, style=[("GRID", (0, 0), (-1, -1), 0.5, "black")]), PageBreak()]
        texts.append(" ".join(" ".join(words).split()))
    SimpleDocTemplate(str(path), pagesize=A4, invariant=True).build(story)
    assert len(pypdfium2.PdfDocument(path)) == count
    return texts


def write_scanned(clean, path):
    """Each page as a grey JPEG: turned by up to 2 degrees, a little blurred, on noisy paper."""
    rng, scans = np.random.default_rng(0), []
    for page in pypdfium2.PdfDocument(clean):
        image = page.render(scale=SCAN_DPI / 72).to_pil().convert("L")
        image = image.rotate(rng.uniform(0.5, 2) * rng.choice([-1, 1]), Image.Resampling.BICUBIC, fillcolor=255)
        values = np.asarray(image.filter(ImageFilter.GaussianBlur(0.5))) * 0.88 + 15
        scans.append(Image.fromarray((values + rng.normal(0, 5, values.shape)).clip(0, 255).astype(np.uint8)))
    scans[0].save(path, save_all=True, append_images=scans[1:], resolution=SCAN_DPI, quality=75)


def plain(markdown):
    """The text without Markdown's marks, on one line."""
    return " ".join(re.sub(r"(?m)<!--.*?-->|^#+ |^ *- (· )?|\|[-:| ]+\|$|\|", " ", markdown).split())
