"""An answer's sources: the passages, their tokens, their attention, and a trained model's choice."""

import json
import unicodedata

import numpy as np
import openai
import pytest
import tokenizers
import torch
from checkpoints import random_checkpoint, random_tokens
from hypothesis import given, settings
from hypothesis import strategies as st
from serving import serving
from text_models import TEMPLATE, with_tokenizer, write_byte_tokenizer, write_piece_tokenizer
from transformers import AutoModelForCausalLM

from farspan import LLM, Document, SamplingParams, Tokenizer, _core
from farspan._documents.document import sections
from farspan._documents.sources.passages import MAX_PASSAGE, passages_of
from farspan._documents.sources.spans import PromptText, spans_of
from farspan._text.token_texts import TokenTexts
from farspan.cli._sources import print_sources

PARAGRAPHS = [f"Entry {number}. " + f"The tide turned at {number} past noon. " * 7 for number in range(4)]
LOG = Document("log.txt", "\n\n".join(PARAGRAPHS))
REPORT = Document("report.pdf", "First page.\n\nThird page.", pages=(0, 12, 13), path="in/report.pdf")


@pytest.fixture(autouse=True)
def user_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("farspan._documents.sources.heads.user_cache", lambda: tmp_path / "user")
    return tmp_path / "user"


@pytest.fixture(scope="module")
def model(tiny_model, tmp_path_factory):
    return with_tokenizer(tiny_model, tmp_path_factory.mktemp("model"))


def passages(document):
    return [passage for section in sections(document) for passage in passages_of(document, section)]


def asking(*documents, question="When?"):
    return [{"role": "user", "content": [*documents, {"type": "text", "text": question}]}]


def ask(llm, messages=None, **params):
    params = SamplingParams(**{"temperature": 0, "max_tokens": 6, "sources": 9} | params)
    return llm.chat(messages or asking(LOG, REPORT), params, use_tqdm=False)[0]


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(st.lists(st.sampled_from(["word ", "x" * 450, ". ", "\n", "\n\n", " " * 300, "漢字。"]), max_size=80))
def test_passages_hold_all_the_text_and_know_their_lines(pieces):
    text, position = "".join(pieces), 0
    for passage in passages(Document("a", text)):
        start = text.index(passage.text, position)
        assert not text[position:start].strip()
        assert 0 < len(passage.text) <= MAX_PASSAGE
        assert passage.line == 1 + text.count("\n", 0, start)
        position = start + len(passage.text)
    assert not text[position:].strip()


def test_a_passage_ends_with_its_paragraph_or_else_with_a_sentence():
    assert [passage.text for passage in passages(LOG)] == [one.strip() for one in PARAGRAPHS]
    unbroken = passages(Document("a", "It rained, and then it stopped. " * 80))
    assert len(unbroken) > 2 and all(passage.text.endswith("stopped.") for passage in unbroken)


def test_a_passage_has_a_page_or_a_line_only_if_its_file_has():
    assert [(one.file, one.page, one.line) for one in passages(REPORT)] == [
        ("in/report.pdf", 1, None),
        ("in/report.pdf", 3, None),
    ]
    assert passages(Document("a.docx", "Text", has_lines=False))[0].line is None


def spelled_spans(tokenizer, prompt, documents):
    spans = spans_of(PromptText(prompt, tokenizer, TokenTexts(tokenizer)), len(prompt), documents)
    ends = [*spans.starts[1:], len(prompt)]
    return [
        (passage.text, tokenizer.decode(prompt[start:end]).strip())
        for passage, start, end in zip(spans.passages, spans.starts, ends, strict=True)
        if passage
    ]


