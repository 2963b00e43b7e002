"""The `farspan` command: in this process, or in its own where signals, pipes and imports matter."""

import inspect
import json
import os
import pty
import shlex
import shutil
import signal
import subprocess
import sys
from dataclasses import fields
from pathlib import Path
from types import SimpleNamespace

import pytest
from text_models import AB, CD, END, scripted_model, with_tokenizer

import farspan
from farspan import LLM, SamplingParams, Speeds
from farspan._progress import Progress
from farspan.cli import main

DOCUMENT = "Première ligne.\n\nSecond line 😀"
# Log-probabilities tell prompts apart where a random model's tokens might not.
EXACT = ["--json", "--max-tokens", "6", "--logprobs", "0"]


@pytest.fixture(scope="module")
def model(tiny_model, tmp_path_factory):
    return with_tokenizer(tiny_model, tmp_path_factory.mktemp("text_model"))


def start(*arguments, python_options=(), **options):
    environment = os.environ | {"PYTHONPATH": str(Path(farspan.__file__).parents[1])}
    command = [sys.executable, *python_options, "-m", "farspan", *map(str, arguments)]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    return subprocess.Popen(command, env=environment, **pipes | options)


def answer(line):
    out = json.loads(line)
    return out["prompt_tokens"], out["text"], [value for entry in out["logprobs"] for value in entry.values()]


def expected_answer(model, prompt, **options):
    params = SamplingParams(**{"temperature": 0, "max_tokens": 6, "logprobs": 0, **options})
    with LLM(model) as llm:
        [out] = llm.generate([prompt], params, use_tqdm=False)
    return answer(json.dumps(out))


def asking(text):
    return f"<|start|>user: {text}<|end|>\n<|start|>assistant:"


@pytest.mark.parametrize(
    ("words", "name"), [(["caf\udce9"], "the prompt"), (["Q", "--system", "caf\udce9"], "--system")]
)
def test_an_argument_that_is_not_utf8_is_refused(cli, model, words, name):
    assert f"{name} must be valid Unicode at index 3" in cli("run", model, *words, status=2).err


def test_the_answer_goes_to_standard_output_and_the_rest_to_standard_error(cli, tmp_path):
    folder = scripted_model(tmp_path, [AB, CD, END])
    shown = cli("run", folder, "?" * 600, "--raw")
    assert shown.out == "abcd\n"
    assert all(part in shown.err for part in ("100%", "600 tokens in, 3 out", "tokens/s"))
    assert tuple(cli("run", folder, "?", "--quiet", "--stop", "d")) == ("abc\n", "")


@pytest.mark.parametrize(
    ("arguments", "prompt"),
    [
        (["Hi"], asking("Hi")),
        (["--", "-Hi"], asking("-Hi")),
        (["--raw", "Hi"], "Hi"),
        (["--tokens", "5,17,99"], [5, 17, 99]),
        (["Hi", "--no-think"], f"{asking('Hi')} <think></think>"),
        (["--system", "Be brief", "Hi"], f"<|start|>system: Be brief<|end|>\n{asking('Hi')}"),
    ],
)
def test_the_prompt_that_run_builds(cli, model, arguments, prompt):
    assert answer(cli("run", *EXACT, model, *arguments).out) == expected_answer(model, prompt)


def test_a_prompt_that_starts_with_a_dash_may_follow_the_flags(cli, model):
    assert answer(cli("run", model, *EXACT, "--", "-Hi").out) == expected_answer(model, asking("-Hi"))


@pytest.mark.parametrize(
    ("encoding", "newline", "end"),
    [("utf-8", "\n", ""), ("utf-8-sig", "\r\n", "\n"), ("utf-8", "\r", "\n\n")],
)
def test_a_file_however_it_is_saved(cli, model, tmp_path, encoding, newline, end):
    path = tmp_path / "a document.txt"
    path.write_text(DOCUMENT + end, encoding=encoding, newline=newline)
    shown = cli("run", model, "Why?", "--file", path, *EXACT)
    assert answer(shown.out) == expected_answer(model, asking(f"==> a document.txt <==\n{DOCUMENT}\n\nWhy?"))


