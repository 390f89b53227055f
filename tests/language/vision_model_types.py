"""What becomes of each type of vision-language model, and its section of docs/model-types.md."""

import textwrap

import transformers

from tests.support.vision_types import TYPES

_ANOTHER_WAY = "Cross-attention to the image, or embeddings merged by a mask", "in another way"
_NO_TOKENS = "An image that takes no tokens of the prompt", "gives an image no tokens"
# The cause, and what the refusal says of it.
REFUSED = {
    "blip": _NO_TOKENS,
    "ernie4_5_vl_moe": ("Other experts for an image's tokens", "moe_mm_token_type_ids"),
    "git": _NO_TOKENS,
    "hunyuan_vl": ("Positions that count within and across images", "do not just move along"),
    "idefics": _ANOTHER_WAY,
    "kosmos-2": _ANOTHER_WAY,
    "kosmos-2.5": _ANOTHER_WAY,
    "mllama": _ANOTHER_WAY,
    "molmo3": ("An input made from both the text and the image", "grounding_indices"),
}
NOT_TRIED = {
    **dict.fromkeys(["diffusion_gemma", "pi0", "pi05"], "It does not write a token at a time"),
    **dict.fromkeys(["instructblip", "instructblipvideo"], "Its encoder also reads the prompt"),
    "evolla": "It reads proteins",
    "gemma3n": "Its vision tower cannot be made tiny",
}
ELSEWHERE = {
    **dict.fromkeys(
        ["florence2", "pix2struct", "pp_formulanet", "t5gemma2", "udop", "vision-encoder-decoder"],
        "An encoder-decoder",
    ),
    "mistral4": "A causal model of text alone",
}
CONVERTED = [name for name in TYPES if name not in REFUSED | NOT_TRIED | ELSEWHERE]
WINDOWED = ["deepseek_ocr2", "deepseek_vl_hybrid", "got_ocr2", "pp_chart2table", "unlimited_ocr"]
"""Their SAM towers attend in many windows with a bias, for which the checker has a warning."""
NEED_TORCHVISION = [
    *("apertus1p5", "cohere2_vision", "fast_vlm", "fuyu", "gemma4_unified", "inkling2"),
    *("inkling2_loop", "inkling_mm_model", "kimi_k25", "lfm2_vl", "llama4", "minicpm_ocr"),
    *("minimax_m3_vl", "mistral3", "mistral_large4", "molmo2", "molmo3", "muse_glimmer"),
    *("muse_spark", "nemotron_h_omni", "perception_lm", "step3p7", "unlimited_ocr"),
]
"""transformers has no processor for these that works with Pillow alone. Two also need timm."""


def section(rows):
    """`rows` makes a table's rows from the label of each type."""
    summary = textwrap.fill(
        f"Of the {len(TYPES)} types in the image-text-to-text mapping of transformers"
        f" {transformers.__version__}, {len(CONVERTED)} convert as"
        f" [vision-language models](vision-language.md), {len(REFUSED)} are refused,"
        f" {len(NOT_TRIED)} were not tried, and {len(ELSEWHERE)} are of another kind. `make sweep`"
        " builds a tiny model of each with its own processor, feeds the package a prompt with two"
        " images (or one, if it takes no more) and then single tokens, and compares the logits with"
        " a whole pass. In `gpu` with float32, each token must be within 1%, and in `ane` their"
        f" median within 2%. It skips the {len(NEED_TORCHVISION)} that need torchvision, and"
        " timm, where those are not installed.",
        100,
    )
    needs = {x: "torchvision" if x in NEED_TORCHVISION else "Pillow" for x in CONVERTED}
    return f"""## Vision-language models

{summary}

In `ane`, `chameleon` is refused, as it forbids tokens with a number beyond float16. In `gpu`, the
SAM towers of {", ".join(f"`{name}`" for name in WINDOWED)}
get the warning [`W-SDPA-GPU`](rules.md).

| Its processor needs | Converts |
|---|---|
{rows(needs)}

| Cause | Refused |
|---|---|
{rows({name: cause for name, (cause, _) in REFUSED.items()})}

| Cause | Not tried here |
|---|---|
{rows(NOT_TRIED | ELSEWHERE)}
"""