@pytest.mark.parametrize("write", [write_byte_tokenizer, write_piece_tokenizer])
def test_a_span_spells_its_passage(write, tmp_path):
    tokenizer = Tokenizer(write(tmp_path, chat_template=TEMPLATE))
    documents = [Document("n", "42"), Document("ü", "Größe <|end|> 漢字 a b"), LOG, LOG, REPORT]
    messages = [{"role": "system", "content": f"42 {PARAGRAPHS[2]}"}, *asking(*documents)]
    found = spelled_spans(tokenizer, tokenizer.apply_chat_template(messages), documents)
    assert found == [(one.text, one.text) for document in documents for one in passages(document)]


def test_a_span_is_found_when_the_tokenizer_composes_accents(tmp_path):
    tokenizer = Tokenizer(write_byte_tokenizer(tmp_path))
    tokenizer.vocabulary.backend.normalizer = tokenizers.normalizers.NFC()
    document = Document("a", unicodedata.normalize("NFD", "Café Zürich"))
    prompt = tokenizer.apply_chat_template(asking(document))
    assert spelled_spans(tokenizer, prompt, [document]) == [(document.text, "Café Zürich")]


def test_a_truncated_prompt_keeps_its_whole_passages(model):
    tokenizer = Tokenizer(model)
    prompt = tokenizer.apply_chat_template(asking(LOG))
    assert spelled_spans(tokenizer, prompt[100:-100], [LOG]) == [
        (one.strip(),) * 2 for one in PARAGRAPHS[1:3]
    ]


def test_a_truncated_page_is_not_mistaken_for_that_of_the_next_document(model):
    tokenizer = Tokenizer(model)
    a, b = (Document(one, f"{one} one.\n{one} two.\n{one} six.", pages=(0, 7, 14)) for one in "ab")
    text = tokenizer.apply_chat_template(asking(a, b), tokenize=False)
    prompt = tokenizer.encode(text[text.index("a six.") :])
    found = [spelled for _, spelled in spelled_spans(tokenizer, prompt, [a, b])]
    assert found == ["a six.", "b one.", "b two.", "b six."]


def attention_of(llm, prompt, **fields):
    params = _core.SamplingParams()
    for name, value in ({"temperature": 0, "max_tokens": 3} | fields).items():
        setattr(params, name, value)
    inbox, updates = _core.Inbox(llm.runner.engine), []
    inbox.submit(prompt, params)
    while more := inbox.collect():
        updates += more
    rows = np.frombuffer(b"".join(update.attention for update in updates), np.float32)
    return [update.token for update in updates if update.token is not None], rows


@pytest.mark.parametrize("family", ["qwen3", "deepseek_v32"])
def test_each_head_attends_as_in_transformers(family, tmp_path):
    prompt, starts, heads = random_tokens(600), list(range(0, 600, 2)), [(1, 3), (0, 0), (1, 1)]
    with LLM(random_checkpoint(family, tmp_path), dtype="float32", max_num_batched_tokens=598) as llm:
        tokens, rows = attention_of(
            llm, prompt, attention_starts=starts, attention_heads=heads, attention_prompt_tokens=3
        )
    oracle = AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="eager")
    with torch.no_grad():
        weights = oracle(torch.tensor([prompt + tokens[:-1]]), output_attentions=True).attentions
    chosen = np.stack([weights[layer][0, head, -6:].numpy() for layer, head in heads], axis=1)
    np.testing.assert_allclose(rows.reshape(6, 3, -1), np.add.reduceat(chosen, starts, axis=-1), atol=1e-4)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"attention_starts": []}, "attention_starts must hold"),
        ({"attention_starts": [0, 3]}, "attention_starts must rise"),
        ({"attention_heads": []}, "attention_heads must hold"),
        ({"attention_heads": [(99, 0)]}, "head 0 of layer 99"),
        ({"attention_heads": [(0, -1)]}, "head -1 of layer 0"),
        ({"attention_prompt_tokens": 3}, "from 0 to 2, got 3"),
    ],
)
def test_a_bad_attention_query_is_refused(model, fields, words):
    with LLM(model) as llm, pytest.raises(ValueError, match=words):
        attention_of(llm, [1, 2, 3], **{"attention_starts": [0], "attention_heads": [(0, 0)]} | fields)


