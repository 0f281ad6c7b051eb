"""The quantizers that use calibration, and HQQ at any magnitude."""

import pytest
import torch

from sglang_accel_plugins import AccelError, LinearLayer
from sglang_accel_plugins.cli.compare.accuracy import SCORING_TEXT
from sglang_accel_plugins.gemlite.scheme import parse
from sglang_accel_plugins.quant.algorithms import grid, smoothing, text_samples, weighted_fit
from sglang_accel_plugins.quant.algorithms.gptq import Gptq
from sglang_accel_plugins.quant.formats.torchao.schemes import SCHEMES
from sglang_accel_plugins.quant.layers.select import new_linear
from tests.support import calibrated, models
from tests.support.layers import relative_error, with_outliers

FITTED = ["gemlite-4-64", "gemlite-8-32", "int4wo-128"]


@pytest.fixture
def weight():
    torch.manual_seed(0)
    return torch.randn(48, 256)


def layer(name, weight, statistics):
    """Loaded as on a start with cached statistics."""
    described = LinearLayer("layer", weight.shape[1], (len(weight),), weight.dtype, weight.device)
    linear = new_linear(described, SCHEMES.get(name) or parse(name), calibrates=True)
    linear.calibrate(statistics)
    linear.load(0, weight)
    return linear


def served(name, weight, squares):
    identity = torch.eye(weight.shape[1], dtype=weight.dtype)
    statistics = None if squares is None else squares.expand(2, -1)
    return layer(name, weight, statistics).apply(identity, None).T


@pytest.mark.parametrize("name", FITTED)
def test_large_inputs_meet_exact_weights(weight, name):
    squares = torch.ones(256)
    squares[5::128] = 1e8
    errors, hqq = (served(name, weight, given) - weight for given in (squares, None))
    assert errors[:, 5::128].abs().max() < 1e-3 * hqq.abs().max()
    assert errors.norm() < 1.02 * hqq.norm()


@pytest.mark.parametrize("name", FITTED)
@pytest.mark.parametrize("excited", [1, 100, 250])
def test_inputs_that_the_text_never_excited_stay_safe(weight, name, excited):
    squares = torch.zeros(256)
    squares[torch.randperm(256)[:excited]] = 10 ** (4 * torch.rand(excited))
    scheme = SCHEMES.get(name) or parse(name)
    plain = grid.round_plainly(weight, scheme, scheme.group)
    errors = served(name, weight, squares) - weight
    assert errors.norm() < 1.5 * (plain.dequantize() - weight).norm()
    assert (errors.view(48, -1, scheme.group).abs() < 3 * plain.scales[..., None]).all()


@pytest.mark.parametrize("name", FITTED)
@pytest.mark.parametrize("is_calibrated", [True, False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_error_does_not_depend_on_magnitude(weight, name, is_calibrated, dtype):
    squares = torch.rand(256) if is_calibrated else None
    usual, *others = (
        relative_error(served(name, own := (weight * size).to(dtype), squares), own)
        for size in (0.02, 1e-4, 1e-5, 1e-9, 300)
    )
    assert others == pytest.approx([usual] * 4, rel=0.1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", FITTED)
def test_constant_groups_and_padding(name, dtype):
    weight = torch.tensor([0, 0.25, -3], dtype=dtype)[:, None].expand(3, 70)
    assert torch.equal(served(name, weight, torch.rand(70)), weight)


@pytest.mark.parametrize("name", ["gemlite-4-64", "int8dq"])
def test_a_layer_that_text_does_not_reach_says_so(weight, name):
    linear = layer(name, weight, torch.empty(0))
    assert linear.note == "no calibration, since text does not reach it"
    assert relative_error(linear.apply(torch.eye(256), None).T, weight) < 0.1


def test_int8_inputs_are_never_served_after_a_failed_calibration(weight):
    with pytest.raises(AccelError, match="int8dq needs calibration"):
        layer("int8dq", weight, None)


def test_the_fit_keeps_the_small_inputs_of_a_rare_token(weight):
    """Its one large input is no larger than the other tokens' inputs."""
    x = torch.randn(1000, 256)
    x[0] *= 1e-3
    x[0, 7], x[1] = 1, 0
    linear = layer("gemlite-4-64", weight, weighted_fit.measure(x))
    assert (linear.apply(x[:1], None) - x[:1] @ weight.T).norm() < 0.02 * weight[:, 7].norm()


def test_smoothing_keeps_the_small_inputs_of_a_rare_token(weight):
    weight[:, 7] = 0
    x = torch.randn(500, 256)
    x[0, 7], x[1] = 3000, 0
    plain = layer("int8dq", weight, torch.empty(0))
    statistics = plain.measure(x[250:], plain.measure(x[:250], None))
    errors = [
        relative_error(linear.apply(x[:1], None), x[:1] @ weight.T)
        for linear in (plain, layer("int8dq", weight, statistics))
    ]
    assert errors[0] > 0.9
    assert errors[1] < 0.5
    assert smoothing.factors(statistics).median() > 0.95


@pytest.mark.parametrize("tokens", [4000, 100])
def test_gptq_beats_the_fit_on_other_tokens(weight, tokens):
    scheme, mixing = SCHEMES["int4wo-64"], torch.randn(8, 256)
    x = (
        with_outliers(tokens + 500, 256, torch.float32, "cpu")
        + torch.randn(tokens + 500, 8) @ mixing
    )
    x[:tokens, 9] = 0
    seen, unseen = x[:tokens], x[tokens:]
    solved = Gptq(seen).quantize(weight, scheme, 64)
    fitted = calibrated.fitted(weight, weighted_fit.measure(seen), "int4wo-64")
    ours, theirs = ((unseen @ (own - weight).T).norm() for own in (solved.dequantize(), fitted))
    assert ours < 0.7 * theirs
    assert (solved.codes.min(), solved.codes.max()) == (-8, 7)


def test_the_built_in_text_shares_no_sentence_with_what_is_scored():
    def runs(text):
        words = text.lower().split()
        return set(zip(*(words[first:] for first in range(8)), strict=False))

    own = runs(" ".join(passage.content for passage in text_samples.built_in(chat=False)))
    assert len(own) > 2000
    assert not own & (runs(SCORING_TEXT.read_text()) | runs(models.TEXT.decode()))
