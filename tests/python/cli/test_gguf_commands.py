"""A GGUF model with its text, by each of its names, in Python, the commands and the server."""

import hashlib
import json

import pytest
from gguf_files import random_contents
from gguf_vocabularies import KEY, tokenizer_keys, write_keys
from mock_hub import mock_hub
from serving import serving
from text_models import START, VOCAB_SIZE, write_byte_tokenizer

from farspan import LLM, SamplingParams
from farspan._recommended import recommended_sampling
from farspan._sources import hub_gguf, ollama

QUESTION = [{"role": "user", "content": "Hi"}]
BRIEF = "{% for turn in messages %}[{{ turn.role }} {{ turn.content }}]{% endfor %}"
SAMPLING = {"general.sampling.temp": 0.6, "general.sampling.top_k": 20}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return write_byte_tokenizer(tmp_path_factory.mktemp("original"))


@pytest.fixture
def write(original, tmp_path):
    """Writes a small Qwen3 with the byte-level tokenizer. A key that is given as None is left out."""

    def write(keys=(), name="model/m-Q8_0.gguf", **options):
        contents = random_contents("qwen3", "Q8_0")
        contents.keys |= tokenizer_keys(original, padded_to=VOCAB_SIZE) | dict(keys)
        contents.keys = {key: value for key, value in contents.keys.items() if value is not None}
        return contents.write(tmp_path / name, **options)

    return write


def answer(cli, model, *flags):
    return json.loads(cli("run", model, "Hi", "--max-tokens", 12, "--no-stdin", "--json", *flags).out)


def prompt_of(llm, messages=QUESTION):
    return llm.tokenizer.apply_chat_template(messages, tokenize=False)


def test_each_command_takes_a_file(write, cli, tmp_path):
    path = write()
    with LLM(path.parent) as llm:
        [expected] = llm.chat(QUESTION, SamplingParams(temperature=0, max_tokens=12), use_tqdm=False)
        assert (llm.path, llm.folder) == (path, path.parent)
    assert answer(cli, path, "--kv-dir", tmp_path / "kv")["text"] == expected["text"]
    shown = json.loads(cli("info", path, "--json").out)["model"]
    assert (shown["file"], shown["chat_template"]) == (path.name, True)
    assert json.loads(cli("plan", path, "--json").out)["kv_bytes_per_token"] == shown["kv_bytes_per_token"]
    assert "stored (Q8_0 " in cli("plan", path).out
    assert "decode" in cli("bench", path, "--length", 16, "--repeats", 1).out
    assert not json.loads(cli("needle", path, "--length", 300, "--json", status=1).out)["found"]
    assert "nothing to refresh" in cli("cache", "refresh", tmp_path / "kv", path).out
    for name in "ab":
        cli("trace", path, "--prompt", "Hi", "--no-stdin", "-o", tmp_path / name)
    assert json.loads(cli("diff", tmp_path / "a", tmp_path / "b", "--json").out)["agree"]


def test_sampling_defaults_come_from_the_file(write, cli, caplog):
    greedy, path = answer(cli, write()), write(SAMPLING | {"general.sampling.mirostat": 2})
    assert recommended_sampling(path) == {"temperature": 0.6, "top_k": 20, "do_sample": True}
    assert "sets mirostat, which is not supported" in caplog.text
    sampled = answer(cli, path, "--seed", 1)["token_ids"]
    assert sampled == answer(cli, path, "--seed", 1, "--temperature", 0.6, "--top-k", 20)["token_ids"]
    assert sampled != greedy["token_ids"] == answer(cli, path, "--temperature", 0)["token_ids"]


@pytest.mark.parametrize("keys", [{KEY + "pre": "falcon"}, {KEY + "model": "none"}])
def test_another_tokenizer_serves_where_the_files_does_not(write, original, cli, tmp_path, keys):
    expected, path = answer(cli, write())["token_ids"], write(keys)
    assert "--tokenizer" in cli("run", path, "Hi", "--no-stdin", status=2).err
    assert answer(cli, path, "--tokenizer", original)["token_ids"] == expected
    cli("trace", path, "--prompt", "Hi", "--no-stdin", "--tokenizer", original, "-o", tmp_path / "trace")