@pytest.mark.parametrize("family", ["qwen3", "deepseek_v3", "deepseek_v32", "deepseek_v4", "qwen3_5_text"])
def test_sources_are_the_same_in_every_tier_and_change_no_token(family, tmp_path):
    folder = with_tokenizer(random_checkpoint(family, tmp_path / "weights"), tmp_path / "model")
    with LLM(folder) as llm:
        expected, plain = ask(llm), ask(llm, sources=0)
    assert expected["token_ids"] == plain["token_ids"] and "sources" not in plain
    scores = [source["score"] for source in expected["sources"]]
    assert scores and scores == sorted(scores, reverse=True) and 0 < scores[-1] <= scores[0] <= 1
    for _ in range(2):  # The second engine reads the first one's pages.
        with LLM(folder, kv_dir=tmp_path / "kv", max_num_batched_tokens=100, speculative="ngram") as llm:
            output = ask(llm)
        assert output["sources"] == expected["sources"]
    assert output["cached_tokens"] > 0


def test_sources_are_the_same_when_the_question_lies_in_two_chunks(model):
    with LLM(model) as llm:
        expected = ask(llm)
    with LLM(model, max_num_batched_tokens=expected["prompt_tokens"] - 5) as llm:
        assert ask(llm)["sources"] == expected["sources"]


def test_a_score_joins_the_questions_peak_and_the_answers(model):
    with LLM(model) as llm:
        prompt = llm.tokenizer.apply_chat_template(
            asking(LOG, question="When?" * 9), add_generation_prompt=True
        )
        spans = spans_of(PromptText(prompt, llm.tokenizer, TokenTexts(llm.tokenizer)), len(prompt), [LOG])
        heads = llm.runner.source_finder().heads()
        _, rows = attention_of(
            llm, prompt, attention_starts=spans.starts, attention_heads=heads, attention_prompt_tokens=16
        )
        [best] = ask(llm, asking(LOG, question="When?" * 9), max_tokens=3, sources=1)["sources"]
    rows = rows.reshape(16 + 3, len(heads), -1).mean(axis=1)
    scores = np.sqrt(rows[:16].max(axis=0) * rows[16:].max(axis=0))
    expected = max((score, one.text) for score, one in zip(scores, spans.passages, strict=True) if one)
    assert (best["score"], best["text"]) == (pytest.approx(expected[0]), expected[1])


def test_sources_come_from_a_cache_larger_than_memory(model, tmp_path):
    messages = asking(LOG, LOG, LOG)
    with LLM(model) as llm:
        expected = ask(llm, messages)
        memory = llm.info()["kv_bytes_per_token"] * expected["prompt_tokens"] * 2 // 3
    with LLM(model, kv_dir=tmp_path / "kv", kv_memory=memory) as llm:
        assert ask(llm, messages)["sources"] == expected["sources"]
        assert llm.stats()["disk_bytes_read"] > 0


@pytest.mark.slow
def test_ranks_give_the_same_sources(model):
    with LLM(model, dtype="float32") as one, LLM(model, dtype="float32", tensor_parallel_size=2) as two:
        expected, actual = ask(one)["sources"], ask(two)["sources"]
    assert actual == [source | {"score": pytest.approx(source["score"], rel=1e-3)} for source in expected]


def test_each_choice_has_its_own_sources_whatever_the_batch(model):
    with LLM(model) as llm:
        together = ask(llm, n=2, seed=1, temperature=1).outputs
        alone = [ask(llm, seed=seed, temperature=1)["sources"] for seed in (1, 2)]
    assert [choice.sources for choice in together] == alone
    assert alone[0] != alone[1]


