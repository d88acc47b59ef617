"""`-m docling` and `export --markdown`."""

from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw, ImageFont
from reportlab.pdfgen.canvas import Canvas

from mmtool.core import Prompt, Visual
from mmtool.core.engine.loops import is_looping, without_loop
from mmtool.core.engine.sampling import Sampler
from mmtool.core.engine.sequence import Sequence
from mmtool.core.loading.checkpoint import ModelChoice
from mmtool.core.media.doctags import as_markdown
from mmtool.core.media.ink import is_blank
from mmtool.core.registry.presets import Preset
from mmtool.core.tasks.caption import settings
from mmtool.core.tasks.caption.report import Cards
from mmtool.core.tasks.caption.settings import caption_flags
from mmtool.models.base.tuned import Tuned
from mmtool.models.docling import GRANITE
from mmtool.models.idefics3 import Idefics3
from tests.core.formats.test_pages import pdf, tiff
from tests.helpers import cli, rows

AT = "<loc_1><loc_2><loc_30><loc_40>"
TABLE = f"<otsl>{AT}<ched>City<ched>Year<nl><fcel>Oslo<ecel><nl></otsl>"


def export(*flags, status=0):
    return cli("export", "captions.parquet", "--markdown", "text", *flags, status=status).stderr


def test_headings_lists_and_tables():
    tags = (
        f"<doctag><section_header_level_1>{AT}Title</section_header_level_1>\n<text>{AT}a <b> c, x < 5 and y > 3</text>"
    )
    tags += f"<unordered_list><list_item>{AT}· one</list_item></unordered_list>{TABLE}</doctag>"
    lines = [" ".join(line.split()) for line in as_markdown(tags).splitlines() if line and "--" not in line]
    assert lines == ["## Title", "a &lt;b&gt; c, x &lt; 5 and y &gt; 3", "- one", "| City | Year |", "| Oslo | |"]


@pytest.mark.parametrize(
    "end", [f"<text>{AT}last", f"<ordered_list><list_item>{AT}last</li", f"<otsl>{AT}<fcel>a<fcel>b<nl><fcel>last"]
)
def test_the_element_in_which_a_page_was_cut_is_kept(end):
    text = as_markdown(f"<doctag><text>{AT}first</text>\n{end}")
    assert ("first" in text, "last" in text, "<" in text, "&lt;" in text) == (True, True, False, False)


def test_empty_cells_are_no_loop():
    for text in f"<doctag><otsl>{AT}" + "<ecel><ecel><ecel><nl>" * 99, "| a | b |\n" + "|  |  |\n" * 99:
        assert (is_looping(text), without_loop(text, is_cut=True)) == (False, None)


def test_elements_loop_when_their_boxes_repeat_and_not_when_their_words_do():
    form = "".join(f"<text><loc_1><loc_{n}><loc_9><loc_{n + 5}>Yes</text>\n" for n in range(40))
    assert (is_looping(form), is_looping(form + form[:300])) == (False, True)
    assert without_loop(form + form[:300], is_cut=True) == form.strip()


def test_a_file_for_each_document_in_page_order_with_failures_in_their_places(swatch):
    pdf("in/a.pdf", range(1, 12), {2: (20_000, 20)}), pdf("in/sub/b.pdf", [1]), tiff("in/sub/b.tif", [2, 3])
    swatch.caption("in", "--include", "*.{pdf,tif}", status=3)
    cli("edit", "captions.parquet", "in/a.pdf#page=4", "--reject")
    cli("edit", "captions.parquet", "in/a.pdf#page=5", "--set", "# Mine\n\n| a |")
    swatch.caption("in/a.pdf#page=3", "--redo", "--max-new-tokens", 3), Path("in").rename("elsewhere")
    assert "Wrote 3 documents to text. Marked 3 pages" in export()
    assert sorted(map(str, Path("text").rglob("*.md"))) == ["text/a.md", "text/sub/b.pdf.md", "text/sub/b.tif.md"]
    blocks = [block for block in Path("text/a.md").read_text().strip().split("\n\n") if not block.startswith("<!--")]
    wanted = ["#000001", "Page 2 could not be read: the page is too large", "#00", "Page 3 was cut at the token limit"]
    wanted += ["Page 4 is left out", "# Mine", "| a |", *(f"#{number:06x}" for number in range(6, 12))]
    assert all(words in block for words, block in zip(wanted, blocks, strict=True))