BOTH = "==> a.txt <==\nFirst\n\n==> b c <==\nSecond"


@pytest.fixture
def documents(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("a.txt").write_text("First\n")
    Path("b c").write_text("Second\n", encoding="utf-8-sig", newline="\r\n")
    Path("empty").touch()


@pytest.mark.parametrize(
    ("command", "text"),
    [
        ("MODEL -f a.txt -f 'b c' Why?", f"{BOTH}\n\nWhy?"),
        ("MODEL -f a.txt 'b c' Why?", f"{BOTH}\n\nWhy?"),
        ("MODEL Why? --file=a.txt 'b c'", f"{BOTH}\n\nWhy?"),
        ("-f a.txt 'b c' MODEL Why?", f"{BOTH}\n\nWhy?"),
        ("MODEL -fa.txt 'b c'", BOTH),
        ("MODEL -f a.txt 'b c' empty", f"{BOTH}\n\n==> empty <==\n"),
        ("MODEL --file a.txt 'Who wrote a.txt'", "==> a.txt <==\nFirst\n\nWho wrote a.txt"),
        ("MODEL -f a.txt -- 'b c'", "==> a.txt <==\nFirst\n\nb c"),
    ],
)
def test_every_file_is_read(cli, model, documents, command, text):
    words = [model if word == "MODEL" else word for word in shlex.split(command)]
    assert answer(cli("run", *EXACT, *words).out) == expected_answer(model, asking(text))


def test_chat_reads_every_file(cli, model, documents, stdin):
    stdin(b"Why?\n")
    shown = cli("chat", model, "-f", "a.txt", "b c", *EXACT)
    assert answer(shown.out) == expected_answer(model, asking(f"{BOTH}\n\nWhy?"))


@pytest.fixture
def stdin():
    """Makes standard input a file, or a pipe with some bytes. Given neither, it returns the open pipe."""
    original = os.dup(0)

    def stdin(content=None):
        if isinstance(content, str):
            with open(content) as file:
                return os.dup2(file.fileno(), 0)
        reading, writing = os.pipe()
        os.dup2(reading, 0), os.close(reading)
        if content is None:
            return writing
        os.write(writing, content), os.close(writing)

    yield stdin
    os.dup2(original, 0), os.close(original)


@pytest.mark.parametrize(
    ("given", "command", "text"),
    [
        (b"Memo\r\n", "Why?", "Memo\n\nWhy?"),
        ("a.txt", "Why?", "First\n\nWhy?"),
        (b"", "Why?", "Why?"),
        (b"Memo", "Why? -f -", "Memo\n\nWhy?"),
        (b"Memo", "-", "Memo"),
        ("a.txt", "Why? -f /dev/stdin", "First\n\nWhy?"),
        (b"Why?\n", "-f a.txt", "==> a.txt <==\nFirst\n\nWhy?"),
        (b"Memo", "Why? -f a.txt", "==> a.txt <==\nFirst\n\n==> standard input <==\nMemo\n\nWhy?"),
    ],
)
def test_a_pipe_or_a_redirected_file_is_read(cli, model, documents, stdin, given, command, text):
    stdin(given)
    assert answer(cli("run", model, *EXACT, *command.split()).out) == expected_answer(model, asking(text))


def test_standard_input_is_left_alone_or_refused_by_name(cli, model, stdin):
    stdin(b"next line\n")
    assert answer(cli("run", model, "Hi", "--no-stdin", *EXACT).out) == expected_answer(model, asking("Hi"))
    assert "standard input; --no-stdin" in cli("run", model, "--tokens", 1, status=2).err


def test_a_silent_pipe_is_named_and_waited_for(model, stdin, monkeypatch, capsys):
    writing = stdin()
    os.set_blocking(0, False)  # as some parents leave it
    os.write(writing, "Début".encode()[:2])
    said = []

    def go_on_once_named(text):
        if not said:
            os.write(writing, "Début".encode()[2:]), os.close(writing)
        said.append(text)

    monkeypatch.setattr("farspan.cli._input._SILENCE_SECONDS", 0.01)
    monkeypatch.setattr(sys.stderr, "write", go_on_once_named)
    assert main(["run", str(model), "Why?", "--quiet", *EXACT]) == 0
    assert "".join(said) == "farspan: waiting for the end of standard input; --no-stdin leaves it unread\n"
    assert answer(capsys.readouterr().out) == expected_answer(model, asking("Début\n\nWhy?"))


def test_repeated_lists_and_objects_add_up(cli, model):
    overrides = ["--hf-overrides", '{"rope_theta": 50}', "--hf-overrides", '{"rms_norm_eps": 0.1}']
    apart = cli("run", model, "--tokens", "5,17", "--tokens", 99, *overrides, *EXACT, *EXACT)
    both = '{"rope_theta": 50, "rms_norm_eps": 0.1}'
    together = cli("run", model, "--tokens", "5,17,99", "--hf-overrides", both, *EXACT)
    assert answer(apart.out) == answer(together.out) != expected_answer(model, [5, 17, 99])


def test_a_repeated_setting_replaces_the_earlier_one_and_says_so(cli, model):
    shown = cli("run", model, "Hi", "--think", *EXACT, "--max-tokens", 2, "--no-think")
    assert answer(shown.out) == expected_answer(model, f"{asking('Hi')} <think></think>", max_tokens=2)
    said = [line.split()[1] for line in shown.err.splitlines() if "the last one counts" in line]
    assert said == ["--max-tokens", "--think"]


def test_a_text_far_past_the_context_is_not_encoded_whole(cli, model, tmp_path):
    (tmp_path / "log").write_text("a line\n" * 200_000)
    shown = cli("run", model, "Why?", "-f", tmp_path / "log", status=2)
    assert "more than 1048576 tokens, far past the model's length of 4096" in shown.err


@pytest.mark.parametrize("command", [["run", "Hi"], ["chat"], ["needle"]], ids=str)
def test_older_tokenizer_files_are_named_with_the_remedy(cli, tiny_model, tmp_path, command):
    folder = shutil.copytree(tiny_model, tmp_path / "copy")
    (folder / "vocab.json").touch(), (folder / "merges.txt").touch()
    shown = cli(command[0], folder, *command[1:], status=2)
    assert "only vocab.json and merges.txt; transformers makes it" in shown.err


def test_minus_one_is_no_limit(cli, tiny_model):
    flags = ["--max-tokens", -1, "--max-model-len", -1, "--hf-overrides", '{"max_position_embeddings": 20}']
    assert len(json.loads(cli("run", tiny_model, "--tokens", 1, "--json", *flags).out)["token_ids"]) == 19


def test_a_terminal_gets_a_bar(monkeypatch, capsys):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    progress = Progress(prompt_tokens=9, requests=1, show_prefill=True, show_decode=False)
    progress.advance(Speeds(), prompt_tokens=9, generated_tokens=0, finished=0)
    assert "\rprefill 100%|" in capsys.readouterr().err


def test_a_log_gets_a_plain_line_now_and_then(monkeypatch, capsys):
    clock = SimpleNamespace(monotonic=lambda: seconds)
    monkeypatch.setattr("farspan._progress.time", clock)
    seconds = 0
    progress = Progress(prompt_tokens=3600, requests=1, show_prefill=True, show_decode=False)
    while seconds < 3600:
        seconds += 1
        progress.advance(Speeds(), prompt_tokens=1, generated_tokens=0, finished=0)
    *lines, rest = capsys.readouterr().err.split("\n")
    assert (lines[0], rest) == ("prefill   0% 10/3,600 tokens [00:10<59:50]", "")
    assert lines[-1] == "prefill 100% 3,600/3,600 tokens [1:00:00<00:00]"
    assert 30 < len(lines) < 60


def test_standard_input_and_no_pytorch(model):
    process = start("run", model, *EXACT, python_options=["-X", "importtime"])
    out, err = process.communicate(f"{DOCUMENT}\n".encode())
    assert answer(out) == expected_answer(model, asking(DOCUMENT))
    imported = {line.rpartition("|")[2].strip() for line in err.decode().splitlines()}
    assert imported & {"tokenizers", "torch", "transformers"} == {"tokenizers"}


def test_sampling_comes_from_the_generation_config_and_then_from_flags(cli, model, tmp_path):
    folder = with_tokenizer(model, tmp_path)
    (folder / "generation_config.json").write_text('{"do_sample": true, "temperature": 2.0, "top_k": 20}')
    shown = cli("run", folder, "Hi", "--raw", "--seed", 3, "--top-k", 50, *EXACT)
    assert answer(shown.out) == expected_answer(folder, "Hi", temperature=2.0, top_k=50, seed=3)


def test_a_model_with_no_tokenizer_answers_in_ids(cli, tiny_model):
    arguments = ["run", tiny_model, "--tokens", "5,17", "--max-tokens", 3]
    assert json.loads(f"[{cli(*arguments).out}]") == json.loads(cli(*arguments, "--json").out)["token_ids"]


def test_every_argument_is_a_flag(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["run", "--help"])
    words = capsys.readouterr().out.replace(",", " ").split()
    names = [*list(inspect.signature(LLM).parameters)[1:], *(field.name for field in fields(SamplingParams))]
    # A command writes one answer, and has a flag for each kind of shape.
    names = [*(name for name in names if name not in ("n", "structured_outputs")), "json_schema", "regex"]
    assert [name for name in names if f"--{name.replace('_', '-')}" not in words] == []


def test_chat_keeps_its_turns_until_they_are_cleared(model, tmp_path):
    (tmp_path / "notes").write_text("x" * 200)
    process = start("chat", model, "--file", tmp_path / "notes", *EXACT)
    out, _ = process.communicate(b"One?\r\n\nTwo?\n/clear\nOne?\n/exit\nThree?\n")
    first, second, again = out.splitlines()
    opening = asking(f"==> notes <==\n{'x' * 200}\n\nOne?")
    assert answer(first) == answer(again) == expected_answer(model, opening)
    assert answer(second) == expected_answer(model, f"{opening} {answer(first)[1]}<|end|>\n{asking('Two?')}")
    assert (json.loads(second)["cached_tokens"], process.returncode) == (128, 0)


@pytest.fixture
def endless(tmp_path):
    """Arguments for an answer that overfills a pipe, and so cannot end before it is read."""
    folder = scripted_model(tmp_path, [AB, CD])
    return [folder, "--hf-overrides", '{"max_position_embeddings": 200000}', "--max-tokens", 100_000]


def test_ctrl_c_ends_run_with_no_traceback(endless):
    process = start("run", *endless, "?", "--no-stdin")
    assert process.stdout.read(4) == b"abcd"
    process.send_signal(signal.SIGINT)
    _, err = process.communicate()
    assert (process.returncode, err.strip()) == (130, b"")


def test_a_closed_pipe_ends_run_quietly(endless):
    with start("run", *endless, "?", "--no-stdin") as process:
        assert process.stdout.read(4) == b"abcd"
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)


