"""The pages of `--html`, read back with a parser."""

import json
import os
import re
from dataclasses import dataclass, field
from html.parser import HTMLParser

import numpy as np
import pytest
import torch
from checkpoints import random_checkpoint, random_tokens
from safetensors.numpy import save_file
from text_models import AB, CD, END, TEMPLATE, scripted_model, with_tokenizer, write_piece_tokenizer
from transformers import AutoModelForCausalLM

from farspan import LLM, SamplingParams
from farspan._inspect.pages.heat_map import WIDTH
from farspan.cli import main
from farspan.needle import generate_needle_prompt

MARKUP = """</title><script>alert("a'b")</script><img src=x onerror=y>&lt;{{ 7*7 }}"""


@dataclass
class Element:
    tag: str
    attributes: dict
    text: str = ""  # its descendants' too
    descendants: list = field(default_factory=list)

    def all(self, tag, css_class=None):
        found = [inner for inner in self.descendants if inner.tag == tag]
        return [one for one in found if css_class in (None, *one.attributes.get("class", "").split())]

    def rows(self):
        return [[cell.text.strip() for cell in row.all("td")] for row in self.all("tbody")[-1].all("tr")]


class PageReader(HTMLParser):
    def __init__(self):
        super().__init__()
        self.open = [Element("", {})]

    def handle_starttag(self, tag, attributes):
        element = Element(tag, dict(attributes))
        for outer in self.open:
            outer.descendants.append(element)
        self.open.append(element)

    def handle_endtag(self, tag):
        while self.open.pop().tag != tag:
            pass

    def handle_data(self, text):
        for element in self.open[3:]:  # not the root, <html>, <head> or <body>
            element.text += text


def read_page(path):
    """Also holds it to running and fetching nothing."""
    reader = PageReader()
    reader.feed(path.read_text(encoding="utf-8"))
    [page] = reader.open
    for element in page.descendants:
        assert element.tag not in ("script", "img", "link", "iframe", "object")
        assert not [name for name in element.attributes if name == "src" or name.startswith("on")]
        assert element.attributes.get("href", "#").startswith("#")
    [style] = page.all("style")
    assert not re.search(r"url\(|@import", style.text)
    return page


def shades(heat_map):
    """[rows, WIDTH]: the class that paints each pixel, or "" for none."""
    painted = {}
    for path in heat_map.all("g", "cells")[0].all("path"):
        for left, row, right in re.findall(r"M(\d+) (\d+)H(\d+)", path.attributes["d"]):
            line = painted.setdefault(int(row), np.full(WIDTH, "", object))
            line[int(left) : int(right)] = path.attributes["class"]
    return np.array([painted[row] for row in range(len(painted))])


def marked_cell(heat_map):
    """The name of the marked row, and how far across the mark's middle is, from 0 to 1."""
    [mark] = heat_map.all("rect", "mark")
    x, y, width, height = (float(mark.attributes[name]) for name in ("x", "y", "width", "height"))
    above = [row for row in heat_map.all("rect", "hover") if float(row.attributes["y"]) <= y + height / 2]
    return above[-1].text, (x + width / 2) / WIDTH


@pytest.fixture
def page_of(tmp_path, capsys):
    def page_of(*arguments, status):
        actual = main([*map(str, arguments), "--html", str(tmp_path / "page.html")])
        assert actual == status, capsys.readouterr().err
        return read_page(tmp_path / "page.html")

    return page_of


@pytest.fixture
def diff_page(tmp_path, page_of):
    def diff_page(a, b, *, status=1):
        save_file(a, tmp_path / "a")
        save_file(b, tmp_path / "b")
        return page_of("diff", tmp_path / "a", tmp_path / "b", status=status)

    return diff_page


