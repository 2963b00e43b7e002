"""`--context`, the refusal of what is too long, and `plan --file`."""

import json
import re
import shlex
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
from text_models import with_tokenizer

from farspan import _core
from farspan.cli import _context
from farspan.cli._remedies import disk_room

LENGTH = 1024
BRIEF = ["--json", "--max-tokens", 3, "--logprobs", 0]


def changed(model, folder, **changes):
    shutil.copytree(model, folder, dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))
    return folder


@pytest.fixture(scope="module")
def model(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("short_model")
    return with_tokenizer(
        changed(tiny_model, tmp_path_factory.mktemp("bare"), max_position_embeddings=LENGTH), folder
    )


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    """A byte is a token."""
    monkeypatch.chdir(tmp_path)
    Path("long.txt").write_text("x" * 3000)
    Path("short.txt").write_text("x" * 700)


def yarn(factor, original=LENGTH, **others):
    scaling = {"rope_type": "yarn", "factor": factor, "original_max_position_embeddings": original}
    return {"rope_scaling": scaling | others}


def logprobs(cli, *arguments):
    return json.loads(cli("run", *arguments, "--tokens", "5,17,99,3", *BRIEF).out)["logprobs"]


def advice(shown):
    [line] = [line for line in shown.err.splitlines() if line.startswith("farspan: error")]
    return shlex.split(line.rpartition(" add ")[2])


@pytest.mark.parametrize(("context", "factor"), [(1025, 2.0), ("2K", 2.0), ("3K", 3.0)])
def test_context_is_yarn_over_the_original_length(cli, model, context, factor):
    by_hand = logprobs(cli, model, "--hf-overrides", json.dumps(yarn(factor)))
    assert logprobs(cli, model, "--context", context) == by_hand != logprobs(cli, model)


def test_a_context_that_fits_changes_nothing(cli, model):
    assert logprobs(cli, model, "--context", "1K") == logprobs(cli, model)
    shown = cli("info", model, "--context", 100, "--json")
    assert (json.loads(shown.out)["model"]["max_model_len"], shown.err) == (LENGTH, "")


def test_more_than_four_times_is_said_even_if_quiet(cli, model):
    assert cli("run", model, "Hi", *BRIEF, "--quiet", "--context", "4K").err == ""
    assert "more than four times" in cli("run", model, "Hi", *BRIEF, "--quiet", "--context", 4097).err
    assert "more than four times" in cli("plan", model, "--context", 4097).out


LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1, "high_freq_factor": 4}


@pytest.mark.parametrize(
    ("config", "said"),
    [
        (yarn(4.0, 256), "YaRN stretches the model's original 256 tokens 12 times; at more than four"),
        (
            {"rope_scaling": {"rope_type": "linear", "factor": 2}},
            "linear scaling stretches the model's original 1,024 tokens 3",
        ),
        ({"rope_scaling": yarn(8.0, 128)["rope_scaling"] | LLAMA3}, "original 1,024 tokens 3 times\n"),
    ],
)
def test_a_config_that_is_scaled_already(cli, model, tmp_path, config, said):
    shown = cli("info", changed(model, tmp_path / "scaled", **config), "--context", "3K", "--json")
    assert (json.loads(shown.out)["model"]["max_model_len"], said in shown.err) == (3072, True)


@pytest.mark.parametrize("family", ["qwen3_5_text", "deepseek_v32", "deepseek_v4"])
def test_plan_and_the_engine_agree_in_each_family(cli, tmp_path, family):
    from checkpoints import random_checkpoint  # PyTorch takes seconds to import

    folder = random_checkpoint(family, tmp_path / "model")
    context = json.loads(cli("plan", folder, "--json").out)["max_model_len"] + 1
    planned = json.loads(cli("plan", folder, "--context", context, "--json").out)["max_model_len"]
    loaded = json.loads(cli("info", folder, "--context", context, "--json").out)["model"]["max_model_len"]
    assert planned == loaded >= context


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (["--max-model-len", 512], "--max-model-len 512"),
        (["--hf-overrides", json.dumps(yarn(2.0))], "rope_scaling of --hf-overrides"),
    ],
)
def test_a_clash_is_refused_by_name(cli, model, flags, named):
    assert named in cli("run", model, "Hi", "--context", "3K", *flags, status=2).err