def redirected(redirection, *arguments):
    """The exit status, output and errors of Python with `arguments`, under a shell's `redirection`."""
    environment = os.environ | {"PYTHONPATH": str(Path(farspan.__file__).parents[1]), "PYTHONUNBUFFERED": ""}
    command = ["sh", "-c", f'exec "$@" {redirection}', "sh", sys.executable, *map(str, arguments)]
    done = subprocess.run(command, env=environment, input="Hi", capture_output=True, text=True)
    return done.returncode, done.stdout, done.stderr


@pytest.mark.parametrize(
    ("redirection", "cause"),
    [(">&-", "standard output is closed"), ("<&-", "standard input is closed"), (">/dev/full", "No space")],
)
def test_a_stream_that_cannot_be_used_is_one_line_and_status_2(model, redirection, cause):
    status, _, err = redirected(redirection, "-m", "farspan", "run", model, "--quiet", *EXACT)
    [line] = err.splitlines()
    assert (status, cause in line) == (2, True)


def test_closed_standard_error_leaves_the_results_alone(model):
    status, out, _ = redirected("2>&-", "-m", "farspan", "run", model, "--raw", *EXACT)
    assert (status, answer(out)) == (0, expected_answer(model, "Hi"))
    assert redirected("2>&-", "-m", "farspan", "run", "./missing") == (2, "", "")
    with_a_bar = f"import farspan; print(len(farspan.LLM('{model}').generate([[1], [2]])))"
    assert redirected("2>&-", "-c", with_a_bar) == (0, "2\n", "")


