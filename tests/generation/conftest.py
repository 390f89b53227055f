import pytest

import pippin
from tests.support.language import byte_tokenizer, tiny


@pytest.fixture(scope="package")
def source():
    return tiny(vocab_size=259, max_position_embeddings=128)


@pytest.fixture(scope="package")
def path(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("generation")
    source.save_pretrained(folder / "checkpoint")
    byte_tokenizer().save_pretrained(folder / "checkpoint")
    return pippin.convert(folder / "checkpoint", path=folder / "tiny.mlpackage").path


@pytest.fixture(scope="package")
def lm(path):
    return pippin.load_lm(path)
