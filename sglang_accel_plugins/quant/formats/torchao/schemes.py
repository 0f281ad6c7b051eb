"""torchao's schemes, under the names that `--torchao-config` takes."""

import functools

from sglang_accel_plugins.quant.scheme import Scheme

_scheme = functools.partial(Scheme, quantizer="torchao")
SCHEMES = {
    scheme.name: scheme
    for scheme in (
        *(_scheme(f"int4wo-{group}", "int", 4, group) for group in (32, 64, 128, 256)),
        _scheme("int8wo", "int", 8),
        _scheme("int8dq", "int", 8, activations="torchao_per_token"),
        _scheme("fp8wo", "fp8", 8),
        _scheme("fp8dq-per_tensor", "fp8", 8, activations="torchao_per_tensor"),
        _scheme("fp8dq-per_row", "fp8", 8, activations="torchao_per_token"),
    )
}