def test_ctrl_c_at_a_terminal_ends_the_answer_and_not_the_chat(endless):
    keyboard, terminal = pty.openpty()
    process = start("chat", *endless, stdin=terminal)
    os.write(keyboard, b"Hi\n/exit\n")
    assert process.stdout.read(4) == b"abcd"
    process.send_signal(signal.SIGINT)
    _, err = process.communicate()
    os.close(keyboard), os.close(terminal)
    assert (process.returncode, err.count(b"> ")) == (0, 2)


def test_a_needle_grid(cli, tmp_path):
    folder = scripted_model(tmp_path, [*b"7492", END])
    grid = ["needle", folder, "--length", "1K,300", "--depth", "0,0.5,1"]
    result = json.loads(cli(*grid, "--json").out)
    cells = [(trial["length"], trial["depth"], trial["found"]) for trial in result["trials"]]
    assert cells == [(length, depth, True) for length in (300, 1024) for depth in (0, 0.5, 1)]
    assert all(0 <= trial["length"] - trial["prompt_tokens"] <= 16 for trial in result["trials"])
    *_, row, total = cli(*grid).out.splitlines()
    assert (row.split()[:4], total) == (["1,024", *["found"] * 3], "Found 7492 in 6 of 6 prompts")


def test_a_needle_that_is_only_part_of_the_answer_is_missed(cli, tmp_path):
    shown = cli("needle", scripted_model(tmp_path, [*b"74921", END]), "--length", 300, status=1)
    assert shown.out.startswith("Answer: 74921\nMissed 7492")