def test_other_overrides_stay(cli, model):
    both = json.dumps(yarn(2.0) | {"rms_norm_eps": 0.1})
    merged = logprobs(cli, model, "--context", "2K", "--hf-overrides", '{"rms_norm_eps": 0.1}')
    assert merged == logprobs(cli, model, "--hf-overrides", both)


def test_contexts_of_one_factor_share_their_disk_key(cli, model):
    def cached(context):
        shown = cli("run", model, "Why?", "-f", "short.txt", "--kv-dir", "kv", "--context", context, *BRIEF)
        return json.loads(shown.out)["cached_tokens"]

    assert [cached(context) for context in ("2K", "2K", 1500, "3K")] == [0, 640, 640, 0]


@pytest.mark.parametrize(
    ("flags", "needed"),
    [
        ("-f long.txt", "--context"),
        ("-f long.txt --context 2K", "--context"),
        ("-f long.txt --kv-memory 256KiB", "--context --kv-memory"),
        ("-f long.txt --max-model-len 512", "--context --max-model-len"),
        ("-f long.txt --kv-dir kv --kv-disk 256KiB", "--context --kv-disk"),
        ("-f long.txt --kv-dir kv --kv-disk 256KiB --kv-memory 16KiB", "--context --kv-disk --kv-memory"),
        ("-f long.txt --context 4K --kv-dir kv --kv-disk 64KiB --kv-memory 1MiB", "--kv-disk"),
        ("-f short.txt --kv-memory 128KiB", "--kv-memory"),
        ("-f short.txt --max-model-len 512", "--max-model-len"),
    ],
)
def test_one_message_has_every_change_and_they_work(cli, model, flags, needed):
    command = ["run", model, "Why?", *flags.split(), "--json", "--max-tokens", 100, "--ignore-eos"]
    changes = advice(cli(*command, status=2))
    assert changes[::2] == needed.split()
    assert len(json.loads(cli(*command, *changes).out)["token_ids"]) == 100


@pytest.mark.parametrize("family", ["qwen3_5_text", "deepseek_v4"])
@pytest.mark.parametrize("flags", ["--kv-memory 64KiB", "--kv-memory 64KiB --kv-dir kv --kv-disk 1KiB"])
def test_the_changes_work_with_states_and_windows(cli, tmp_path, family, flags):
    from checkpoints import random_checkpoint  # PyTorch takes seconds to import

    folder = with_tokenizer(random_checkpoint(family, tmp_path / "bare"), tmp_path / "model")
    command = ["run", folder, "Why?", "-f", "long.txt", *flags.split(), "--max-model-len", "1K", *BRIEF]
    assert json.loads(cli(*command, *advice(cli(*command, status=2))).out)["prompt_tokens"] > 3000


def test_a_cache_that_memory_cannot_hold_goes_to_a_disk(cli, model, monkeypatch):
    footprint = _core.footprint
    monkeypatch.setattr(
        _core, "footprint", lambda *given: footprint(*given) | {"available_memory": 2**20, "both_fit": False}
    )
    command = ["run", model, "Why?", "-f", "long.txt", "--kv-memory", "1MiB", *BRIEF]
    changes = advice(cli(*command, status=2))
    assert changes[2:] == ["--kv-dir", "DIR"]
    assert json.loads(cli(*command, *changes).out)["prompt_tokens"] > 3000


def test_scaling_that_is_in_the_way_is_named(cli, model):
    shown = cli("run", model, "Why?", "-f", "long.txt", "--hf-overrides", json.dumps(yarn(2.0)), status=2)
    assert "take rope_scaling out of --hf-overrides and add --context 6K" in shown.err


