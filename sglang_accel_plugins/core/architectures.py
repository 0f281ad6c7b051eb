"""What a model's config.json says about whether it can be served in FP8.

tests/engine/test_architectures.py checks these lists against SGLang's model classes.
"""

from collections.abc import Mapping
from typing import Any

_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")


def _named(causal: str, multimodal: str = "") -> frozenset[str]:
    return frozenset(
        [f"{name}ForCausalLM" for name in causal.split()]
        + [f"{name}ForConditionalGeneration" for name in multimodal.split()]
    )


ANY_FP8 = _named(
    "Afmoe Apertus Arcee Cohere Cohere2 Cohere2Moe Ernie4_5_Moe GPTBigCode GPTJ Gemma Gemma2 "
    "Gemma3 Glm4 Glm4Moe Granite GraniteMoe GraniteMoeSWA GraniteMoeShared GraniteSWA "
    "HunYuanDenseV1 Laguna Lfm2 Lfm2Moe Llama Mellum MiniMaxM2 Ministral3 Mistral Mixtral "
    "NemotronH OPT Olmo2 Olmoe Phi Phi3 Qwen2 Qwen2Moe Qwen3 Qwen3Moe Qwen3Next Qwen3_5 "
    "Qwen3_5Moe Starcoder2",
    "Gemma3 Gemma4Unified Glm4v Glm4vMoe GlmOcr Llama4 Mistral3 Qwen2VL Qwen2_5_VL Qwen3VL "
    "Qwen3VLMoe Qwen3_5 Qwen3_5Moe",
)
"""ModelOpt's exports load with every FP8 algorithm."""
PLAIN_FP8 = _named("DeepseekV2 DeepseekV3 MiniCPM3", "Gemma4")
"""These load only in plain FP8, since SGLang's own code serves some of their projections."""
NO_FP8 = _named(
    "FalconH1 Glm4MoeLite GptOss GraniteMoeHybrid HrmText Olmo StableLm",
    "Mllama MuseGlimmer PaddleOCRVL Qwen4Exp",
) | {"GPT2LMHeadModel"}
"""SGLang 0.5.23 cannot load ModelOpt's exports of these. SGLang 1.0.1 fails on most of them."""
TESTED = ANY_FP8 | PLAIN_FP8 | NO_FP8


def name_of(config: Mapping[str, Any]) -> str | None:
    names = config.get("architectures")
    return str(names[0]) if names and isinstance(names, list) else None


def has_experts(config: Mapping[str, Any]) -> bool:
    places = [place for place in (config, config.get("text_config")) if isinstance(place, dict)]
    return any(place.get(key) not in (None, 0, 1) for place in places for key in _EXPERT_COUNTS)


def obstacle(config: Mapping[str, Any], algorithm: str, fp8_experts: bool = True) -> str | None:
    """Why ModelOpt's usual export of this model does not load, where that is known."""
    name = name_of(config)
    if name in NO_FP8:
        return f"SGLang 0.5.23's code for {name} cannot load ModelOpt's FP8"
    if algorithm != "FP8" and name in PLAIN_FP8:
        return f"{name} has projections that SGLang serves, and it knows only plain FP8"
    if algorithm != "FP8" and fp8_experts and name == "AfmoeForCausalLM":
        return "SGLang's code for it serves the MoE experts, and knows only plain FP8"
    return None
