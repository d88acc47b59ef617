"""A schema's booleans and enums follow the words that a scripted model wants to say."""

import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from mmtool.core.engine.constraint import Constraint
from mmtool.core.engine.sampling import Sampler
from mmtool.core.engine.sequence import Sequence
from mmtool.core.engine.spellings import value_start
from mmtool.core.registry.inputs import Prompt, Visual
from mmtool.core.tasks.caption.schema import AnswerSchema
from tests.helpers import SMOLVLM

BOOLEAN = {"type": "boolean"}
ANIMALS = {"enum": ["cat", "cat food", "golden_retriever", "golden eagle"]}


def record(**fields):
    return {"properties": fields, "required": list(fields)}


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(SMOLVLM)


def answer(tokenizer, schema, wishes):
    """`wishes` gives the next token's probabilities by how the model's text ends. Else it likes the literals a bit."""
    schema, stops = AnswerSchema(schema), frozenset([tokenizer.eos_token_id])
    sampler = Sampler(stops, constraint=Constraint(schema.grammar, schema.choices, tokenizer, stops, tokenizer.decode))
    sequence = Sequence(Prompt([], Visual()), 40)
    while not sequence.is_finished:
        text = tokenizer.decode(sequence.tokens)
        wanted = next((own for ending, own in wishes.items() if (text.endswith(ending) if ending else not text)), {})
        probabilities = torch.full((1, len(tokenizer)), 1e-9)
        for word, probability in ({"true": 1e-3, " true": 1e-3, "cat": 1e-3} | wanted).items():
            (token,) = tokenizer.encode(word, add_special_tokens=False)
            probabilities[0, token] = probability
        sampler.extend([sequence], probabilities.log())
    assert sequence.finish == "stop", sequence.error
    return json.loads(sequence.guide.text)


@pytest.mark.parametrize(
    ("schema", "wishes", "expected"),
    [
        (BOOLEAN, {"": {" No": 0.6, " Yes": 0.3}}, False),
        (BOOLEAN, {"": {" No": 0.3, "no": 0.25, " Yes": 0.4}}, False),
        ({"enum": ["yes", "no"]}, {"": {" No": 0.6, " Yes": 0.3}}, "no"),
        ({"enum": [1, 2, 3]}, {"": {" ": 0.9}, " ": {"3": 0.9}}, 3),
        (ANIMALS, {"": {" Golden": 0.9}, "Golden": {" Eagle": 0.9}}, "golden eagle"),
        (ANIMALS, {"": {" Cat": 0.9}, "Cat": {".": 0.7, " food": 0.2}}, "cat"),
        (ANIMALS, {"": {" Cat": 0.9}, "Cat": {".": 0.2, " food": 0.7}}, "cat food"),
        (record(a=BOOLEAN), {"": {" No": 0.9}}, {"a": False}),
        (record(a=BOOLEAN), {"": {"{": 0.9, " No": 0.05}}, {"a": True}),
        (
            record(a=BOOLEAN, b=BOOLEAN),
            {'a":': {" No": 0.9}, 'b":': {' "': 0.9}, ': "': {"no": 0.9}},
            {"a": False, "b": False},
        ),
        (record(a={"anyOf": [BOOLEAN, {"type": "null"}]}), {"": {"{": 0.9}, '":': {" None": 0.9}}, {"a": None}),
        (
            record(a=ANIMALS, b=BOOLEAN),
            {'":': {' "': 0.9}, ': "': {"Golden": 0.9}, "Golden": {" Eagle": 0.9}},
            {"a": "golden eagle", "b": True},
        ),
        ({"type": "array", "items": BOOLEAN}, {"": {"[": 0.9}, "[": {"No": 0.9}, "No": {"]": 0.9}}, [False]),
        ({"type": "array", "items": BOOLEAN}, {"": {"[": 0.9}, "[": {"]": 0.9}}, []),
    ],
)
@pytest.mark.slow
def test_the_models_words_decide(schema, wishes, expected, tokenizer):
    assert answer(tokenizer, schema, wishes) == expected


TEXTS = st.text(' ",:[]{}\\a', max_size=4)
DOCUMENTS = st.recursive(
    st.booleans() | TEXTS, lambda inner: st.lists(inner) | st.dictionaries(TEXTS, inner), max_leaves=8
)


def starts(document, path=(), offset=0):
    """Each value's place in `json.dumps`, and its path."""
    yield offset, path
    offset += 1
    pairs = (
        document.items()
        if isinstance(document, dict)
        else [(None, one) for one in document]
        if isinstance(document, list)
        else []
    )
    for name, inner in pairs:
        offset += 0 if name is None else len(json.dumps(name)) + 2
        yield from starts(inner, (*path, name), offset)
        offset += len(json.dumps(inner)) + 2


@given(DOCUMENTS)
def test_a_value_start_is_found_with_its_path_and_nowhere_else(document):
    text, expected = json.dumps(document), dict(starts(document))
    for end in range(len(text)):
        start = value_start(text[:end])
        if end in expected:
            assert start.path == expected[end]
        elif start and text[end] != "]":
            assert expected[end - len(start.written) + len(start.lead)] == start.path
