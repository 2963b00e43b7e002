import pytest
from stored_documents import Commands
from text_models import with_tokenizer


@pytest.fixture(scope="session")
def model(tiny_model, tmp_path_factory):
    return with_tokenizer(tiny_model, tmp_path_factory.mktemp("model"))


@pytest.fixture
def kv_dir(tmp_path):
    return tmp_path / "kv"


@pytest.fixture
def farspan(cli, model, kv_dir, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "user cache"))
    return Commands(cli, model, kv_dir)
