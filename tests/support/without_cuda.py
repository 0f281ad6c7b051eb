"""A change to the host, for `packages.add_host_change`: modes that touch CUDA in passing."""


def change():
    import functools

    import torch

    def unpinned(make):
        return functools.wraps(make)(lambda *a, pin_memory=False, **k: make(*a, **k))

    for name in ("tensor", "zeros", "empty", "ones", "full", "arange"):
        setattr(torch, name, unpinned(getattr(torch, name)))
    torch.Tensor.pin_memory = lambda tensor: tensor
    torch.cuda.synchronize = lambda *_: None

    _lose_released_weights()


def _lose_released_weights():
    """As on a GPU, where memory that is released and resumed comes back with any content."""
    import torch
    from sglang.srt.model_executor.model_runner import ModelRunner
    from sglang.srt.utils.torch_memory_saver_adapter import _TorchMemorySaverAdapterNoop

    def tensors_in(value):
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, dict | list | tuple):
            for each in value.values() if isinstance(value, dict) else value:
                yield from tensors_in(each)
        elif type(value).__module__.startswith("sglang_accel_plugins"):
            in_main_memory = ("_statistics", "_fitted_smoothing")
            yield from tensors_in([v for k, v in vars(value).items() if k not in in_main_memory])

    def size_kv_cache(runner, *rest, original=ModelRunner.alloc_memory_pool, **more):
        def pause(_, tag):
            for module in runner.model.modules() if tag == "weights" else ():
                method = getattr(module, "quant_method", None)
                own = [*module.parameters(False), *module.buffers(False), method]
                for tensor in tensors_in(own):
                    tensor.untyped_storage().fill_(0x7F)

        _TorchMemorySaverAdapterNoop.pause = pause
        return original(runner, *rest, **more)

    ModelRunner.alloc_memory_pool = size_kv_cache
