import pytest

from jaxllama.data.tokenizers.hugging_face import HuggingFaceTokenizer


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    """A Hugging Face folder with a byte tokenizer. Tests must not change it."""
    from tests.run import llamas  # torch takes seconds to import

    folder = tmp_path_factory.mktemp("base")
    llamas.save_llama(folder, llamas.torch.bfloat16, num_key_value_heads=2)
    return folder


@pytest.fixture
def spelled_ids(monkeypatch):
    """Makes generated text spell its ids, and gives a function to read them. A random model's text is all U+FFFD."""
    monkeypatch.setattr(HuggingFaceTokenizer, "decode", lambda self, ids: "".join(f"{index} " for index in ids))
    return lambda text: [int(index) for index in text.split()]
