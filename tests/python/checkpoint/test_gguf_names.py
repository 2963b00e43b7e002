"""Which GGUF file a folder or a hub name stands for. The files here are never opened."""

import pytest
from mock_hub import mock_hub

from farspan._sources import find_model, find_tokenizer
from farspan._sources.gguf_names import choose
from farspan.cli._input import names_a_file

PARTS = ["Q8_0/M-Q8_0-00001-of-00002.gguf", "Q8_0/M-Q8_0-00002-of-00002.gguf"]
NO_MODELS = ["mmproj-F16.gguf", "M-mmproj-Q5_0.gguf", "imatrix_maker.gguf", "README.md"]
NO_MODELS += [f"{draft}-M-Q4_K_M.gguf" for draft in ("mtp", "eagle3", "dflash", "dspark")]
FILES = ["M-BF16.gguf", "M-Q4_K_M.gguf", "M-UD-Q4_K_M.gguf", "M-UD-Q2_K_XL.gguf", *PARTS, *NO_MODELS]
TAGS = "BF16, Q4_K_M, Q8_0, UD-Q2_K_XL, UD-Q4_K_M"


@pytest.mark.parametrize(
    ("tag", "file"),
    [
        ("Q4_K_M", "M-Q4_K_M.gguf"),
        ("ud-q4_k_m", "M-UD-Q4_K_M.gguf"),
        ("Q2_K_XL", "M-UD-Q2_K_XL.gguf"),
        ("bf16", "M-BF16.gguf"),
        ("Q8_0", PARTS[0]),
        ("M-Q4_K_M.gguf", "M-Q4_K_M.gguf"),
        (PARTS[1], PARTS[0]),
    ],
)
def test_a_tag_names_one_file(tag, file):
    assert choose("repo", FILES, tag) == choose("repo", FILES[::-1], tag) == file


@pytest.mark.parametrize("tag", ["F16", "Q4_K", "Q2_K", "K_M", "Q5_0", "M"])
def test_a_tag_that_is_only_similar_is_refused_with_those_that_exist(tag):
    with pytest.raises(ValueError, match=f"no GGUF file with the tag '{tag}'; .*repo:TAG.* one of {TAGS}$"):
        choose("repo", FILES, tag)


@pytest.mark.parametrize(
    ("tag", "file"),
    [
        ("Q4_0", "llama-2-7b.Q4_0.gguf"),
        ("Q4_K_M", "m.i1-Q4_K_M.gguf"),
        ("Q4_K_M", "m_q4_k_m_imat.GGUF"),
        ("IQ4_XS", "m-Imatrix-IQ4_XS.gguf"),
        ("IQ4_XS", "m-MTP-IQ4_XS.gguf"),
        ("F16", "m-fp16.gguf"),
        ("Q6_K", "m-BF16-Q6_K.gguf"),
        ("Q6_K", "Q6_K/model.gguf"),
        ("MXFP4_MOE", "m-MXFP4_MOE.gguf"),
    ],
)
def test_the_ways_in_which_files_are_named(tag, file):
    assert choose("repo", ["m-BF16.gguf", "m-Q4_0_4_4.gguf", file], tag) == file


def test_a_tag_of_two_models_is_refused_but_not_of_one_that_is_also_there_in_parts():
    assert choose("repo", ["m-q8_0-00001-of-00002.gguf", "m-q8_0.gguf"], "Q8_0") == "m-q8_0.gguf"
    files = ["m-1B-Q8_0.gguf", "m-3B-Q8_0.gguf", "m-3B-F16.gguf"]
    with pytest.raises(ValueError, match=r"several .* one of m-1B-Q8_0\.gguf, m-3B-Q8_0\.gguf$"):
        choose("repo", files, "Q8_0")
    assert choose("repo", files, "3b-q8_0") == files[1]


def fill(folder, files):
    for file in files:
        (folder / file).parent.mkdir(exist_ok=True)
        (folder / file).touch()


def test_a_folder_stands_for_its_only_model(tmp_path):
    fill(tmp_path, [*PARTS, *NO_MODELS, "config.json", "backup/old.gguf"])
    assert find_model(tmp_path) == tmp_path / PARTS[0]
    fill(tmp_path, FILES)
    with pytest.raises(ValueError, match=f"several GGUF models; .* one of {TAGS}$"):
        find_model(tmp_path)
    fill(tmp_path, ["model.safetensors"])
    assert find_model(tmp_path) == tmp_path
    assert find_model(f"{tmp_path}:bf16") == tmp_path / "M-BF16.gguf"
    with pytest.raises(ValueError, match="revision must be None"):
        find_model(f"{tmp_path}:bf16", "main")


def test_a_model_after_the_files_of_a_prompt_is_not_one_of_them(tmp_path):
    fill(tmp_path, ["a.gguf", "a.txt"])
    (tmp_path / "blob").write_bytes(b"GGUF")
    names = ["", "a.gguf", "blob", "a.txt"]
    assert [names_a_file(str(tmp_path / name)) for name in names] == [False, False, False, True]


@pytest.fixture
def hub(tmp_path):
    with mock_hub(tmp_path / "cache") as hub:
        hub.files = {file: file.encode() for file in [*FILES, "config.json"]}
        yield hub


@pytest.mark.parametrize(
    ("name", "files"),
    [("maker/model:q8_0", PARTS), ("maker/model:Q2_K_XL", [FILES[3]]), ("maker/model", ["M-Q4_K_M.gguf"])],
)
def test_only_the_named_file_is_downloaded_and_then_needs_no_hub(hub, name, files):
    path = find_model(name)
    assert (path.read_text(), sorted(set(hub.served))) == (files[0], files)
    hub.requests = 0
    assert (find_model(name), hub.requests) == (path, 0)


def test_what_is_downloaded_does_not_pass_for_what_is_not(hub):
    find_model("maker/model:UD-Q4_K_M")
    assert find_model("maker/model:Q4_K_M").name == "M-Q4_K_M.gguf"
    second = find_model("maker/model:Q8_0").parent.parent / PARTS[1]
    second.unlink()
    find_model("maker/model:Q8_0")
    assert second.exists()
    hub.files["M-Q6_K.gguf"] = b"new"
    assert find_model("maker/model:Q6_K").read_text() == "new"


def test_a_branch_is_followed_while_the_hub_answers(hub, caplog):
    old = find_model("maker/model:BF16")
    hub.files |= {"M-BF16.gguf": b"mended", "CHANGES": b""}
    hub.is_down = True
    assert find_model("maker/model:BF16", "main") == old
    assert "using the downloaded" in caplog.text
    with pytest.raises(OSError, match="could not be fetched from the hub"):
        find_model("maker/model:Q8_0")
    hub.is_down = False
    assert find_model("maker/model:BF16", "main").read_text() == "mended"


def test_a_refusal_downloads_nothing(hub):
    with pytest.raises(ValueError, match=f"maker/model has no GGUF file with the tag 'F16'.* one of {TAGS}$"):
        find_model("maker/model:F16")
    with pytest.raises(ValueError, match="tokenizer must be a hub name without a tag"):
        find_tokenizer("maker/model:BF16")
    del hub.files[PARTS[1]]
    with pytest.raises(FileNotFoundError, match=f"lacks {PARTS[1]}"):
        find_model("maker/model:Q8_0")
    hub.files = dict.fromkeys(["M-BF16.gguf", "M-Q6_K.gguf"], b"")
    with pytest.raises(ValueError, match=r"several GGUF models; .* one of BF16, Q6_K$"):
        find_model("maker/model")
    assert hub.served == []