def test_any_model_takes_a_tokenizer_and_a_template(tiny_model, original, write, tmp_path):
    (tmp_path / "brief.jinja").write_text(BRIEF)
    for tokenizer, template in [(original, BRIEF), (write(), tmp_path / "brief.jinja")]:
        with LLM(tiny_model, tokenizer=tokenizer, chat_template=str(template)) as llm:
            assert prompt_of(llm) == "[user Hi]"


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"chat_template": "missing.jinja"}, "chat_template must be a Jinja template, or a file that exists"),
        ({"chat_template": "{{ .Prompt }}"}, "the chat template is not valid"),
        ({"chat_template": BRIEF}, "chat_template cannot be used: .* has no tokenizer.json"),
        ({"tokenizer": "."}, r"^\. has no tokenizer.json"),
        ({"tokenizer": 5}, "tokenizer must be a folder"),
    ],
)
def test_a_tokenizer_or_template_that_cannot_be_used_is_refused(
    tiny_model, keywords, cause, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    with pytest.raises((ValueError, FileNotFoundError), match=cause):
        LLM(tiny_model, **keywords)


@pytest.fixture
def hub(write, tmp_path, monkeypatch):
    """Has a model in several parts, each of which is longer than what is fetched for its header."""
    monkeypatch.setattr(hub_gguf, "_FIRST_HEADER_BYTES", 8000)
    monkeypatch.setattr(hub_gguf, "_LATER_HEADER_BYTES", 2000)
    with mock_hub(tmp_path / "cache") as hub:
        hub.local = write(split_max_tensors=10)
        hub.files = {f"Q8_0/{part.name}": part.read_bytes() for part in hub.local.parent.iterdir()}
        assert len(hub.files) > 1 and min(map(len, hub.files.values())) > 8000
        yield hub


def test_a_split_model_on_the_hub_is_planned_from_its_headers_and_then_run(hub, cli, tmp_path):
    remote, local = (json.loads(cli("plan", one, "--json").out) for one in ("maker/model:Q8_0", hub.local))
    assert (remote["weight_bytes"], remote["tracks"]) == (local["weight_bytes"], local["tracks"])
    assert not list(tmp_path.glob("cache/**/*.gguf"))
    assert answer(cli, "maker/model:Q8_0")["token_ids"] == answer(cli, hub.local)["token_ids"]


def test_a_model_that_is_refused_is_not_downloaded(hub, tmp_path):
    with pytest.raises(ValueError, match=r"5000.*yarn"):
        LLM("maker/model:Q8_0", max_model_len=5000)
    hub.files["m-Q4_0.gguf"] = write_keys(tmp_path / "other.gguf", {}, "mamba").read_bytes()
    with pytest.raises(ValueError, match=r"^maker/model/m-Q4_0\.gguf.*mamba"):
        LLM("maker/model:Q4_0")
    assert not list(tmp_path.glob("cache/**/*.gguf"))


@pytest.fixture
def pull(tmp_path, monkeypatch):
    """Puts a model into a folder that is laid out as Ollama's, and returns the path of its manifest."""
    store = tmp_path / "ollama"
    (store / "blobs").mkdir(parents=True)
    monkeypatch.setenv("OLLAMA_MODELS", str(store))

    def blob(content):
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        (store / f"blobs/sha256-{hashlib.sha256(data).hexdigest()}").write_bytes(data)
        return f"sha256:{hashlib.sha256(data).hexdigest()}"

    def pull(place="manifests/registry.ollama.ai/library/tiny/8b", *, listed=False, **layers):
        kind = "application/vnd.ollama.image."
        manifest = {
            "layers": [{"mediaType": kind + name, "digest": blob(one)} for name, one in layers.items()]
        }
        if listed:
            other = {"format": "safetensors", "digest": blob({})}
            manifest = {"manifests": [other, {"format": "gguf", "digest": blob(manifest)}]}
        (store / place).parent.mkdir(parents=True, exist_ok=True)
        (store / place).write_text(json.dumps(manifest))
        return store / place

    return pull


def test_ollamas_names(pull):
    pull(model=b"a")
    pull("manifests/registry.ollama.ai/someone/tiny/latest", model=b"b")
    pull("manifests/hf.co/Maker/Tiny-GGUF/Q4_K_M", model=b"c")
    pull("manifests-v2/ollama.com/library/tiny/latest", model=b"d", listed=True)
    names = [
        "tiny:8b",
        "registry.ollama.ai/library/tiny:8B",
        "someone/tiny",
        "hf.co/maker/tiny-gguf:q4_k_m",
        "tiny",
    ]
    assert [ollama.find(f"ollama:{name}").weights.read_text() for name in names] == list("aabcd")
    for name in ("tiny:70b", "../library/tiny:8b", ""):
        with pytest.raises(
            FileNotFoundError, match=r"it has hf\.co/Maker/Tiny-GGUF:Q4_K_M, someone/tiny:latest, "
        ):
            LLM(f"ollama:{name}")


def test_what_ollama_has_and_cannot_be_used_is_refused(pull):
    for layers, cause in [
        ({"model": b"a", "adapter": b"b"}, "ADAPTER"),
        ({"tensor": b"a"}, "no GGUF weights"),
    ]:
        pull(**layers)
        with pytest.raises(ValueError, match=cause):
            LLM("ollama:tiny:8b")
    manifest = pull(model=b"a")
    ollama.find("ollama:tiny:8b").weights.unlink()
    with pytest.raises(FileNotFoundError, match="lacks its model layer"):
        LLM("ollama:tiny:8b")
    manifest.write_text(manifest.read_text().replace("sha256:", "../../sha256:"))
    with pytest.raises(OSError, match="a digest must be a SHA-256"):
        LLM("ollama:tiny:8b")


def test_a_modelfile_gives_defaults_and_begins_each_conversation(pull, write, cli):
    path = write(SAMPLING | {"tokenizer.chat_template": BRIEF})
    opening = {
        "system": b"Be brief",
        "messages": [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}],
    }
    parameters = {"temperature": 2, "seed": 1, "num_ctx": 2048, "num_predict": -2}
    pull(model=path.read_bytes(), params=parameters, **opening)
    with LLM("ollama:tiny:8b") as llm:
        assert prompt_of(llm) == "[system Be brief][user Q][assistant A][user Hi]"
        assert prompt_of(llm, [{"role": "system", "content": "No"}]) == "[system No][user Q][assistant A]"
        defaults = recommended_sampling(llm.path, (), llm.modelfile.parameters)
        assert defaults == {"temperature": 2, "seed": 1, "top_k": 20, "do_sample": True}
    whole = answer(cli, "ollama:tiny:8b")["text"]
    stop = next(letter for letter in whole[1:] if letter.isascii())
    pull(model=path.read_bytes(), params=parameters | {"stop": [stop]}, **opening)
    assert answer(cli, "ollama:tiny:8b")["text"] == whole.partition(stop)[0]
    with serving("ollama:tiny:8b") as server:
        [choice] = server.client.chat.completions.create(model="m", messages=QUESTION, max_tokens=12).choices
    assert (choice.message.content, choice.finish_reason) == (whole.partition(stop)[0], "stop")


def test_a_chat_model_with_only_ollamas_template_is_not_run_without_one(pull, write, cli):
    weights = write({"tokenizer.chat_template": None}).read_bytes()
    pull(model=weights, template=b"{{ .Prompt }}")
    assert answer(cli, "ollama:tiny:8b")["prompt_tokens"] == len("Hi")
    pull(model=weights, template=b"<|start|>{{ .Prompt }}<|end|>")
    assert "only a Go template" in cli("run", "ollama:tiny:8b", "Hi", "--no-stdin", status=2).err
    assert answer(cli, "ollama:tiny:8b", "--chat-template", BRIEF)["prompt_tokens"] == len("[user Hi]")


def test_nano_vllms_scripts_run_on_a_file(write):
    from farspan.compat import nanovllm

    with nanovllm.LLM(write(), max_model_len=9999) as llm:
        config = llm.model_runner.config
        assert (config.max_model_len, config.hf_config.num_key_value_heads) == (4096, 2)
        assert llm.tokenizer("<|start|>a").input_ids == [START, ord("a")]
