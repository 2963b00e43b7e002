import pytest
from serving import TEMPLATE, serving
from text_models import with_tokenizer


@pytest.fixture(scope="session")
def chat_model(tiny_model, tmp_path_factory):
    return with_tokenizer(tiny_model, tmp_path_factory.mktemp("chat_model"), chat_template=TEMPLATE)


@pytest.fixture(scope="module")
def server(chat_model):
    with serving(chat_model) as server:
        yield server
