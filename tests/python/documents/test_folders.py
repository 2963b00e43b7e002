"""Which files a folder or a pattern gives, in which order, and under which names."""

import os
import subprocess
from pathlib import Path

import pytest
from document_files import pdf

from farspan import Document, read_documents


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    return tmp_path / "here"


def write(*paths, content=None):
    for path in map(Path, paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content or os.fsencode(path))


def names(*paths):
    return [document.name for document in read_documents(paths)]


def test_a_folder_is_sorted_and_each_file_goes_in_once():
    write("d/b.py", "d/a/z.md", "d/a.txt", "d/C")
    os.symlink("d/b.py", "alias")
    assert names("d/b.py", "d", "./d/a.txt", "alias") == ["d/b.py", "d/C", "d/a/z.md", "d/a.txt"]
    assert read_documents(Path("d/C")) == [Document("d/C", "d/C", path="d/C")]


def test_what_is_skipped_is_counted_in_one_note(caplog):
    write("d/a.txt", "d/.env", "d/.cache/x", "d/~$a.docx", "d/x.log", "outside")
    write("d/photo.png", "d/old.doc", content=b"\0\1")
    write("d/.gitignore", content=b"\xef\xbb\xbf*.log\r\n!\r\n")
    write("d/wide.txt", content="Wide".encode("utf-16"))
    os.symlink("..", "d/loop"), os.symlink("../outside", "d/out"), os.symlink("self", "d/self")
    os.mkfifo("d/pipe")
    assert names("d") == ["d/a.txt", "d/wide.txt"]
    assert caplog.messages == [
        "farspan: skipped 2 binary (old.doc, photo.png), 4 hidden (.cache, .env, .gitignore, ...), "
        "1 ignored (x.log), 3 linked (loop, out, self), 1 special (pipe)"
    ]
    assert names("d/.env", "d/x.log", "d/out") == ["d/.env", "d/x.log", "d/out"]


def test_a_folder_has_what_git_does_not_ignore():
    subprocess.run(["git", "init", "-q"], check=True)
    rules = {
        ".gitignore": "*.log\n/top\nbuild/\nsrc/gen/*\n!src/gen/keep\n**/tmp/**\n!**/tmp/keep\nout\n",
        ".git/info/exclude": "private\n",
        "src/.gitignore": "!wanted.log\n/local\n!out/\n",
        "src/all/.gitignore": "*\n!*/\n!*.c\n",
    }
    for path, text in rules.items():
        write(path, content=text.encode())
    files = (
        "a a.log wanted.log top local private build/a gen/a gen/keep tmp/a tmp/keep out/a all/b/a.c all/b/a.h"
    )
    write(*(f"{folder}/{file}" for folder in (".", "src", "src/deep") for file in files.split()))
    for folder in (".", "src", "src/deep"):
        command = ["git", "-c", "core.excludesFile=", "ls-files", "--others", "--exclude-standard", folder]
        listed = subprocess.check_output(command, text=True).split()
        assert set(names(folder)) == {path for path in listed if not path.endswith(".gitignore")}
    assert names("src/build") == ["src/build/a"]


def test_rules_end_at_a_repositorys_edge():
    write(".gitignore", content=b"*.md")
    write("plain/a.md", "repository/a.md", "repository/.git/HEAD")
    assert names("plain") == ["plain/a.md"]
    assert names(".") == ["repository/a.md"]


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("*.md", ["[x].md", "a.md"]),
        ("[x].md", ["[x].md"]),
        ("d/*", ["d/b.md", "d/c.txt", "d/e/f.md"]),
        ("**/*.md", ["[x].md", "a.md", "d/b.md", "d/e/f.md"]),
        ("?/**/[cf].*", ["d/c.txt", "d/e/f.md"]),
        ("d/e/**", ["d/e/f.md"]),
    ],
)
def test_patterns(pattern, expected):
    write("a.md", "[x].md", ".h.md", "d/b.md", "d/c.txt", "d/e/f.md", "d/.venv/g.md")
    write("d/photo", content=b"\0")
    os.symlink("..", "d/e/loop")
    assert names(pattern) == expected


def test_names_tell_no_more_of_the_path_than_they_must(here):
    write("a.txt", "d/e/b.txt", "../2023/r.txt", "../2024/r.txt", "r.txt")
    assert names("./d//e/../e/b.txt", here / "a.txt") == ["d/e/b.txt", "a.txt"]
    assert names(here / "d") == names("../here/d/") == names(f"{here}/d/**/*.txt") == ["d/e/b.txt"]
    assert names("../*/r.txt") == ["2023/r.txt", "2024/r.txt", "here/r.txt"]
    assert names("r.txt", "../2023/r.txt") == ["r.txt", "2023/r.txt"]
    assert read_documents("../here/a.txt")[0].path == "../here/a.txt"


def test_a_name_is_printable_text():
    write("d/é\x1b[2J\n.txt", os.fsdecode(b"d/\xe9"), content=b"x")
    assert names("d") == ["d/é\\x1b[2J\\n.txt", "d/\\xe9"]


@pytest.mark.parametrize(
    ("path", "error", "message"),
    [
        ("missing", FileNotFoundError, "missing"),
        ("*.pdf", FileNotFoundError, r"\*\.pdf"),
        ("**/*.epub", FileNotFoundError, r"\*\.epub"),
        ("pictures", ValueError, r"no text in pictures; skipped 1 binary \(a.png\)"),
        ("scans", OSError, "scans/a.pdf has no text"),
        ("legacy", OSError, "legacy/a.txt is not UTF-8 text: .* in line 2; .*encoding="),
        ([], ValueError, "paths must be"),
        ([5], ValueError, "paths must be a path"),
    ],
)
def test_refusals(path, error, message):
    write("pictures/a.png", content=b"\0")
    write("scans/a.pdf", content=pdf(""))
    write("legacy/a.txt", content=b"one\ncaf\xe9 noir")
    with pytest.raises(error, match=message):
        read_documents(path)