def files():
    return {path.name: path.read_text() for path in Path("text").glob("*.md")}


def test_a_persons_text_is_kept_and_holds_up_no_other_document(swatch):
    swatch.caption(pdf("a.pdf", [1, 2]), pdf("b.pdf", [3])), Path("text").mkdir(), Path("text/b.md").write_text("mine")
    assert "text/b.md exists, and is not as an export left it" in export(status=3)
    assert ("#000002" in files()["a.md"], files()["b.md"]) == (True, "mine")
    export("--overwrite"), export()
    assert "#000003" in files()["b.md"]


def test_a_selection_deletes_no_document_and_shortens_one_only_when_told_to(swatch):
    swatch.caption(pdf("a.pdf", [1, 2, 3]), pdf("b.pdf", [4])), export()
    Path("text/b.md").write_text("mine")
    before = files()
    export("--where", "path = 'a.pdf'")
    assert ("has 3 pages" in export("--where", "page = 2", status=3), files()) == (True, before)
    export("--where", "page = 2", "--overwrite")
    assert (files()["a.md"].endswith("Page 3 is left out.\n"), files()["b.md"]) == (True, "mine")
    export("--overwrite"), cli("edit", "captions.parquet", "a.pdf#page=1", "--reject"), export()
    assert files()["a.md"].startswith("> **[mmtool]** Page 1 is left out.")
    assert "has 2 pages" in export("--where", "page = 2", status=3)


def test_a_file_is_deleted_only_if_it_is_unedited_and_the_table_still_holds_its_text(swatch):
    for number, name in enumerate(["renamed", "rejected", "edited", "dropped"], 1):
        pdf(f"in/{name}.pdf", [number])
    swatch.caption("in", "--include", "*.pdf"), export(), Path("text/edited.md").write_text("mine")
    Path("in/renamed.pdf").rename("in/new.pdf"), Path("in/dropped.pdf").unlink()
    swatch.caption("in", "--include", "*.pdf", "--overwrite")
    cli("edit", "captions.parquet", "in/rejected.pdf", "in/edited.pdf", "--reject"), export()
    assert sorted(files()) == ["dropped.md", "edited.md", "new.md"]


@pytest.mark.parametrize("kind", ["ordered_list", "unordered_list"])
def test_a_list_keeps_its_printed_numbers(kind):
    entries = f"<list_item>{AT}3. a</list_item><list_item>{AT}4) b</list_item>"
    assert as_markdown(f"<doctag><{kind}>{entries}</{kind}></doctag>") == "3. a\n4. b"


def test_only_a_header_in_the_margin_is_left_out():
    sideways = "<page_header><loc_428><loc_66><loc_439><loc_241>sideways</page_header>"
    footer = "<page_footer><loc_248><loc_474><loc_256><loc_481>12</page_footer>"
    assert as_markdown(f"<doctag><page_header>{AT}running</page_header>{sideways}{footer}</doctag>") == "sideways"


@pytest.mark.parametrize("seed", range(8))
def test_noise_shading_and_dust_are_no_ink_and_one_faint_word_is(seed):
    rng = np.random.default_rng(seed)
    scale, paper = (1, 2)[seed % 2], rng.uniform(60, 240)
    width, height = 1275 * scale, 1650 * scale
    values = rng.normal(paper, rng.uniform(0, 7), (height, width)) + np.linspace(-10, 10, width)
    draw = ImageDraw.Draw(page := Image.fromarray(values.clip(0, 255).astype(np.uint8)))
    for x, y in rng.integers(0, width, (20, 2)):
        draw.ellipse((x, y, x + 2 * scale, y + 2 * scale), fill=0)
    assert is_blank(page)
    grey = paper - 90 if paper > 128 else paper + 90
    draw.text(rng.uniform(0, width - 200, 2), "Note", int(grey), ImageFont.load_default(17 * scale))  # 8 points
    assert not is_blank(page)


