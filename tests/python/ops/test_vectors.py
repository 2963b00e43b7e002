"""`farspan vectors`: its files say all that a port needs, and `farspan diff` judges the port."""

import itertools
import json
import math
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from float64_attention import assert_near, attend_each, causal, counted, positions
from on_gpu import cpu_only
from paging import dequantise
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import farspan
from farspan.cli import main

pytestmark = cpu_only

ATTENTION = [
    "mla_attention-mtp2-h8-bf16",
    "mla_attention-mixed4-h2-fp16",
    "mla_attention-sparse-h8-bf16",
    *(f"paged_attention-{label}-bf16" for label in ("gqa", "mqa", "window", "sink")),
    "paged_attention-mha-fp16",
    "merge-plain-fp16",
    "merge-sink-bf16",
    "compressed_attention-csa-scales7-bf16",
    "compressed_attention-hca-scales1-fp16",
]
INDEXER = [f"index_topk-ratio{ratio}-{dtype}" for ratio in (1, 4) for dtype in ("bf16", "fp16")]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vectors") / "not" / "there"
    assert main(["vectors", str(folder), "-q", "--cases", ",".join(ATTENTION + INDEXER)]) == 0
    return folder


class Port:
    """Knows a case from its file of inputs alone, and computes in float64."""

    def __init__(self, folder, name):
        self.expected = folder / f"{name}.expected.safetensors"
        inputs = folder / f"{name}.inputs.safetensors"
        self.given = load_file(inputs)
        with safe_open(inputs, "pt") as file:
            metadata = file.metadata()
        assert (metadata.pop("format"), metadata.pop("version")) == ("farspan-vectors", "1")
        self.run, self.dtype = getattr(self, metadata.pop("op")), getattr(torch, metadata.pop("precision"))
        self.given |= {key: json.loads(number) for key, number in metadata.items()}
        self.lens = [self.given[key].tolist() for key in ("seq_lens", "query_lens") if key in self.given]

    def rows(self, cache, table="block_table", ratio=1):
        """Of each sequence. All other rows must be NaN."""
        if cache in self.given:
            pages = self.given[cache]
        else:
            codes, rope, scales = (self.given[f"{cache}.{part}"] for part in ("codes", "rope", "scales"))
            flat = codes.flatten(0, 1), rope.flatten(0, 1), scales.view(codes.shape[:2].numel(), -1)
            pages = dequantise(*flat).unflatten(0, codes.shape[:2])
        tables = zip(self.given[table], self.lens[0], strict=True)
        rows = [pages[row].flatten(0, 1)[: length // ratio] for row, length in tables]
        assert (~pages.isnan()).sum() == sum(part.numel() for part in rows) < pages.numel()
        return rows

    def chosen(self, ratio=1):
        lists = self.given["indices"].flatten(1).split(self.lens[1])
        return [counted(indices, n // ratio) for indices, n in zip(lists, self.lens[0], strict=True)]

    def attend(self, q, keys, values, counts):
        assert q.dtype == self.dtype
        return attend_each(q, self.lens[1], keys, values, counts, self.given["scale"], self.given.get("sink"))

    def paged_attention(self):
        counts = [causal(*lens, self.given.get("window", math.inf)) for lens in zip(*self.lens, strict=True)]
        return self.attend(self.given["q"], self.rows("k_cache"), self.rows("v_cache"), counts)

    def mla_attention(self):
        q, latents = torch.cat([self.given["q_nope"], self.given["q_rope"]], 2), self.rows("latent_cache")
        keys = [torch.cat(parts, 2) for parts in zip(latents, self.rows("rope_cache"), strict=True)]
        return self.attend(q, keys, latents, self.chosen())

    def compressed_attention(self):
        ratio, batch = self.given["ratio"], list(zip(*self.lens, strict=True))
        sources = zip(self.rows("entries", ratio=ratio), self.rows("window", "window_table"), strict=True)
        rows = [torch.cat(parts)[:, None] for parts in sources]
        if "indices" in self.given:
            entries = self.chosen(ratio)
        else:
            entries = [torch.arange(n // ratio) < (positions(n, new) + 1) // ratio for n, new in batch]
        recent = [causal(*lens, self.given["window_size"]) for lens in batch]
        counts = [torch.cat(parts, 1) for parts in zip(entries, recent, strict=True)]
        return self.attend(self.given["q"], rows, rows, counts)

    def merge(self):
        lses = self.given["lses"].double()
        lse = lses.logsumexp(0)
        total = torch.logaddexp(lse, self.given["sink"].double()) if "sink" in self.given else lse
        return ((lses - total).exp()[..., None] * self.given["outs"].double().nan_to_num()).sum(0), lse

    def index_topk(self, rounding=torch.float64):
        """`rounding` is that of each product and each score."""
        k, ratio = self.given["k"], self.given["ratio"]
        queries = zip(self.given["q"].double(), self.given["weights"], strict=True)
        lists = []
        for keys, *lens in zip(self.rows("key_cache", ratio=ratio), *self.lens, strict=True):
            for position in positions(*lens):
                q, weights = next(queries)
                terms = (keys[: (int(position) + 1) // ratio].double() @ q.T).relu()
                scores = (terms.to(rounding).double() @ weights.to(rounding).double()).to(rounding)
                best = scores.topk(min(k, len(scores))).indices.sort().values
                lists.append(torch.nn.functional.pad(best, (0, k - len(best)), value=-1))
        return torch.stack(lists).int()

    def verdict(self, path, **results):
        save_file({name: result.contiguous() for name, result in results.items()}, path)
        return main(["diff", str(self.expected), str(path)])


@pytest.mark.parametrize("name", ATTENTION)
def test_float64_gives_the_expected_results_and_passes_once_rounded(folder, name, tmp_path):
    port = Port(folder, name)
    out, lse = port.run()
    expected = load_file(port.expected)
    assert expected["out"].dtype == torch.float32
    assert_near((expected["out"], expected["lse"]), (out, lse))
    assert port.verdict(tmp_path / "mine", out=out.to(port.dtype), lse=lse.float()) == 0
    assert port.verdict(tmp_path / "mine", out=out.to(port.dtype), lse=lse.float() / math.log(2)) == 1


@pytest.mark.parametrize(
    ("name", "argument", "wrong"),
    [
        ("mla_attention-mtp2-h8-bf16", "scale", lambda _: 512**-0.5),
        ("mla_attention-mixed4-h2-fp16", "indices", lambda indices: indices.clamp(min=0)),
        ("paged_attention-window-bf16", "window", lambda window: window + 1),
        ("paged_attention-sink-bf16", "sink", lambda _: None),
        ("merge-sink-bf16", "sink", lambda sink: sink + math.log(3)),
        ("compressed_attention-csa-scales7-bf16", "entries.scales", lambda scales: scales.roll(1, 2)),
        ("compressed_attention-hca-scales1-fp16", "window_size", lambda size: size - 1),
    ],
)
def test_a_wrong_port_fails(folder, name, argument, wrong, tmp_path):
    port = Port(folder, name)
    port.given[argument] = wrong(port.given[argument])
    assert port.verdict(tmp_path / "mine", out=port.run()[0].to(port.dtype)) == 1


@pytest.mark.parametrize("name", INDEXER)
def test_no_rounding_changes_the_indexers_choice(folder, name, tmp_path):
    port = Port(folder, name)
    expected = load_file(port.expected)["indices"]
    assert torch.equal(port.run(), expected)
    assert torch.equal(port.run(torch.bfloat16), expected)
    assert port.verdict(tmp_path / "mine", indices=expected.flip(1)) == 0
    port.given["weights"] = port.given["weights"].abs()
    assert port.verdict(tmp_path / "mine", indices=port.run()) == 1


def test_a_case_has_the_same_bytes_by_itself_and_needs_no_pytorch(folder, tmp_path):
    name = "compressed_attention-csa-scales7-bf16"
    script = "import sys; sys.modules.update(torch=None, safetensors=None); import farspan.__main__"
    command = [sys.executable, "-c", script, "vectors", tmp_path, "--cases", name, "--json"]
    environment = os.environ | {"PYTHONPATH": str(Path(farspan.__file__).parents[1])}
    report = json.loads(subprocess.run(command, env=environment, capture_output=True, check=True).stdout)
    files = list(tmp_path.iterdir())
    assert len(files) == 2
    assert all(file.read_bytes() == (folder / file.name).read_bytes() for file in files)
    assert report["bytes"] == sum(file.stat().st_size for file in files)
    assert report["cases"] == [{"name": name, "op": "compressed_attention", "dtype": "bfloat16"}]


def test_the_list(tmp_path, capsys):
    assert main(["vectors", str(tmp_path / "unused"), "--list"]) == 0
    names = capsys.readouterr().out.split()
    assert len(set(names)) == len(names)
    assert not (tmp_path / "unused").exists()
    assert main(["vectors", "--list", "--json", "--cases", "mla*-decode16-*, *decode16-h8*"]) == 0
    listed = [case["name"] for case in json.loads(capsys.readouterr().out)["cases"]]
    matrix = itertools.product((8, 4, 2), ("bf16", "fp16"))
    assert listed == [f"mla_attention-decode16-h{heads}-{dtype}" for heads, dtype in matrix]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["new", "--cases", "merge*,nope"], "no case matches 'nope'"),
        (["new", "--cases", ""], "no case matches ''"),
        ([], "give the DIR"),
        (["file"], "DIR must be a folder"),
        (["file/below"], "Not a directory"),
    ],
)
def test_bad_input(arguments, cause, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("file").touch()
    assert main(["vectors", *arguments]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert cause in line
    assert os.listdir() == ["file"]
