"""A small Qwen2.5-VL, made by giving a Qwen2 checkpoint of any format an image encoder."""

import json
from pathlib import Path

import numpy
import safetensors.torch
import torch
import transformers
from PIL import Image

from tests.support import models

_MARKS = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
_SIZES = models.SMALL | {"vocab_size": 256 + len(_MARKS), "rms_norm_eps": 1e-6}
_PROMPT = "<|vision_start|><|image_pad|><|vision_end|>{}"
TEXTS = "abcdefgh"


def text_model():
    return models.build(transformers.Qwen2Config(**_SIZES))


def _whole():
    rope = {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": [4, 6, 6]}
    encoder = {"depth": 1, "hidden_size": 64, "intermediate_size": 128, "num_heads": 2}
    config = transformers.Qwen2_5_VLConfig(
        text_config=_SIZES | {"rope_parameters": rope},
        vision_config=encoder | {"out_hidden_size": 128, "fullatt_block_indexes": [0]},
        vision_start_token_id=256,
        vision_end_token_id=257,
        image_token_id=258,
        video_token_id=259,
        architectures=["Qwen2_5_VLForConditionalGeneration"],
    )
    torch.manual_seed(0)
    return transformers.AutoModelForImageTextToText.from_config(config).eval()


def add_encoder(folder):
    """Returns the arguments for `generate` that show the engine an image."""
    folder, whole = Path(folder), _whole()
    tensors = {f"visual.{name}": t for name, t in whole.model.visual.state_dict().items()}
    safetensors.torch.save_file(tensors, folder / "visual.safetensors")
    (folder / "model.safetensors.index.json").unlink(missing_ok=True)

    block = json.loads((folder / "config.json").read_text()).get("quantization_config")
    whole.config.update({"quantization_config": block} if block else {})
    whole.config.save_pretrained(folder)
    if (description := folder / "hf_quant_config.json").exists():
        description.write_text(description.read_text().replace('"lm_head"', '"lm_head", "visual*"'))

    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"))
    tokenizer.add_tokens(_MARKS, special_tokens=True)
    tokenizer.pad_token = _MARKS[-1]
    parts = transformers.Qwen2VLImageProcessor(), tokenizer, transformers.Qwen2VLVideoProcessor()
    transformers.Qwen2_5_VLProcessor(*parts).save_pretrained(folder)
    pixels = numpy.random.RandomState(0).randint(0, 255, (56, 56, 3), dtype="uint8")
    Image.fromarray(pixels).save(folder / "image.png")
    return {
        "prompt": [_PROMPT.format(text) for text in TEXTS],
        "image_data": [str(folder / "image.png")] * len(TEXTS),
        "sampling_params": {"temperature": 0, "max_new_tokens": 1},
        "return_logprob": True,
    }


@torch.no_grad()
def scores(folder, text, answers):
    """The engine's score for each answer's token, and that of `text` behind the same encoder."""
    whole, processor = _whole(), transformers.AutoProcessor.from_pretrained(folder)
    for name, module in text.named_modules():
        if name.endswith(("_proj", "norm", "embed_tokens", "lm_head")):
            whole.set_submodule(name.replace("model.", "model.language_model."), module)
    image, pairs = Image.open(Path(folder, "image.png")), []
    for own, answer in zip(TEXTS, answers, strict=True):
        [(score, token, _)] = answer["meta_info"]["output_token_logprobs"]
        given = processor(text=[_PROMPT.format(own)], images=[image], return_tensors="pt")
        pairs.append([score, float(whole(**given).logits[0, -1].log_softmax(-1)[token])])
    return torch.tensor(pairs).T