def test_a_document_model_is_shown_a_blank_page_only_in_a_redo(swatch, monkeypatch):
    monkeypatch.setattr(settings, "preset_of", lambda model: Preset(str(model), {}, reads_documents=True))
    canvas = Canvas("a.pdf", (200, 300))
    canvas.drawString(20, 20, "Words"), canvas.showPage(), canvas.showPage(), canvas.save()
    said = swatch.caption("a.pdf").stderr
    assert ("Captioned 1 image" in said, "1 blank page." in said, "reused" in said) == (True, True, False)
    assert {row["page"]: (row["caption"], row["finish"]) for row in rows()}[2] == ("", "blank")
    assert (export().count("Marked"), files()["a.md"].endswith("<!-- page 2 -->\n")) == (0, True)
    swatch.caption("a.pdf#page=2", "--redo")
    assert {row["page"]: row["caption"] for row in rows()}[2] == "#ffffff"


def test_a_card_shows_the_words_of_doctags():
    row = {"prompt": "", "caption": f"<doctag><text>{AT}a < b</text>\n{TABLE}</doctag>"}
    assert ">a &lt; b\nCity Year\nOslo</p>" in Cards().body([row], None, names_prompts=False)


def test_the_presets_settings_yield_to_the_users_and_to_its_tables():
    flags = caption_flags({"model": "docling", "max_new_tokens": 9, "server": "http://localhost:1"})
    assert (flags.model, flags.detail, flags.max_new_tokens) == (GRANITE.model, "high", 9)
    assert flags.server_option == {"skip_special_tokens": False}
    assert caption_flags({"model": "docling"}, {"model": GRANITE.model, "detail": "low"}).detail == "low"
    assert caption_flags({"model": "docling", "redo": True}, {"model": "other", "detail": "low"}).detail == "high"


def test_blank_tiles_give_the_features_that_each_would_alone(tiny_model, monkeypatch):
    from mmtool.models.idefics3 import Idefics3

    compared, shortcut = [], Idefics3.encode_images

    def both(family, pixels):
        compared.append((shortcut(family, pixels), Tuned.encode_images(family, pixels), pixels["pixel_values"][0]))
        return compared[-1][0]

    (page := Image.new("RGB", (600, 600), "white")).paste("navy", (500, 0, 600, 60)), page.save("a.png")
    monkeypatch.setattr(Idefics3, "encode_images", both)
    cli("caption", "a.png", "-m", tiny_model("idefics3"), "--detail", "high", "--max-new-tokens", 1, status=(0, 3))
    found, expected, views = compared[-1]
    assert 2 <= sum(bool((view == 1).all()) for view in views) < len(views)
    torch.testing.assert_close(found, expected)


@pytest.mark.slow
def test_docling_reads_a_folders_pdf():
    Path("scans").mkdir()
    (canvas := Canvas("scans/a.pdf", (600, 149))).setFont("Helvetica", 12)
    canvas.drawString(40, 100, sentence := "The river rose in the night, and 1,204 people left the town.")
    canvas.save()
    cli("caption", "scans", "-m", "docling", "--max-new-tokens", 60, "--precision", "float32"), export()
    assert (sentence in Path("text/a.md").read_text(), rows()[0]["caption"][:8]) == (True, "<doctag>")


@pytest.mark.slow
def test_a_table_cannot_be_closed_before_its_first_row():
    family = Idefics3(ModelChoice(GRANITE.model).find(), "high")
    opened = "<doctag><otsl><loc_100><loc_179><loc_402><loc_245>"
    answers = [Sequence(Prompt([], Visual()), 99) for _ in range(3)]
    for answer, text in zip(answers, [opened, f"{opened}<fcel>a<nl>", "<doctag>"], strict=True):
        answer.tokens = family.tokenizer.encode(text, add_special_tokens=False)
    logits = torch.zeros(3, len(family.tokenizer))
    logits[:, family.tokenizer.convert_tokens_to_ids(["</otsl>", "<fcel>"])] = torch.tensor([2.0, 1.0])
    Sampler(frozenset(), banned_after=family.banned_after).extend(answers, logits)
    assert [family.detokenize(answer.tokens[-1:]) for answer in answers] == ["<fcel>", "</otsl>", "</otsl>"]


def test_a_table_without_cells_is_marked(swatch):
    swatch.caption(pdf("a.pdf", [1]))
    cli("edit", "captions.parquet", "a.pdf", "--set", f"<doctag><text>{AT}words</text><otsl>{AT}</otsl></doctag>")
    export()
    assert Path("text/a.md").read_text().endswith("Page 1 has a table that the model did not read.\n")
