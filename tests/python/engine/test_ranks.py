"""Tensor parallelism, on real MPI ranks. tests/parallel has its interrupts and threads."""

import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
from checkpoints import edit_json, edit_tensors, logits_of, random_checkpoint, random_tokens, relative_errors
from published import E8M0, twins
from safetensors.numpy import load_file

from farspan import LLM, SamplingParams

pytestmark = pytest.mark.slow

IDS = random_tokens(300)
GREEDY = SamplingParams(temperature=0, max_tokens=5, logprobs=3)
# Neither the vocabulary, nor a width, nor the number of experts divides by four.
UNEVEN = {
    "qwen3": {"hidden_size": 67, "intermediate_size": 101, "tie_word_embeddings": True},
    "qwen3_moe": {"num_experts": 3},
    "deepseek_v32": {"intermediate_size": 101, "n_routed_experts": 10, "n_group": 2, "topk_group": 1},
    "deepseek_v4": {"n_routed_experts": 10, "moe_intermediate_size": 37},
}


@pytest.fixture(scope="module", params=UNEVEN)
def model(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    return random_checkpoint(request.param, folder, vocab_size=323, **UNEVEN[request.param])


def descendants(process=None):
    """Those alive, parents first."""
    found = []
    for children in Path(f"/proc/{process or os.getpid()}/task").glob("*/children"):
        for child in map(int, children.read_text().split()):
            found += [child, *descendants(child)]
    return found


def is_running(process):
    try:
        return Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def end_soon(processes):
    deadline = time.monotonic() + 20
    while any(map(is_running, processes)) and time.monotonic() < deadline:
        time.sleep(0.02)
    return not any(map(is_running, processes))


def shared_files(process):
    """Those that it has mapped to write to."""
    mappings = [line.split(maxsplit=5) for line in Path(f"/proc/{process}/maps").read_text().splitlines()]
    return {Path(fields[5]) for fields in mappings if fields[1] == "rw-s" and fields[5].startswith("/")}


def answer(llm, prompt=IDS):
    return llm.generate([prompt], GREEDY, use_tqdm=False)[0]


def assert_close(found, expected):
    assert {name: x.shape for name, x in found.items()} == {name: x.shape for name, x in expected.items()}
    for name, x in expected.items():
        np.testing.assert_allclose(found[name], x, rtol=0, atol=5e-4, err_msg=name)


@pytest.mark.parametrize("size", [2, 4])
def test_every_size_gives_the_same_logits_and_repeats_its_bits(model, size):
    options = {"dtype": "float32", "tensor_parallel_size": size}
    logits = logits_of(model, IDS, **options)
    assert np.abs(logits - logits_of(model, IDS, dtype="float32")).max() < 5e-4
    assert np.array_equal(logits_of(model, IDS, max_num_batched_tokens=23, **options), logits)


@pytest.mark.parametrize(
    ("family", "config", "size"),
    [
        ("qwen2", {"num_attention_heads": 6, "num_key_value_heads": 3, "hidden_size": 96}, 2),
        ("llama", {"attention_bias": True, "mlp_bias": True, "intermediate_size": 3}, 4),
        ("qwen3", {"num_attention_heads": 9, "num_key_value_heads": 3}, 3),
    ],
)
def test_biases_and_odd_heads_on_the_tuned_path(family, config, size, tmp_path):
    folder = random_checkpoint(family, tmp_path, **config)
    expected = logits_of(folder, IDS, dtype="float32")
    assert relative_errors(logits_of(folder, IDS, tensor_parallel_size=size), expected).max() < 2e-3


@pytest.mark.parametrize(
    ("family", "formats"),
    [("qwen3", {}), ("deepseek_v32", {}), ("deepseek_v4", {"scales": E8M0, "experts": "fp4"})],
    ids=str,
)
def test_quantised_weights_are_cut_within_their_tiles(family, formats, tmp_path):
    floats, quantised = twins(family, tmp_path, formats)
    logits = logits_of(quantised, IDS, dtype="float32", tensor_parallel_size=4)
    assert np.abs(logits - logits_of(floats, IDS, dtype="float32")).max() < 5e-4


def test_traces_patches_and_attention_are_of_the_whole_model(model, tmp_path):
    def look(size):
        with LLM(model, dtype="float32", tensor_parallel_size=size) as llm:
            with llm.trace(tmp_path / "trace", llm.taps() + (["qkv"] if "qwen3" in model.name else [])):
                answer(llm, IDS[:40])
            seen = load_file(tmp_path / "trace") | {"mass": llm.attention_mass(IDS[:40], [0, 7, 30], last=3)}
            pattern = "q_roped,attn_out,x_normed" + (",qkv" if "qwen3" in model.name else "")
            with llm.hook(
                pattern, lambda name, array, positions: np.copyto(array, np.roll(array, 1, axis=1))
            ):
                return seen | {"patched": llm.logits(IDS[:40])}

    assert_close(look(4), look(1))


def test_the_trace_command_gives_a_whole_layer(tiny_model, cli, tmp_path):
    for size in (1, 2):
        flags = ["--taps", "layers.0.*", "--decode", 2, "--dtype", "float32", "--tensor-parallel-size", size]
        cli("trace", tiny_model, "--tokens", "5,6,7,8", "-o", tmp_path / str(size), *flags)
    assert_close(load_file(tmp_path / "2"), load_file(tmp_path / "1"))


def test_the_disk_tier_outlives_the_ranks_and_the_loss_of_one_ranks_part(tiny_model, tmp_path):
    long = np.random.default_rng(0).integers(0, 320, 3500).tolist()

    def run(**options):
        with LLM(tiny_model, tensor_parallel_size=2, **options) as llm:
            output = answer(llm, long)
            return output.pop("cached_tokens"), output, llm.stats()

    _, expected, _ = run()
    tiered = {"kv_memory": "700KiB", "kv_dir": tmp_path}
    cached, output, stats = run(**tiered)
    assert (cached, output) == (0, expected)
    assert stats["disk_bytes_read"] > 0
    assert run(**tiered)[:2] == (3456, expected)

    for rank in (1, 0):
        own = [
            file
            for file in tmp_path.rglob("*")
            if file.is_file() and b"rank %d of" % rank in file.read_bytes()
        ]
        damaged = max(own, key=lambda file: file.stat().st_size)
        damaged.write_bytes(damaged.read_bytes()[:-1000] + bytes(1000))
        _, output, stats = run(**tiered)
        assert (output, stats["disk_damaged_entries"]) == (expected, 1)
    with LLM(tiny_model, kv_dir=tmp_path) as llm:
        assert answer(llm, long)["cached_tokens"] == 0


def test_each_rank_holds_and_plans_its_shard(tiny_model, cli):
    def sizes(size):
        plan = json.loads(cli("plan", tiny_model, "--json", "--tensor-parallel-size", size).out)
        with LLM(tiny_model, tensor_parallel_size=size) as llm:
            info = llm.info()
        assert (info["tensor_parallel_size"], info["kv_bytes_per_token"]) == (
            size,
            plan["kv_bytes_per_token"],
        )
        return np.array([info["weight_bytes"], plan["weight_bytes"], plan["kv_bytes_per_token"]])

    assert (sizes(2) / sizes(1) < [0.6, 0.65, 0.51]).all()
    assert "sent for a generated token" in cli("plan", tiny_model, "--tensor-parallel-size", 2).out


def test_a_size_that_does_not_divide_the_heads_names_those_that_do(tiny_model, cli):
    with pytest.raises(ValueError, match=r"tensor_parallel_size must divide the 4 .* 1, 2, 4; got 3"):
        LLM(tiny_model, tensor_parallel_size=3)
    assert "1, 2, 4" in cli("plan", tiny_model, "--tensor-parallel-size", 3, status=2).err


@pytest.mark.parametrize(
    ("launcher", "error", "message"),
    [
        ("no-such-launcher", ValueError, "cannot run 'no-such-launcher'"),
        ("sh -c 'echo no room here; exit 3'", RuntimeError, "(?s)did not start.*no room here"),
        (["sh", "-c", 'shift; exec mpirun -n 1 "$@"'], ValueError, "started 1 ranks"),
        ("mpirun 'open", ValueError, "launcher must be a command"),
    ],
)
def test_a_launcher_that_fails_says_why(tiny_model, launcher, error, message):
    before = descendants()
    with pytest.raises(error, match=message):
        LLM(tiny_model, tensor_parallel_size=2, launcher=launcher)
    assert descendants() == before


def test_a_damaged_checkpoint_is_the_same_error_as_in_one_process(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "copy")
    with edit_tensors(folder) as tensors:
        del tensors["model.layers.1.mlp.up_proj.weight"]
    errors = []
    for size in (1, 2):
        with pytest.raises((ValueError, OSError), match="up_proj") as error:
            LLM(folder, tensor_parallel_size=size)
        errors.append((error.type, str(error.value)))
    assert errors[0] == errors[1]


def test_engines_open_side_by_side_and_leave_no_process(tiny_model, monkeypatch):
    monkeypatch.chdir(tiny_model.parent)
    before = descendants()
    with (
        LLM(tiny_model.name, tensor_parallel_size=2) as one,
        LLM(tiny_model, tensor_parallel_size=2) as other,
    ):
        assert answer(one) == answer(other)
        started = set(descendants()) - set(before)
    assert len(started) == 6
    assert not any(map(is_running, started))


def listening_addresses(processes):
    """As /proc/net spells them, in words of the host's byte order."""
    sockets = {
        os.path.realpath(file) for process in processes for file in Path(f"/proc/{process}/fd").iterdir()
    }
    inodes = {name.rpartition("socket:[")[2].removesuffix("]") for name in sockets}
    rows = [
        line.split() for table in Path("/proc/net").glob("tcp*") for line in table.read_text().splitlines()
    ]
    return {row[1].partition(":")[0] for row in rows if row[3] == "0A" and row[9] in inodes}


def test_ranks_on_one_host_listen_on_loopback_alone(tiny_model):
    before = descendants()
    with LLM(tiny_model, tensor_parallel_size=2):
        addresses = listening_addresses(set(descendants()) - set(before))
    assert addresses - {"0" * 24 + "01000000"} == {"0100007F"}


@pytest.mark.parametrize("busy", [False, True])
@pytest.mark.parametrize("victim", [0, 1, 2], ids=["launcher", "rank 0", "rank 1"])
def test_a_death_is_an_error_and_leaves_no_process_or_file(tiny_model, victim, busy, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    before = descendants()
    with LLM(tiny_model, tensor_parallel_size=2) as llm:
        started = [process for process in descendants() if process not in before]
        files = shared_files(started[1])
        killer = threading.Timer(0.05 if busy else 0, os.kill, [started[victim], signal.SIGKILL])
        killer.start()
        assert busy or end_soon(started)
        with pytest.raises(RuntimeError, match="a rank has died"):
            while True:
                llm.generate([IDS], SamplingParams(max_tokens=3000), use_tqdm=False)
        with pytest.raises(RuntimeError, match="a rank has died"):
            llm.logits(IDS)
        assert end_soon(started)
    assert files
    assert [file for file in [*files, *tmp_path.iterdir()] if file.exists()] == []


def test_the_ranks_end_with_a_script_that_has_no_guard_and_is_killed(tiny_model):
    script = (
        f"import farspan, os\nllm = farspan.LLM({str(tiny_model)!r}, tensor_parallel_size=2)\n"
        "if os.fork() == 0: os.read(0, 1), os._exit(0)\n"  # as the workers of a pool, it outlives its parent
        "print('libmpi' in open('/proc/self/maps').read(), flush=True)\n"
        "while True: llm.logits([1] * 4000, last=1)"
    )
    with subprocess.Popen(
        [sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as caller:
        try:
            assert caller.stdout.readline() == "False\n"
            started = descendants(caller.pid)
        finally:
            caller.kill()
        assert len(started) == 4
        assert end_soon(started[:3])


def test_a_rank_that_is_stuck_yields_to_a_second_ctrl_c(tiny_model):
    before = descendants()
    with LLM(tiny_model, tensor_parallel_size=2) as llm:
        started = [process for process in descendants() if process not in before]
        os.kill(started[2], signal.SIGSTOP)
        for delay in (0.3, 1.6):
            threading.Timer(delay, os.kill, [os.getpid(), signal.SIGINT]).start()
        with pytest.raises(KeyboardInterrupt):
            llm.logits(IDS)
        assert end_soon(started)
        with pytest.raises(RuntimeError, match="did not answer"):
            llm.logits(IDS)


def test_the_command_line_can_give_up_on_ranks_that_do_not_start(tiny_model, cli):
    command = ["run", tiny_model, "--tokens", "1,2", "--tensor-parallel-size", 2, "--launcher"]
    assert "did not start" in cli(*command, "false", status=2).err
    before = descendants()
    cli(*command, "sh -c 'kill -INT $PPID; exec sleep 100'", status=130)
    assert descendants() == before


def test_ranks_with_different_configs_are_refused(tiny_model, tmp_path, monkeypatch):
    """The second rank finds another model at the same path, as on a host with a stale copy."""
    for rank in "01":
        with edit_json(shutil.copytree(tiny_model, tmp_path / rank) / "config.json") as config:
            config["rms_norm_eps"] = float(f"1.{rank}e-6")
    script = f'shift; exec mpirun -n 1 -wdir {tmp_path}/0 "$@" : -n 1 -wdir {tmp_path}/1 "$@"'
    monkeypatch.chdir(tmp_path / "0")
    with pytest.raises(ValueError, match=r"rank 1: its config\.json .* differs"):
        LLM("/proc/self/cwd", tensor_parallel_size=2, launcher=["sh", "-c", script])
