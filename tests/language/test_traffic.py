"""The bytes that a token and a prompt move, against the least that they must."""

import pytest

from pippin.checker.traffic import traffic
from pippin.package.reader import read
from tests.support.language import converted, tiny

CONTEXT = 2048
# SmolLM2's layer. Its activations weigh more beside its weights than a larger model's do.
LAYER = {
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "head_dim": 64,
    "max_position_embeddings": CONTEXT,
    "tie_word_embeddings": True,
}


def cache_bytes(config, tokens):
    return 2 * 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim * tokens


@pytest.fixture(scope="module")
def source():
    return tiny(**LAYER, num_hidden_layers=2, vocab_size=2048)


@pytest.fixture(scope="module")
def gpu(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpu")
    converted(source, folder, context=CONTEXT, verify=False)
    return read(folder / "model.mlpackage")


@pytest.mark.parametrize("tokens", [128, 512, CONTEXT])
def test_gpu_decoding_moves_little_more_than_its_weights_and_live_cache(source, gpu, tokens):
    counted = traffic(gpu, inputs={"inputIds": (1, 1), "causalMask": (1, 1, 1, tokens)})
    weights, cache = 2 * source.num_parameters(), cache_bytes(source.config, tokens)
    assert counted.is_exact
    assert weights + cache <= counted.moved <= 1.1 * weights + cache