def values(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


def test_a_fault_shows_at_its_stage_and_position(tiny_model, tmp_path, page_of):
    def fault(name, value, positions):
        return np.where(np.asarray(positions)[:, None, None] >= 201, -value, value)

    with LLM(tiny_model, dtype="float32") as llm:
        with llm.trace(tmp_path / "a"):
            llm.logits(random_tokens(300), last=1)
        with llm.hook("layers.1.q_normed", fault), llm.trace(tmp_path / "b"):
            llm.logits(random_tokens(300), last=1)
        taps = llm.taps()
    page = page_of("diff", tmp_path / "a", tmp_path / "b", status=1)

    heat_map = page.all("svg", "map")[0]
    tap, across = marked_cell(heat_map)
    assert tap == "layers.1.q_normed"
    assert f"First divergence: {tap}, at position 201" in page.all("div", "verdict")[0].text
    assert 201 < across * 300 < 204  # three tokens to a cell
    assert [row[0] for row in page.rows()] == taps
    marks = ["differs", "ok", "inherited", "ok", "ok", *["inherited"] * 4]
    assert [row[-1] for row in page.rows()] == ["ok"] * taps.index(tap) + marks
    assert len(heat_map.all("rect", "flag")) == 1

    pixels, edge = shades(heat_map), 201 * WIDTH // 300
    assert set(pixels[: taps.index(tap)].flat) == set(pixels[taps.index(tap), :edge]) == {"zero"}
    assert set(pixels[taps.index(tap), edge:]) == {"s16"}
    assert set(pixels[-1, : 297 * WIDTH // 300]) == {""}  # only the last token has logits


def test_the_scale_is_logarithmic(diff_page):
    a = values(6, 8)
    b = a * (1 - np.array([0, 1.1e-4, 1.1e-3, 1.1e-2, 1.1e-1, np.nan], np.float32))[:, None]
    page = diff_page({"layers.0.out": a}, {"layers.0.out": b})
    [heat_map] = page.all("svg", "map")
    assert list(shades(heat_map)[0, :: WIDTH // 6]) == ["zero", "s0", "s4", "s8", "s12", "infinite"]
    assert [tick.text for tick in heat_map.all("text", "column")] == list("012345")
    legend = page.all("div", "legend")[0]
    assert [tick.text for tick in legend.all("text")] == ["≤1e-4", "1e-3", "1e-2", "1e-1", "≥1"]


def test_agreement_marks_nothing(diff_page):
    tensors = {"layers.0.out": values(1, 8), "layers.0.experts": np.array([[1, 2]], np.int32)}
    page = diff_page(tensors, tensors, status=0)
    assert page.all("rect", "mark") == page.all("rect", "flag") == page.all("div", "fails") == []
    assert page.rows()[0] == ["layers.0.experts", "overlap 100.00%", "ok"]


def test_a_weight_is_kept_off_the_axis_of_positions(diff_page):
    a = {"layers.0.out": values(6, 8), "weight": values(40, 8)}
    b = a | {"weight": a["weight"] * np.where(np.arange(40) == 30, 2, 1).astype(np.float32)[:, None]}
    stages, others = diff_page(a, b).all("svg", "map")
    assert stages.all("rect", "mark") == []
    assert marked_cell(others) == ("weight", pytest.approx(30.5 / 40, abs=1 / WIDTH))


def test_the_mark_goes_to_the_request_that_parts(tiny_model, tmp_path, page_of):
    def fault(name, value, positions):
        return np.where(((positions.requests > positions.requests[0]) & (positions == 3))[:, None], 0, value)

    def trace(llm, name):
        with llm.trace(tmp_path / name, taps="out"):
            llm.generate([[1] * 8, [2] * 8], SamplingParams(temperature=0, max_tokens=1), use_tqdm=False)

    with LLM(tiny_model, dtype="float32") as llm:
        trace(llm, "a")
        llm.hook("layers.0.final_out", fault)
        trace(llm, "b")
    [heat_map] = page_of("diff", tmp_path / "a", tmp_path / "b", status=1).all("svg", "map")
    assert marked_cell(heat_map) == ("layers.0.out", (8 + 3.5) / 16)


def test_94_layers_fit_two_screens_and_get_a_close_up(diff_page):
    stages = [
        "x_input",
        "q_roped",
        "k_roped",
        "v",
        "qkv",
        "latent",
        "index_q",
        "index_k",
        "attn_out",
        "final_out",
        "out",
    ]
    a = {f"layers.{layer}.{stage}": values(128, 2) for layer in range(94) for stage in stages}
    page = diff_page(a, a | {"layers.70.v": -values(128, 2)})
    overview, close_up = page.all("svg", "map")
    assert int(overview.attributes["height"]) < 1100
    assert len(page.descendants) < 20 * len(a)  # and so no element for each cell
    assert marked_cell(overview) == marked_cell(close_up) == ("layers.70.v", 0.5 / 128)
    shown, folded = page.all("table", "stages")
    assert [row[-1] for row in shown.rows()[-6:]] == ["ok", "ok", *["inherited"] * 4]
    assert {row[-1] for row in folded.rows()} == {"inherited"} and page.all("details")[0].all("table")
    assert "layer 70" in [label.text for label in overview.all("text", "name")]
    assert {f"layers.70.{stage}" for stage in stages} < {label.text for label in close_up.all("text")}


def test_check_states_its_causes_and_notes_before_the_map(tiny_model, tmp_path, page_of):
    raw = tmp_path / "raw"
    assert main(["trace", str(tiny_model), "--tokens", "5,9,2,7,1,3", "--format", "raw", "-o", str(raw)]) == 0
    (raw / "final_out.bin").write_bytes(bytes((raw / "final_out.bin").stat().st_size))
    (raw / "w_input_norm.bin").unlink()
    page = page_of("check", raw, "--partial", status=1)
    verdict, cause, *notes = (line.text for line in page.all("div")[0].all("p"))
    assert verdict.startswith("First divergence: layers.0.final_out")
    assert cause.startswith("Likely cause in layers.0.final_out: it is all zeros")
    assert "w_input_norm" in "".join(notes)


def test_names_and_paths_stay_text_in_a_report(tmp_path, page_of):
    a = tmp_path / MARKUP / os.fsdecode(b"\xff")
    a.parent.mkdir(parents=True)
    names = [MARKUP, f"layers.0.{MARKUP}", "a\0\x1b"]
    save_file({name: values(2, 4) for name in [*names, f"alone{MARKUP}"]}, tmp_path / "a")
    (tmp_path / "a").rename(a)
    save_file({name: -values(2, 4) for name in names}, tmp_path / "b")
    page = page_of("diff", a, tmp_path / "b", status=1)
    title = f"{tmp_path}/b against {tmp_path}/{MARKUP}/\ufffd"
    assert page.all("title")[0].text == page.all("h1")[0].text == title
    assert {row[0] for row in page.rows()} == {*names[:2], "a\ufffd\ufffd"}
    assert f"First divergence: {MARKUP}" in page.all("div", "verdict")[0].text
    assert f"not compared: alone{MARKUP}" in page.all("div", "verdict")[0].text


@pytest.mark.parametrize("flags", [[], ["--raw"], ["--max-tokens", 1]])
@pytest.mark.parametrize("pieces", [False, True])
def test_even_attention_looks_even_whatever_a_spans_length(flags, pieces, tmp_path, page_of):
    folder = scripted_model(tmp_path / "model", [*b"749", END])  # its scores are all 0
    if pieces:
        write_piece_tokenizer(folder, chat_template=TEMPLATE)
    page = page_of("needle", folder, "--length", "120,500", "--depth", "0,0.5,1", *flags, status=1)
    assert page.all("table", "grid")[0].rows() == [["✗ missed"] * 3] * 2
    assert len(page.all("section")) == 6
    for trial in page.all("section"):
        assert {row[3] for row in trial.rows()} == {"1.00×"}
        assert len(set(shades(trial.all("svg", "map")[0]).flat)) == 1
        assert sum(float(row[2].rstrip("%")) for row in trial.rows()) == pytest.approx(100, abs=0.3)
        named = {row[0]: row for row in trial.rows() if row[0] != "filler"}
        assert list(named) == ["first", "needle", "question", "answer"][: 3 if 1 in flags else 4]
        assert named["first"][1] == "0"
        assert re.fullmatch("T?he secret number is 7492.", named["needle"][4])
        assert named["question"][4].startswith("↵↵What is the secret number?")


@pytest.mark.parametrize(("family", "attending"), [("qwen3", [0, 1]), ("qwen3_5_text", [1])])
def test_the_fractions_of_attention_are_those_of_transformers(family, attending, tmp_path, page_of):
    folder = with_tokenizer(random_checkpoint(family, tmp_path / "weights"), tmp_path / "model")
    page = page_of("needle", folder, "--length", 300, "--max-tokens", 5, "--dtype", "float32", status=1)

    with LLM(folder, dtype="float32") as llm:
        ids = llm.tokenizer.encode(generate_needle_prompt(llm.tokenizer, 300)[0])
        [out] = llm.generate([ids], SamplingParams(temperature=0, max_tokens=5), use_tqdm=False)
    model = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    with torch.no_grad():
        layers = model(torch.tensor([ids + out["token_ids"][:-1]]), output_attentions=True).attentions
    percent = 100 * torch.cat(layers)[:, :, len(ids) - 1 :].mean(dim=1).numpy()  # [layers, tokens, keys]

    def number(text):
        return float(re.search(r"([\d.]+)%", text)[1])

    spans = [np.array(row[1].split("–"), int)[[0, -1]] for row in page.rows()]
    expected = [percent[..., first : last + 1].sum(axis=2).mean() for first, last in spans]
    assert [number(row[2]) for row in page.rows()] == pytest.approx(expected, abs=0.006)
    start = next(at for at in range(len(ids)) if ids[at : at + 11] == [*b" The secret"])
    on_needle = percent[..., start : start + len(" The secret number is 7492.")].sum(axis=2)
    assert [number(bar.text) for bar in page.all("rect", "bar")] == pytest.approx(
        on_needle.mean(1), abs=0.006
    )
    assert [bar.text.partition(":")[0] for bar in page.all("rect", "bar")] == [
        f"layer {n}" for n in attending
    ]
    assert [number(token.text) for token in page.all("li")] == pytest.approx(on_needle.mean(0), abs=0.051)


def test_prompts_answers_and_paths_stay_text_in_a_needle_page(tmp_path, page_of):
    folder = scripted_model(
        tmp_path / "model", [AB, CD, END], chat_template=MARKUP[:24] + "{{ messages[0].content }}"
    )
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    vocab = tokenizer["model"]["vocab"]
    vocab[MARKUP.replace(" ", "Ġ")] = vocab.pop("cd")
    tokenizer["model"]["merges"].pop()
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    link = tmp_path / MARKUP / os.fsdecode(b"\xff")
    link.parent.mkdir(parents=True)
    link.symlink_to(folder)

    value = MARKUP[:37]
    page = page_of("needle", link, "--length", 1200, "--value", value, status=0)
    assert page.all("title")[0].text == f"Needle test of {tmp_path}/{MARKUP}/\ufffd"
    assert page.all("strong")[0].text == f"Found {value} in 1 of 1 prompt."
    assert page.all("samp", "answer")[0].text == f"ab{MARKUP}"
    assert [token.all("samp")[0].text for token in page.all("li")] == ["ab", MARKUP, "<|end|>"]
    assert [row[4] for row in page.rows() if row[0] == "needle"] == [f"The secret number is {value}."]
    assert "".join(row[4] for row in page.rows()).startswith(MARKUP[:16])


def test_a_page_changes_no_result_of_needle(tiny_model, tmp_path, capsys):
    folder = with_tokenizer(tiny_model, tmp_path / "model")
    command = ["needle", str(folder), "--length", "400", "--depth", "0.5,1", "--max-tokens", "4", "--json"]
    results = []
    for flags in ([], ["--html", str(tmp_path / "page.html")]):
        assert main([*command, *flags]) == 1
        trials = json.loads(capsys.readouterr().out)["trials"]
        results.append([{key: item for key, item in one.items() if "second" not in key} for one in trials])
    assert results[0] == results[1]


@pytest.mark.parametrize("command", [["needle", "./none"], ["diff", "none", "none"], ["check", "./none"]])
def test_the_path_is_tried_first_and_left_as_it_was(command, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "old").touch()
    (tmp_path / "link").symlink_to("nowhere")
    for path in ["no/page.html", ".", "old/page.html", "x" * 300, ""]:
        assert main([*command, "--html", path]) == 2
        assert "argument --html" in capsys.readouterr().err
    for path in ["old", "new", "link"]:
        assert main([*command, "--html", path]) == 2
        assert "none" in capsys.readouterr().err
    assert (sorted(os.listdir()), (tmp_path / "old").read_text()) == (["link", "old"], "")
