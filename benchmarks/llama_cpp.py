"""Size and loss of llama.cpp's formats, with an importance matrix. Prints JSON for each format.

    python -m benchmarks.llama_cpp FOLDER [TYPE ...]

It needs `llama-imatrix` and `llama-quantize` on the path. The matrix comes from the text that
Pippin calibrates on. The `gguf` package reads the weights back into the PyTorch model, which is
then measured as in `benchmarks.compression`. So llama.cpp's own rounding of activations is not
counted.
"""

import json
import subprocess
import sys
from pathlib import Path

import gguf
import torch
import transformers

from benchmarks.compression import LanguageSubject
from pippin.compression.texts import calibration_text

SOURCE = "HuggingFaceTB/SmolLM2-135M-Instruct"
# By default the embedding would keep eight bits, which puts IQ4_NL in another class of size.
TYPES = {"IQ4_NL": ["--token-embedding-type", "iq4_nl"], "Q4_K_M": []}


def weights_of(model):
    """Views of the weights by GGUF's names, in its order of rows, and their shapes there."""
    config = model.config
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        view = weight.data
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # It turns adjacent pairs of rows.
            view = view.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2)
        yield names.get_name(name, try_suffixes=[".weight"]), view, weight.shape


def write_floats(model, path):
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)

    tokenizer = transformers.AutoTokenizer.from_pretrained(SOURCE)
    pairs = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(range(config.vocab_size)))
    writer.add_token_merges([" ".join(pair) for pair in pairs])
    writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)

    for name, view, shape in weights_of(model):
        writer.add_tensor(name, (view.half() if len(shape) > 1 else view).reshape(shape).numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def read_into(model, path):
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    for name, view, _ in weights_of(model):
        values = gguf.dequantize(stored[name].data, stored[name].tensor_type)
        view.copy_(torch.tensor(values).view(view.shape))


@torch.no_grad()
def main(folder, *types):
    folder = Path(folder, "llama.cpp")
    folder.mkdir(parents=True, exist_ok=True)
    floats, text, matrix = (folder / name for name in ("f16.gguf", "text.txt", "imatrix.gguf"))
    subject, threads = LanguageSubject(SOURCE), str(torch.get_num_threads())
    if not matrix.exists():
        write_floats(subject.model, floats)
        text.write_text(calibration_text(), "utf-8")
        command = ["llama-imatrix", "-m", floats, "-f", text, "-o", matrix, "-t", threads]
        subprocess.run(command, check=True, stdout=sys.stderr)
    for name in types or TYPES:
        path = folder / f"{name}.gguf"
        options = ["--imatrix", matrix, *TYPES.get(name, [])]
        command = ["llama-quantize", *options, floats, path, name, threads]
        subprocess.run(command, check=True, stdout=sys.stderr)
        read_into(subject.model, path)
        figures = {"case": f"llama.cpp:{name}", "mb": round(path.stat().st_size / 1e6, 2)}
        print(json.dumps(figures | subject.divergences(subject.logits)), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
