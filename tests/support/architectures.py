"""A tiny checkpoint of any architecture that transformers has, and ModelOpt's exports of it."""

import copy
import json
import re
from pathlib import Path

import safetensors.torch
import torch
import transformers

from tests.support import fp8, models

# Whichever of these a config has, in the language model and in its encoders.
_SIZES = {
    "vocab_size vocab_size_per_layer_input": 256,
    "hidden_size d_model n_embd embed_dim word_embed_proj_dim out_hidden_size": 128,
    "intermediate_size intermediate_size_mlp ffn_dim ffn_hidden_size n_inner": 256,
    "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size": 128,
    "moe_shared_expert_intermediate_size expert_ffn_hidden_size": 128,
    "num_hidden_layers num_layers n_layer n_layers": 2,
    "depth encoder_layers decoder_layers first_k_dense_replace n_group topk_group": 1,
    "num_attention_heads n_head n_heads num_heads": 4,
    "encoder_attention_heads decoder_attention_heads": 4,
    "num_key_value_heads num_experts_per_tok moe_k moe_topk": 2,
    "num_experts num_local_experts n_routed_experts moe_num_experts": 4,
    "head_dim qk_nope_head_dim qk_rope_head_dim v_head_dim rotary_dim": 32,
    "q_lora_rank kv_lora_rank": 64,
    "linear_key_head_dim linear_value_head_dim mamba_head_dim mamba_d_head": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "mamba_num_heads mamba_n_heads": 8,
    "max_position_embeddings n_positions": 2048,
    "pad_token_id bos_token_id eos_token_id": 0,
}
SIZES = {name: size for names, size in _SIZES.items() for name in names.split()}

_HYBRID = {"layer_types": ["linear_attention", "full_attention"], "full_attention_interval": 2}
_YARN = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 1024}
_LATENT = {
    "num_key_value_heads": 4,
    "rope_parameters": _YARN | {"rope_theta": 1e4},
    "moe_layer_freq": 1,
    "first_k_dense_replace": 1,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
}
_ROPE_3D = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 6, 6]}
_IMAGES = {"text_config": {"rope_parameters": _ROPE_3D}}
_HALF_ROTARY = {"text_config": {"rope_parameters": _ROPE_3D | {"mrope_section": [2, 3, 3]}}}
_GEMMA_4 = {
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "hidden_size_per_layer_input": 32,
    "head_dim": 128,
    "global_head_dim": 128,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
}
_LLAMA_4_VISION = {
    **dict.fromkeys(("vision_output_dim", "projector_input_dim", "projector_output_dim"), 128),
    "intermediate_size": 512,
    "image_size": 56,
}
# What else an architecture needs, or has in its published models.
CHANGES = {
    "DeepseekV2ForCausalLM": _LATENT | {"topk_method": "greedy", "scoring_func": "softmax"},
    "DeepseekV3ForCausalLM": _LATENT,
    "FalconH1ForCausalLM": {"mamba_d_ssm": 256, "mamba_d_head": 32},
    "Gemma2ForCausalLM": {"hidden_act": "gelu_pytorch_tanh"},
    "Gemma3ForConditionalGeneration": {"vision_config": {"vision_use_head": False}},
    "Gemma4ForConditionalGeneration": {"text_config": _GEMMA_4, "vision_config": {}},
    "Gemma4UnifiedForConditionalGeneration": {"text_config": {"hidden_size_per_layer_input": 0}},
    "Glm4MoeLiteForCausalLM": _LATENT,
    "Glm4vForConditionalGeneration": _IMAGES,
    "Glm4vMoeForConditionalGeneration": _HALF_ROTARY,
    "GlmOcrForConditionalGeneration": _HALF_ROTARY,
    "GptOssForCausalLM": {"intermediate_size": 128},
    "GraniteMoeHybridForCausalLM": {"layer_types": ["mamba", "attention"]},
    "HunYuanDenseV1ForCausalLM": {"use_qk_norm": True},
    "Lfm2MoeForCausalLM": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "Llama4ForConditionalGeneration": {"vision_config": _LLAMA_4_VISION},
    "MiniCPM3ForCausalLM": {"num_key_value_heads": 4},
    "MiniMaxM2ForCausalLM": {
        "scoring_func": "sigmoid",
        "use_routing_bias": True,
        "use_qk_norm": True,
    },
    "Mistral3ForConditionalGeneration": {"tie_word_embeddings": False},
    "MllamaForConditionalGeneration": {"text_config": {"cross_attention_layers": [1]}},
    "NemotronHForCausalLM": {"layers_block_type": ["mamba", "attention", "mlp", "moe"]},
    "OlmoeForCausalLM": {"num_key_value_heads": 4},
    "PaddleOCRVLForConditionalGeneration": _IMAGES,
    "Qwen2ForCausalLM": {"tie_word_embeddings": True},
    "Qwen2VLForConditionalGeneration": _IMAGES | {"vision_config": {"in_chans": 3}},
    "Qwen2_5_VLForConditionalGeneration": _IMAGES,
    "Qwen3NextForCausalLM": _HYBRID,
    "Qwen3VLMoeForConditionalGeneration": {"text_config": {"moe_intermediate_size": 32}},
    "Qwen3_5ForCausalLM": _HYBRID,
    "Qwen3_5ForConditionalGeneration": {"text_config": _HYBRID},
    "Qwen3_5MoeForCausalLM": _HYBRID,
    "Qwen3_5MoeForConditionalGeneration": {"text_config": _HYBRID},
}