def test_a_needle_at_the_full_length_leaves_room_to_answer(cli, tmp_path):
    folder = scripted_model(tmp_path, [*b"7492", END])
    assert "Found 7492" in cli("needle", folder, "--length", 512, "--max-model-len", 512).out


def test_bench(cli, tiny_model):
    arguments = ["bench", tiny_model, "--length", "200,20", "--decode", 4, "--batch", 2, "--threads", 1]
    result = json.loads(cli(*arguments, "--json").out)
    assert (result["threads"], [case["length"] for case in result["cases"]]) == (1, [20, 200])
    for case in result["cases"]:
        assert case["prefill_tokens_per_second"] * case["prefill_seconds"] == pytest.approx(
            2 * case["length"]
        )
        assert case["decode_tokens_per_second"] > 0
    assert "tokens/s" in cli("bench", tiny_model, "--max-model-len", 64, "--repeats", 1).out


def test_bench_takes_no_prompt_from_the_disk(cli, tiny_model, tmp_path):
    arguments = ["bench", tiny_model, "--length", 300, "--decode", 1, "--repeats", 1, "--kv-dir", tmp_path]
    for _ in range(2):
        [case] = json.loads(cli(*arguments, "--json").out)["cases"]
        assert case["prefill_tokens_per_second"] * case["prefill_seconds"] == pytest.approx(300)


def test_info(cli, model):
    machine = json.loads(cli("info", "--json").out)
    assert (machine["version"], machine["model"]) == (farspan.__version__, None)
    assert "baseline" in machine["instruction_sets"]
    described = json.loads(cli("info", model, "--json", "--max-model-len", "2K").out)["model"]
    assert described.items() >= {"model_type": "qwen3", "max_model_len": 2048, "eos_token_ids": [END]}.items()
    assert ["chat", "template", "yes"] in map(str.split, cli("info", model).out.splitlines())


