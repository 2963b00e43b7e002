"""Texts to store, and a look into a kv_dir that does not go through Farspan. A token is a byte."""

import json
import random
import struct

from text_models import AB, CD

_LETTERS = "efghijklmnopqrstuvwxyz"  # The tokenizer merges none of these.


def prose(seed, length):
    draw = random.Random(seed)
    words = ("".join(draw.choices(_LETTERS, k=draw.randint(2, 8))) for _ in range(length))
    return " ".join(words)[: length - 1] + "."


def write(folder, name, text):
    (folder / name).write_text(text)
    return folder / name


def entries(kv_dir, pattern="*.*"):
    return sorted((kv_dir / "farspan-kv").glob(pattern))


def traces(kv_dir, text, length=12):
    """The files that hold so many characters of the text in a row, as text or as token ids."""
    stretches = {text[start : start + length].encode() for start in range(len(text) - length + 1)}

    def holds(path):
        content = path.read_bytes()
        if content.startswith(b"FARSPAN\n"):
            [pages] = struct.unpack_from("<I", content, 12)
            ids = struct.unpack_from(f"<{128 * pages}i", content, 248)
            content = b"".join(
                bytes([one]) if one < 256 else {AB: b"ab", CD: b"cd"}.get(one, b"") for one in ids
            )
        return any(content[start : start + length] in stretches for start in range(len(content)))

    return [path for path in kv_dir.rglob("*") if path.is_file() and holds(path)]


class Commands:
    """The commands, for one model and one kv_dir."""

    def __init__(self, cli, model, kv_dir):
        self.cli, self.model, self.kv_dir = cli, model, kv_dir

    def read(self, *words, status=0):
        shown = self.cli("read", self.model, *words, *self._flags(), status=status)
        return shown.err if status else json.loads(shown.out)

    def ask(self, *words, question="Who?", status=0):
        answer = ["--max-tokens", 2, "--logprobs", 2, "--no-stdin"]
        shown = self.cli("run", self.model, question, *words, *answer, *self._flags(), status=status)
        return shown.err if status else json.loads(shown.out) | {"notes": shown.err}

    def rows(self):
        return json.loads(self.cli("cache", "list", self.kv_dir, "--json").out)["documents"]

    def remove(self, name, status=0):
        return self.cli("cache", "remove", self.kv_dir, name, status=status)

    def is_ready(self, name):
        """Whether a question finds all whole pages of a document, with none computed first."""
        [row] = [row for row in self.rows() if row["name"] == name]
        answer = self.ask("--doc", name)
        return answer["cached_tokens"] >= row["tokens"] // 128 * 128 and "computed" not in answer["notes"]

    def _flags(self):
        return ["--kv-dir", self.kv_dir, "--threads", 1, "--json"]
