"""A stub of SGLang's compiled CUDA kernels during a dry run on the CPU.

SGLang imports the real package before any plugin loads, and that import needs a CUDA driver.
Here every name imports, and calling one is an error.
"""

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NoReturn

import torch


class _Stub:
    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> "_Stub":
        if attribute.startswith("__"):
            raise AttributeError(attribute)
        return _Stub(f"{self._name}.{attribute}")

    def __call__(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise RuntimeError(f"{self._name} needs a GPU, and this is a dry run on the CPU.")


__getattr__ = _Stub(__name__).__getattr__


class _Submodules:
    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        loader: Any = self
        return ModuleSpec(name, loader, is_package=True) if name.startswith("sgl_kernel.") else None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = _Stub(module.__name__).__getattr__


sys.meta_path.insert(0, _Submodules())

# The modules of Qwen3.5 and Gemma 4 look these up as they are imported.
for _operator in (
    "fused_sigmoid_mul_cpu",
    "fused_qk_gemma_rmsnorm_cpu",
    "fused_qk_gemma_rmsnorm_with_gate_cpu",
    "fused_qkvzba_split_reshape_cat_contiguous_cpu",
    "gemma_qkv_rmsnorm_cpu",
    "gemma_rmsnorm_residual_scalar_cpu",
    "gemma_dual_rmsnorm_residual_scalar_cpu",
    "gemma4_fused_routing_cpu",
    "gemma_routing_post_topk_cpu",
):
    setattr(torch.ops.sgl_kernel, _operator, _Stub(f"sgl_kernel.{_operator}"))
