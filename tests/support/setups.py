"""Each way to turn a plugin on, with the model that the engine should then equal."""

import functools
from dataclasses import dataclass

from tests.support import calibrated, experts, fp8, models, reference, schemes, wna16


def _int8(model, ranks):
    gemm = functools.partial(schemes.on_cpu, scheme="int8wo")
    experts.replace(model, lambda part: schemes.values(schemes.quantized(part, "int8wo")), ranks)
    return schemes.replace_projections(model, gemm, ranks)


@dataclass(frozen=True)
class Setup:
    plugin: str
    keywords: dict
    save: object = models.save
    """From a model and a folder to the checkpoint."""
    load: object = lambda folder, ranks: reference.load(folder)
    assert_close: object = reference.assert_close

    def model(self, folder, ranks, statistics):
        """An engine that has calibrated leaves `statistics`."""
        return calibrated.load(folder, statistics) if statistics else self.load(folder, ranks)


def _save_fp8(model, folder):
    return fp8.save(model, folder, fp8.STATIC, keep=("lm_head", *models.unserved(model)))


def _save_torchao(model, folder):
    kept = ["lm_head", *models.unserved(model)]
    return schemes.save(model, folder, schemes.config("int8wo"), modules_to_not_convert=kept)


SETUPS = {
    "gemlite": Setup(
        "gemlite",
        {"plugin": ["gemlite"]},
        load=lambda folder, ranks: reference.load(folder, bits=4, ranks=ranks),
    ),
    "torchao": Setup(
        "torchao",
        {"torchao_config": "int8wo"},
        load=lambda folder, ranks: _int8(reference.load(folder), ranks),
    ),
    "torchao checkpoint": Setup(
        "torchao", {}, _save_torchao, lambda folder, ranks: schemes.load_saved(folder, ranks=ranks)
    ),
    "modelopt-fp8": Setup("modelopt-fp8", {}, _save_fp8, fp8.load, fp8.assert_matches),
    "wna16": Setup("wna16", {"plugin": ["wna16"]}, wna16.save, wna16.load),
    "flashinfer": Setup("flashinfer", {"plugin": ["flashinfer"]}),
    "te-overlap": Setup(
        "te-overlap",
        {"plugin": ["te-overlap"], "tp_size": 2, "te_backend": "torch", "te_min_tokens": 8},
    ),
}
