"""Each way of installing Farspan gives one that runs a model, from another folder and without its source."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest
import without_gpu

import farspan

pytestmark = pytest.mark.slow

ROOT = Path(__file__).resolve().parents[3]
PAGE = "serve/page/static"
PROMPT = [5, 17, 99, 3]
# The build tools are those of this environment, so nothing is downloaded.
OFFLINE = ["--no-index", "--no-deps", "--no-build-isolation", "--check-build-dependencies", "--no-cache-dir"]
USER_PROGRAM = f"""
import json, sys
from importlib.metadata import version
import farspan

params = farspan.SamplingParams(temperature=0, max_tokens=16)
[out] = farspan.LLM(sys.argv[1]).generate([{PROMPT}], params, use_tqdm=False)
with farspan.LLM(sys.argv[1], tensor_parallel_size=2) as ranks:
    assert ranks.stats()["kernels"]["collectives"] == "mpi"
heavy = [name for name in ("torch", "transformers") if name in sys.modules]
print(json.dumps([farspan.__file__, version("farspan"), out["token_ids"], heavy]))
"""


@pytest.fixture(scope="module")
def expected_tokens(tiny_model):
    with farspan.LLM(str(tiny_model)) as llm:
        [out] = llm.generate([PROMPT], farspan.SamplingParams(temperature=0, max_tokens=16), use_tqdm=False)
    assert len(out["token_ids"]) == 16
    return out["token_ids"]


@pytest.fixture
def run(tmp_path):
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "GIT_"))
    }
    if shutil.which("ccache"):
        # Seen from build/<name>, every path and flag is as in `make build`, whose objects are then reused.
        environment |= {
            "CMAKE_CXX_COMPILER_LAUNCHER": "ccache",
            "CMAKE_CUDA_COMPILER_LAUNCHER": "ccache",
            "CCACHE_BASEDIR": str(tmp_path),
            "CCACHE_NOHASHDIR": "1",
            "CXX": os.environ.get("CXX", "c++"),
            "SKBUILD_BUILD_DIR": "build/pip",
            "TMPDIR": str(tmp_path),
        }

    def run(*command, cwd=tmp_path):
        done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=900)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run


@pytest.fixture
def checkout(tmp_path):
    """A copy of the source, with nothing built."""
    built = ["__pycache__", "build", "dist", "*.so", "farspan-worker"]
    leave_out = shutil.ignore_patterns(".git", ".venv", ".*_cache", *built)
    return shutil.copytree(ROOT, tmp_path / "checkout", ignore=leave_out)


@pytest.fixture
def environment(tmp_path):
    """A new virtual environment that borrows this one's packages, but not its link to the checkout."""
    folder = tmp_path / "environment"
    venv.create(folder, symlinks=True)
    [packages] = folder.glob("lib/python*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    return folder


# To install a checkout, pip makes this same wheel and installs that.
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_pip_install(source, run, checkout, environment, tiny_model, expected_tokens, tmp_path):
    python = environment / "bin/python"
    if source == "wheel":
        run(sys.executable, "-m", "pip", "wheel", *OFFLINE, "--wheel-dir", tmp_path, checkout)
        [requirement] = tmp_path.glob("farspan-*.whl")
        with zipfile.ZipFile(requirement) as wheel:
            names = wheel.namelist()
        assert {name.split("/")[0] for name in names} == {
            "farspan",
            f"farspan-{farspan.__version__}.dist-info",
        }
        assert f"farspan-{farspan.__version__}.dist-info/licenses/LICENSE" in names
        page = {f"farspan/{PAGE}/{file.name}" for file in (ROOT / "python/farspan" / PAGE).iterdir()}
        assert f"farspan/{PAGE}/index.html" in page and page <= set(names)
    else:
        git = ["git", "-c", "user.name=test", "-c", "user.email=", "-c", "commit.gpgsign=false"]
        for arguments in (["init"], ["add", "."], ["commit", "--no-verify", "-m", "Everything"]):
            run(*git, *arguments, cwd=checkout)
        requirement = f"git+{checkout.as_uri()}"
    run(python, "-m", "pip", "install", *OFFLINE, requirement)
    shutil.rmtree(checkout)

    module, version, tokens, heavy_imports = json.loads(run(python, "-c", USER_PROGRAM, tiny_model))
    assert Path(module).is_relative_to(environment)
    assert version == farspan.__version__
    assert tokens == expected_tokens
    assert heavy_imports == []
    assert version in run(environment / "bin/farspan", "info")


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_pip_install_with_cuda(run, checkout, environment, tiny_model):
    """The kernels are left as PTX, which takes the least time."""
    python, options = environment / "bin/python", "-DFARSPAN_CUDA=ON -DCMAKE_CUDA_ARCHITECTURES=80-virtual"
    run("env", f"CMAKE_ARGS={options}", python, "-m", "pip", "install", *OFFLINE, checkout)
    shutil.rmtree(checkout)
    output = run(python, "-c", without_gpu.PROGRAM, tiny_model)
    without_gpu.assert_refuses_and_runs(output, without_gpu.NO_GPU, tiny_model)


def test_cmake_install_serves_the_examples(run, checkout, tiny_model, expected_tokens, tmp_path):
    run("cmake", "--preset", "release", cwd=checkout)
    run("cmake", "--build", "build/release", cwd=checkout)
    run("cmake", "--install", "build/release", "--prefix", tmp_path / "installed", cwd=checkout)
    prefix = (tmp_path / "installed").rename(tmp_path / "moved")
    assert os.access(prefix / "bin/farspan-worker", os.X_OK)
    (checkout / "examples").rename(tmp_path / "examples")
    shutil.rmtree(checkout)

    run("cmake", "-G", "Ninja", "-S", "examples", "-B", "examples/build", f"-DCMAKE_PREFIX_PATH={prefix}")
    run("cmake", "--build", "examples/build")
    output = run(tmp_path / "examples/build/generate", tiny_model, *map(str, PROMPT))
    assert list(map(int, output.split())) == expected_tokens
    assert run(tmp_path / "examples/build/attend") == "2 20\n"