def _shrunk(config, changes):
    """The keywords for a tiny version of a default config."""
    known = config.to_dict().keys() & type(config).__dataclass_fields__.keys()
    keywords = {name: size for name, size in SIZES.items() if name in known} | changes
    for name, kind in config.sub_configs.items():
        if part := getattr(config, name, None) or (name in changes and kind()):
            keywords[name] = type(part)(**_shrunk(part, changes.get(name, {}))).to_dict()
    return keywords


def build(architecture, seed=0, **changes):
    """Rows and matrices differ in size, so that a misplaced scale shows."""
    kind = getattr(transformers, architecture)
    keywords = _shrunk(kind.config_class(), CHANGES.get(architecture, {}) | changes)
    torch.manual_seed(seed)
    with torch.device("meta"):
        size = kind(kind.config_class(**copy.deepcopy(keywords))).num_parameters()
    assert size < 50e6, f"{architecture} needs more sizes: it has {size:,} parameters"
    model = kind(kind.config_class(**keywords)).eval().requires_grad_(False)
    for weight in model.parameters():
        if weight.dim() > 1:
            outputs_last = weight.dim() == 3 and architecture.startswith(("Llama4", "GptOss"))
            sizes = (len(weight), 1, weight.shape[2]) if outputs_last else (*weight.shape[:-1], 1)
            rows = 4 ** torch.rand(sizes) * 4 ** torch.rand(())
            weight.copy_(0.01 * torch.randn_like(weight) * rows)
        else:
            weight += 0.1 * torch.rand_like(weight)
    return model


def as_published(folder):
    """SGLang reads a few things only as older versions of transformers wrote them."""
    folder, tower = Path(folder), re.compile(r"^vision_tower\.(?=embeddings|encoder|post_|head)")
    config, tensors = json.loads((folder / "config.json").read_text()), fp8.read_tensors(folder)
    if config["model_type"] == "gemma3":
        tensors = {tower.sub("vision_tower.vision_model.", name): t for name, t in tensors.items()}
    if config["model_type"] == "qwen3_vl_moe":
        fused = [name for name in tensors if name.endswith(("gate_up_proj", "experts.down_proj"))]
        tensors |= {name: tensors[name].mT.contiguous() for name in fused}
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    if config["model_type"] == "nemotron_h":
        del config["layers_block_type"], config["mtp_layers_block_type"]
        config["hybrid_override_pattern"] = "M*-E"
    if config["model_type"] == "qwen3_next":
        config["full_attention_interval"] = 2
    (folder / "config.json").write_text(json.dumps(config))
    # SGLang looks in the index to learn whether Llama 4 has its encoder.
    index = {"metadata": {}, "weight_map": dict.fromkeys(tensors, "model.safetensors")}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def save(architecture, folder, seed=0, **changes):
    models.save(build(architecture, seed, **changes), folder)
    as_published(folder)
    return str(folder)


def simulated(source, algorithm, kv_cache=False, experts=True):
    """ModelOpt's own model, with its fake quantizers, as its examples make it."""
    import modelopt.torch.quantization as mtq

    recipe = copy.deepcopy(getattr(mtq, fp8.RECIPES[algorithm]))
    if kv_cache:
        recipe["quant_cfg"] += copy.deepcopy(mtq.FP8_KV_CFG["quant_cfg"])
    if not experts:
        recipe["quant_cfg"].append({"quantizer_name": "*.experts*", "enable": False})
    text = torch.tensor(models.prompts(64))
    return mtq.quantize(load(source), recipe, lambda model: model(input_ids=text, use_cache=False))


def load(source):
    [architecture] = transformers.AutoConfig.from_pretrained(source).architectures
    model = getattr(transformers, architecture).from_pretrained(source, dtype=torch.float32)
    return model.requires_grad_(False)


def export(source, folder, algorithm, **settings):
    from modelopt.torch.export import export_hf_checkpoint

    with torch.no_grad():
        export_hf_checkpoint(simulated(source, algorithm, **settings), export_dir=folder)
    as_published(folder)
    return str(folder)
