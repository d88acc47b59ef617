"""Whether `--schema` changes the default model's answer to yes-or-no questions.

The answers in questions.jsonl are model-labelled, from COCO's captions. Half are yes.
"""

import json
import re
import tempfile
from pathlib import Path

from harness import HERE, PHOTOS, print_header, print_machine, print_row

from mmtool.core import caption

BOOLEAN, TEXT = {"type": "boolean"}, {"type": "string", "maxLength": 60}
SCHEMAS = {
    "A boolean": BOOLEAN,
    "An enum of yes and no": {"enum": ["yes", "no"]},
    "An object with a boolean": {"properties": {"answer": BOOLEAN}, "required": ["answer"]},
    "An object with a string, then a boolean": {
        "properties": {"subject": TEXT, "answer": BOOLEAN},
        "required": ["subject", "answer"],
    },
}


def plain_answer(text):
    word = re.match(r"(yes|no)\b", text or "", re.IGNORECASE)
    return word and word[1].lower() == "yes"


def report(name, answers):
    right = sum(answer == one["answer"] for answer, one in zip(answers, questions, strict=True))
    same = sum(answer == own for answer, own in zip(answers, plain, strict=True) if own is not None)
    print_row(name, f"{right} of {len(questions)}", f"{same} of {len(plain) - plain.count(None)}")


def ask(**options):
    rows = caption(manifest, None, prompt="{question}", max_new_tokens=96, **options).rows
    by_question = {row["prompt"]: row for row in rows}
    return [by_question[one["question"]] for one in questions]


questions = [json.loads(line) for line in (HERE / "questions.jsonl").read_text().splitlines()]
print_machine()
print_header("Yes-or-no questions", "Schema", "Right", "The same as a plain yes or no")
with tempfile.TemporaryDirectory() as folder:
    manifest = Path(folder, "questions.jsonl")
    manifest.write_text("".join(json.dumps(one | {"file": str(PHOTOS / one["file"])}) + "\n" for one in questions))
    plain = [plain_answer(row["caption"]) for row in ask()]
    report("None", plain)
    for name, schema in SCHEMAS.items():
        report(name, [None if row["error"] else row["answer"] in (True, "yes") for row in ask(schema=schema)])