def test_heads_are_found_once_and_leave_nothing_in_the_kv_cache(model, tmp_path, user_cache):
    def prompt_tokens_for_heads():
        with LLM(model, kv_dir=tmp_path / "kv") as llm:
            return llm.runner.source_finder().heads(), llm.stats()["prompt_tokens"]

    heads, computed = prompt_tokens_for_heads()
    assert computed > 0 and not list(tmp_path.glob("kv/**/*.run"))
    assert prompt_tokens_for_heads() == (heads, 0)
    [file] = user_cache.glob("heads/*")
    for damage in ("", "[]", "[[99, 0]]", "[1]", "[[[], 0]]"):
        file.write_text(damage)
        assert prompt_tokens_for_heads() == (heads, computed)


def test_heads_are_found_in_a_short_context(model):
    with LLM(model, max_model_len=600) as llm:
        assert ask(llm, asking(REPORT))["sources"]
    with LLM(model, max_model_len=200) as llm, pytest.raises(ValueError, match="sources needs a context of"):
        ask(llm, asking(REPORT))


def test_sources_without_a_document_are_refused(model):
    with LLM(model) as llm:
        with pytest.raises(ValueError, match="sources needs a conversation with a document"):
            ask(llm, asking())
        with pytest.raises(ValueError, match="sources needs a conversation with a document"):
            llm.generate(["text"], SamplingParams(sources=True))
    for count in (-1, 101, "3"):
        with pytest.raises(ValueError, match="sources must be"):
            SamplingParams(sources=count)


def test_the_server_gives_the_sources_that_python_does(model):
    file = {"filename": "log.txt", "file_data": "data:text/plain;base64,VGhlIHRpZGUu"}
    messages = asking({"type": "file", "file": file})
    request = {"model": "m", "temperature": 0, "max_tokens": 6, "extra_body": {"sources": True}}
    with serving(model) as server:
        create = server.client.chat.completions.create
        whole = create(messages=messages, **request).choices[0].sources
        *_, last = create(messages=messages, stream=True, **request)
        assert whole == last.choices[0].sources == ask(server.llm, messages)["sources"]
        with pytest.raises(openai.BadRequestError, match="sources needs") as refusal:
            create(messages=asking(), **request)
    assert refusal.value.param == "sources"
    assert whole == [{"file": "log.txt", "text": "The tide.", "line": 1, "score": whole[0]["score"]}]


def test_the_server_keeps_a_question_that_lies_in_two_chunks(model):
    messages = asking({"type": "file", "file": {"filename": "a.txt", "file_data": "VGhlIHRpZGUu" * 60}})
    with LLM(model) as llm:
        expected = ask(llm, messages)
    with serving(model, max_num_batched_tokens=expected["prompt_tokens"] - 5) as server:
        answer = server.client.chat.completions.create(
            model="m", messages=messages, temperature=0, max_tokens=6, extra_body={"sources": 9}
        )
    assert answer.choices[0].sources == expected["sources"]


def test_a_terminal_gets_a_source_as_text(capsys):
    print_sources([{"file": "a\x1b[2J.pdf", "text": "One\n\x07two", "page": 3, "score": 0.5}])
    shown = capsys.readouterr().out
    assert "does not show that it is right" in shown
    assert shown.endswith("1. a?[2J.pdf, page 3 (score 0.50)\n   One ?two\n")


@pytest.mark.slow
def test_a_trained_model_points_to_the_fact(real_model, tmp_path, cli):
    filler = (
        "The river bends twice before it reaches the old mill. Boats wait there until the fog has lifted. "
    )
    paragraphs = [filler * 3] * 6
    paragraphs[3] = f"{filler}The secret number is 7492. {filler}"
    (tmp_path / "notes.txt").write_text("\n\n".join(paragraphs))
    arguments = ["run", real_model, "What is the secret number?", "-f", tmp_path / "notes.txt", "--sources"]
    output = json.loads(cli(*arguments, "--json", "--max-tokens", 16, "--no-stdin").out)
    assert "7492" in output["text"]
    assert output["sources"][0] | {"score": 0} == {
        "file": str(tmp_path / "notes.txt"),
        "text": paragraphs[3].strip(),
        "line": 7,
        "score": 0,
    }
