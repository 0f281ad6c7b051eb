"""The host's own layers on the plugin. The CPU tests the guards, and a GPU the kernels too."""

import functools

import pytest
import torch
from sglang.srt.layers.activation import GeluAndMul, SiluAndMul
from sglang.srt.layers.layernorm import Gemma3RMSNorm, Gemma4RMSNorm, GemmaRMSNorm, RMSNorm

from sglang_accel_plugins.flashinfer import operators as ours
from tests.support.norm_act import assert_rounded, operators, plugged, slow_at_few_tokens

pytestmark = pytest.mark.parametrize(
    ("device", "dtype"),
    [
        ("cpu", torch.bfloat16),
        pytest.param("cuda", torch.float16, marks=pytest.mark.gpu),
        pytest.param("cuda", torch.bfloat16, marks=pytest.mark.gpu),
    ],
    ids=str,
)
# Each makes a tensor of the given width from `new`, which takes a shape.
LAYOUTS = {
    "dense": lambda new, width: new(7, width),
    "one row": lambda new, width: new(1, width),
    "no rows": lambda new, width: new(0, width),
    "one dimension": lambda new, width: new(width),
    "rows apart": lambda new, width: new(7, width // 8 * 8 + 64)[:, 8 : 8 + width],
    "rows oddly apart": lambda new, width: new(7, width + 3)[:, :width],
    "one row of a wider tensor": lambda new, width: new(1, width + 3)[:, :width],
    "off by one value": lambda new, width: new(7 * width + 1)[1:].view(7, width),
    "off by 16 bytes": lambda new, width: new(7 * width + 8)[8:].view(7, width),
    "transposed": lambda new, width: new(width, 7).T,
    "heads": lambda new, width: new(7, 3, width),
    "heads of a fused qkv": lambda new, width: new(7, 5, width)[:, 1:4],
    "heads first": lambda new, width: new(1, 7, 3, width).transpose(1, 2),
}
DENSE = ("dense", "one row", "one dimension", "one row of a wider tensor", "heads")
GATES = {"silu": SiluAndMul, "gelu": lambda: GeluAndMul("none"), "gelu_tanh": GeluAndMul}


@pytest.fixture
def new(device, dtype):
    return functools.partial(torch.randn, device=device, dtype=dtype)


@pytest.mark.parametrize("width", [64, 111, 3420, 3584, 16384])
@pytest.mark.parametrize("kind", [RMSNorm, GemmaRMSNorm, Gemma3RMSNorm])
def test_norm_in_every_layout(device, dtype, new, kind, width):
    norm, exact = plugged(kind(width, eps=0.1), device, dtype)
    for layout in LAYOUTS.values():
        x, residual = layout(new, width), layout(new, width)
        expected = [exact(x), *exact(x, residual)]
        with operators() as called:
            results = [norm(x), *norm(x, residual)]
        assert called == ["norm", "add_norm"]
        for result, right in zip(results, expected, strict=True):
            assert_rounded(result, right, dtype)
        if x.dim() == 2 or x.is_contiguous():  # As on the host's GPU path.
            assert torch.equal(x, results[1])
            assert torch.equal(residual, results[2])


def test_norm_writes_only_its_own_columns(device, dtype, new):
    norm, exact = plugged(RMSNorm(128), device, dtype)
    whole, residual = new(5, 512), new(5, 128)
    expected = whole.float()
    expected[:, 128:256], _ = exact(whole[:, 128:256], residual)
    with operators():
        norm(whole[:, 128:256], residual)
    assert_rounded(whole, expected, dtype)


@pytest.mark.parametrize("kind", [RMSNorm, GemmaRMSNorm])
def test_further_addition_goes_into_a_new_residual(device, dtype, new, kind):
    norm, exact = plugged(kind(128), device, dtype)
    x, residual, further = new(3, 5, 128)
    before, expected = residual.clone(), exact(x, residual + further)
    with operators() as called:
        results = norm(x, residual, post_residual_addition=further)
    assert called == ["add_norm"]
    assert torch.equal(residual, before)
    for result, right in zip(results, expected, strict=True):
        assert_rounded(result, right, dtype)


@pytest.mark.parametrize(
    "make",
    [
        lambda: Gemma4RMSNorm(128),
        lambda: Gemma4RMSNorm(128, scale_shift=1.0),
        lambda: Gemma4RMSNorm(128, scale_shift=1.0, with_scale=False),
    ],
)
def test_gemma_4(device, dtype, new, make):
    norm, exact = plugged(make(), device, dtype)
    x = new(3, 5, 128)
    with operators() as called:
        assert_rounded(norm(x), exact(x), dtype)
    assert called == ["norm"]


@pytest.mark.parametrize("kind", [RMSNorm, Gemma3RMSNorm])
def test_weight_in_fp32(device, dtype, new, kind):
    norm, exact = plugged(kind(3584), device, dtype, weight_dtype=torch.float32)
    x = new(5, 3584)
    with operators() as called:
        assert_rounded(norm(x), exact(x), dtype)
        # The sum is x itself, which the host's Gemma code would otherwise round.
        assert_rounded(norm(x, torch.zeros_like(x))[0], exact(x), dtype)
    assert called == []


def test_weight_that_is_replaced_and_misaligned(device, dtype, new):
    norm, _ = plugged(RMSNorm(128), device, dtype)
    norm.weight = torch.nn.Parameter(new(129)[1:])
    x = new(5, 128)
    with operators() as called:
        assert_rounded(norm(x), norm.forward_native(x.float()), dtype)
    assert called == ["norm"]


def test_calls_that_only_the_host_can_compute(device, dtype, new):
    norm, _ = plugged(RMSNorm(128), device, dtype)
    gate, _ = plugged(SiluAndMul(), device, dtype)
    x = new(5, 128)
    calls = [(x.float(),), (x, x), (x, x.float()), (x, new(1, 128)), (x, new(128).expand(5, -1))]
    with operators() as called:
        for arguments in calls:
            torch.testing.assert_close(
                norm(*arguments), norm.forward_native(*arguments), rtol=0, atol=0
            )
        assert torch.equal(gate(x.float()), gate.forward_native(x.float()))
        with pytest.raises(ValueError, match="hidden_size to be 128, but found: 64"):
            norm(new(4, 64))
        with pytest.raises(RuntimeError, match="size of tensor"):
            gate(new(4, 7))
    assert called == []


def test_too_many_elements_go_in_pieces(device, dtype, new, monkeypatch):
    """tests/gpu has the real limit."""
    norm, exact = plugged(RMSNorm(40), device, dtype)
    monkeypatch.setattr(ours, "TOO_MANY_ELEMENTS", 130 * 40)
    x, residual = new(300, 40), new(300, 48)[:, :40]
    assert [len(rows) for (rows,) in ours._row_chunks(x)] == [128, 128, 44]
    expected = [exact(x), *exact(x, residual)]
    with operators():
        for result, right in zip([norm(x), *norm(x, residual)], expected, strict=True):
            assert_rounded(result, right, dtype)


@pytest.mark.parametrize("width", [1, 111, 3420, 14336])
@pytest.mark.parametrize("function", GATES)
def test_gate_in_every_layout(device, dtype, new, function, width):
    gate, exact = plugged(GATES[function](), device, dtype)
    many = {"many rows": lambda new, width: new(256, width)}
    for name, layout in (LAYOUTS | many).items():
        x = layout(new, 2 * width)
        with operators() as called:
            result = gate(x)
        few_whole_vectors = width == 14336 and name in DENSE
        assert called == (
            [] if x.is_cuda and slow_at_few_tokens() and few_whole_vectors else ["gate"]
        )
        # FlashInfer takes tanh from the GPU's approximation, which is good to 11 bits.
        first, second = x.float().chunk(2, dim=-1)
        slack = 2**-11 * (first * second).abs() if function == "gelu_tanh" and x.is_cuda else 0
        assert_rounded(result, exact(x), dtype, slack)


def test_one_compiled_graph_serves_all_row_counts(device, dtype, new):
    norm, _ = plugged(RMSNorm(136), device, dtype)  # Eager calls of this width never yield.
    gate, _ = plugged(SiluAndMul(), device, dtype)
    graphs = []

    def block(x, residual):
        x, residual = norm(norm(x), residual)
        return gate(x), residual

    def backend(graph, inputs):
        graphs.append(graph.code)
        name = "inductor" if device == "cuda" else "aot_eager"
        return torch._dynamo.lookup_backend(name)(graph, inputs)

    torch.compiler.reset()
    for layer in (norm, gate):
        layer.enter_torch_compile(num_tokens=1)
    compiled = torch.compile(block, backend=backend, fullgraph=True)
    with torch.no_grad():
        for rows in (5, 2, 700):
            x, residual = new(rows, 136), new(rows, 136)
            for tensor in (x, residual):
                torch._dynamo.mark_dynamic(tensor, 0)
            expected = block(x, residual.clone())
            torch.testing.assert_close(compiled(x, residual), expected, rtol=0, atol=0)
            assert torch.equal(residual, expected[1])
    (code,) = graphs
    for name in ("norm", "add_norm", "gate"):
        assert f"sglang_accel.flashinfer_{name}" in code
    norm.leave_torch_compile()
    with operators() as called:
        norm(x)
    assert called == ["norm"]
