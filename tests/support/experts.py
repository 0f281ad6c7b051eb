"""Tiny mixtures of experts, and each rank's part of their matrices."""

import transformers

from tests.support import models

_SIZES = models.SMALL | {"head_dim": 32, "num_experts_per_tok": 2}
CONFIGS = {
    "Qwen3-MoE": transformers.Qwen3MoeConfig(**_SIZES, num_experts=4, moe_intermediate_size=128),
    "Mixtral": transformers.MixtralConfig(**_SIZES, num_local_experts=4),
    "GLM-4-MoE": transformers.Glm4MoeConfig(
        **_SIZES,
        n_routed_experts=4,
        moe_intermediate_size=128,
        first_k_dense_replace=0,
        routed_scaling_factor=2.5,
    ),
}


def build(name, seed=0):
    return models.build(CONFIGS[name], seed).requires_grad_(False)


def parts(model, ranks=1, by_expert=False):
    """Yields a layer's name, a rank, its number for an expert, a projection, and a view of that.

    With `by_expert`, ranks have whole experts, as under expert parallelism.
    """
    for name, module in model.named_modules():
        for expert in range(len(module.down_proj)) if name.endswith(".experts") else ():
            gate, up = module.gate_up_proj[expert].chunk(2)
            for projection, matrix in (
                ("gate", gate),
                ("up", up),
                ("down", module.down_proj[expert]),
            ):
                if by_expert:
                    yield name, *divmod(expert, len(module.down_proj) // ranks), projection, matrix
                    continue
                for rank, part in enumerate(matrix.chunk(ranks, int(projection == "down"))):
                    yield name, rank, expert, projection, part


def replace(model, quantize, ranks=1, by_expert=False):
    for *_, part in parts(model, ranks, by_expert):
        part.copy_(quantize(part))
    return model