def test_the_flag_that_a_refusal_shows_allows_the_prompt(cli, tiny_model):
    arguments = ["run", tiny_model, "--tokens", ",".join(["1"] * 4100), "--max-tokens", 1, "--json"]
    refusal = cli(*arguments, status=2).err
    flag = shlex.split(refusal[refusal.index("--hf-overrides") : refusal.rindex("'") + 1])
    assert json.loads(cli(*arguments, *flag).out)["prompt_tokens"] == 4100


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("", "COMMAND"),
        ("walk", "'walk'"),
        ("run", "MODEL"),
        ("run ./missing Hi", "missing does not exist"),
        ("run . Hi", "config.json"),
        ("run MODEL ''", "empty"),
        ("run MODEL Hi --temp 0", "--temp"),
        ("run MODEL -- Hi --raw", "unrecognized arguments: --raw"),
        ("run MODEL Hi --temperature -1", "temperature"),
        ("run MODEL Hi --max-tokens 0", "--max-tokens"),
        ("run MODEL Hi --logprobs 1", "needs --json"),
        ("run MODEL Hi --raw --no-think", "--raw"),
        ("run MODEL Hi --tokens 1", "only one"),
        ("run MODEL Hi --dtype float64", "float64"),
        ("run MODEL Hi --kv-memory 1KiB", "kv_memory"),
        ("run MODEL Hi --hf-overrides {", "not valid JSON"),
        ("run MODEL Hi --hf-overrides []", "hf_overrides"),
        ("run MODEL --tokens 1,x", "'1,x'"),
        ("run MODEL --tokens 1,320", "320"),
        ("run MODEL --file missing", "missing: No such file"),
        ("run MODEL --file empty missing.txt", "missing.txt: No such file"),
        ("run MODEL --file empty '*.md' Why?", "*.md: No such file"),
        ("run MODEL --file empty empty Why?", "no text in empty, empty"),
        ("run MODEL --file /dev/zero", "over the limit of 64.0 MiB"),
        ("run MODEL --no-stdin", "empty"),
        ("run MODEL --tokens 1 --file empty", "only one"),
        ("run MODEL Hi --system a --system b", "--system: given twice"),
        ("trace MODEL -o out --prompt a --prompt b", "--prompt: given twice"),
        ("trace MODEL -o out --tokens 1 --taps v --taps out", "--taps: given twice"),
        ("""run MODEL Hi --hf-overrides '{"a": [1]}' --hf-overrides '{"a": [2]}'""", "a is given twice"),
        ("chat MODEL --file empty /dev/stdin", "must name a file"),
        ("run MODEL --file empty", "no text in empty"),
        ("run MODEL --file latin-1", "latin-1 is not UTF-8"),
        ("run MODEL --file utf-16-le", "utf-16-le is not UTF-8"),
        ("run IDS Hi", "--tokens"),
        ("chat IDS", "no chat template"),
        ("needle IDS", "tokenizer"),
        ("needle MODEL --length 10", "at least"),
        ("needle MODEL --length 300,8000", "add --context 8000"),
        ("needle MODEL --length 16K", "4,096 tokens 4 times"),
        ("needle MODEL --length 1,000", "'000'"),
        ("needle MODEL --depth 50", "from 0 to 1"),
        ("bench MODEL --length 4090", "4,096"),
        ("info --threads 2", "needs a MODEL"),
    ],
)
def test_bad_input_is_one_line_and_status_2(cli, model, tiny_model, tmp_path, monkeypatch, command, cause):
    monkeypatch.chdir(tmp_path)
    Path("empty").write_text("\n")
    Path("latin-1").write_text("café", encoding="latin-1")
    Path("utf-16-le").write_text("cafe", encoding="utf-16-le")
    folders = {"MODEL": model, "IDS": tiny_model}
    shown = cli(*(folders.get(word, word) for word in shlex.split(command)), status=2)
    [line] = shown.err.splitlines()
    assert shown.out == ""
    assert line.startswith("farspan: error: ")
    assert cause in line
