"""Documents: the error rate and the speed of `-m docling`, and memory on a long PDF."""

import re
import sys
import tempfile
import time
from pathlib import Path

import jiwer
import psutil
import pyarrow.parquet as pq
from harness import MMTOOL, contender, has_bfloat16, measure, print_header, print_machine, print_row
from known_pages import plain, write_clean, write_scanned
from peers import python_of
from pypdfium2 import PdfDocument
from reportlab.pdfgen.canvas import Canvas

from mmtool.core.media.doctags import as_markdown
from mmtool.models.docling import GRANITE

PAGES = 20
BATCHES = 4, 10


def own(pdf, *flags):
    table, folder = pdf.with_suffix(".parquet"), pdf.with_suffix("")
    run = measure(MMTOOL, "caption", pdf, "-m", "docling", *flags, "--overwrite", "-qo", table)
    measure(MMTOOL, "export", table, "--markdown", folder, "--overwrite", "-q")
    pages = re.split(r"<!-- page \d+ -->", (folder / f"{pdf.stem}.md").read_text())[1:]
    return run, pages, sum(pq.read_table(table)["tokens"].to_pylist())


def report(name, run, pages, truth, tokens=""):
    error = jiwer.cer(truth, list(map(plain, pages)))
    print_row(name, f"{error:.2%}", f"{run.seconds / PAGES:.1f}", tokens, run.gigabytes)


def header(title):
    print_header(title, "Contender", "Character error rate", "Seconds a page", "Tokens", "Peak GB")


def accuracy(folder):
    truth = write_clean(clean := folder / "clean.pdf", PAGES)
    write_scanned(clean, scanned := folder / "scanned.pdf")
    header("Whole command")
    for pdf in clean, scanned:
        for precision in "auto", "float32":
            run, pages, tokens = own(pdf, "--precision", precision)
            report(f"{pdf.stem}, {precision}", run, pages, truth, tokens)


def speed(folder):
    truth = write_clean(clean := folder / "clean.pdf", PAGES)
    write_scanned(clean, scanned := folder / "scanned.pdf")
    mixed = PdfDocument.new()
    for source, numbers in (clean, range(PAGES // 2)), (scanned, range(PAGES // 2, PAGES)):
        mixed.import_pages(PdfDocument(source), list(numbers))
    mixed.save(pdf := folder / "mixed.pdf")
    job = {"pdf": pdf, "model": GRANITE.model, "precision": "bfloat16" if has_bfloat16() else "float32"}
    own(pdf, "--pages", "1")  # the proof of int8 is made once
    header("Whole command, ten clean pages and ten scanned")
    run, pages, tokens = own(pdf)
    report("mmtool", run, pages, truth, tokens)
    for batch in BATCHES:
        run = contender("documents_transformers.py", **job, **GRANITE.flags, batch=batch)
        report(f"transformers, batch {batch}", run, map(as_markdown, run.result["pages"]), truth, run.result["tokens"])
    run = contender("documents_docling.py", python_of("docling"), **job)
    report("docling", run, run.result["pages"], truth)


def memory(folder):
    print_header("`embed` of one PDF, with its helper processes", "Pages", "Seconds", "Peak GB")
    for count in 200, 2000:
        canvas = Canvas(str(pdf := folder / f"{count}.pdf"))
        for number in range(count):
            canvas.drawString(72, 720, f"Page {number + 1}"), canvas.showPage()
        canvas.save()
        start, peak = time.perf_counter(), 0
        process = psutil.Popen([MMTOOL, "embed", pdf, "-qo", pdf.with_suffix(".parquet")])
        while process.poll() is None:
            family = [process, *process.children()]
            peak = max(peak, sum(member.as_dict(["memory_info"])["memory_info"].rss for member in family))
            time.sleep(0.5)
        assert process.returncode == 0
        print_row(count, f"{time.perf_counter() - start:.0f}", f"{peak / 1e9:.2f}")


if __name__ == "__main__":
    print_machine()
    for name in sys.argv[1:] or ["accuracy", "speed", "memory"]:
        with tempfile.TemporaryDirectory() as temporary:
            globals()[name](Path(temporary))