@pytest.mark.parametrize("command", [["run", "Why?"], ["chat"]], ids=str)
def test_it_is_refused_before_the_weights_load(cli, model, monkeypatch, command):
    monkeypatch.setattr(_context, "load_model", lambda *_: pytest.fail("the weights were loaded"))
    shown = cli(command[0], model, *command[1:], "-f", "long.txt", status=2)
    assert re.search(r"with long.txt the prompt has 3,0\d\d tokens, but the context is 1,024", shown.err)


def test_a_document_must_leave_room_for_an_answer_unless_that_is_short(cli, model):
    Path("edge.txt").write_text("x" * 970)
    assert "--context" in cli("run", model, "Why?", "-f", "edge.txt", status=2).err
    assert len(json.loads(cli("run", model, "Why?", "-f", "edge.txt", *BRIEF).out)["token_ids"]) == 3


@pytest.mark.parametrize("command", ["needle --length 1500 --json", "bench --length 1500 --repeats 1"])
def test_needle_and_bench_advise_it_and_take_it(cli, model, command):
    words = [*command.split(), model]
    shown = cli(*words, *advice(cli(*words, status=2)), status=int("needle" in words))
    assert re.search("1,?500", shown.out)


@pytest.fixture
def without_weights(model, tmp_path):
    return shutil.copytree(model, tmp_path / "config", ignore=shutil.ignore_patterns("*.safetensors"))


@pytest.mark.parametrize("flags", [[], ["--system", "Be brief", "--no-think"]], ids=str)
def test_plan_counts_as_run_does(cli, model, without_weights, flags):
    Path("other.md").write_text("Déjà vu <|end|>")
    given = ["Why?", "-f", "short.txt", "other.md", *flags]
    plan = json.loads(cli("plan", without_weights, *given, "--json").out)
    assert plan["prompt_tokens"] == json.loads(cli("run", model, *given, *BRIEF).out)["prompt_tokens"]
    assert (plan["files"], plan["flags"], plan["context"]) == (2, [], LENGTH)
    assert plan["cache_bytes"] == LENGTH * plan["kv_bytes_per_token"]
    assert plan["prefill_seconds"] > 0 < plan["decode_tokens_per_second"]


def test_plan_advises_as_run_does(cli, model, without_weights):
    given = ["-f", "long.txt", "--kv-memory", "256KiB"]
    lines = cli("plan", without_weights, *given).out.splitlines()
    assert any(re.fullmatch(r"Prompt +3,0\d\d tokens with 1 file", line) for line in lines)
    assert any(re.fullmatch(r"Time +an estimated .* to the first token, then .*", line) for line in lines)
    assert lines[-1].endswith(" ".join(advice(cli("run", model, "Why?", *given, status=2))))


def test_plan_allows_for_attentions_growth(cli, without_weights, monkeypatch):
    times = {"prefill": 0.01, "prefill_per_key": 1e-5, "decode": 0.1, "decode_per_key": 1e-4}
    monkeypatch.setattr("farspan._core.token_times", lambda *_: times)
    plan = json.loads(cli("plan", without_weights, "-f", "long.txt", "--json").out)
    tokens = plan["prompt_tokens"]
    assert plan["prefill_seconds"] == pytest.approx(sum(0.01 + 1e-5 * depth for depth in range(tokens)))
    assert plan["decode_tokens_per_second"] == pytest.approx(1 / (0.1 + 1e-4 * tokens))


def test_plan_refuses_a_flag_for_a_prompt_that_it_has_not(cli, model):
    assert "--system needs --file" in cli("plan", model, "--system", "Hi", status=2).err


def test_a_kv_dirs_entries_count_as_room_and_other_files_do_not(tmp_path, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda path: SimpleNamespace(free=1000))
    (tmp_path / "notes.txt").write_bytes(bytes(7))
    assert disk_room(str(tmp_path)) == 1000
    (tmp_path / "farspan-kv").mkdir()
    (tmp_path / "farspan-kv" / "a.run").write_bytes(bytes(500))
    assert disk_room(str(tmp_path)) == 1500
