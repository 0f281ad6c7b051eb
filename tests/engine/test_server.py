"""The flag on SGLang's two ways to start a server."""

import sys

import pytest
import transformers
from prometheus_client.parser import text_string_to_metric_families

from tests.support import calibrated, models, reference
from tests.support.engines import ACCEL, SERVE, request

# On a rank, in two layers: half a byte for each weight, and two fp32 numbers for each group.
_IN_64S, _IN_32S = (128 + 64 + 192) * 128, 96 * 128
HELD = 2 * ((_IN_64S + _IN_32S) // 2 + 8 * (_IN_64S // 64 + _IN_32S // 32))


def test_sglang_serve_at_tp_2(host, tmp_path):
    # Biases, a tied head, and a width whose halves of 96 take no group of 64.
    changes = {"intermediate_size": 192, "tie_word_embeddings": True}
    folder = models.save(models.build(transformers.Qwen2Config(**models.SMALL | changes)), tmp_path)
    flags = ["--torchao-config", "gemlite-32-4-64", "--tp", "2", "--tokenizer-worker-num", "2"]

    # `sglang-accel serve` has to set up its dry run by itself. It then is `sglang serve`.
    is_ours = host.version == "0.5.23"
    command = [*ACCEL, "serve", folder, "--device", "cpu"] if is_ours else [*SERVE, folder]

    cache = tmp_path / "cache"
    settings = {
        "dry": not is_ours,
        "warm": True,
        "variables": {"SGLANG_ACCEL_CACHE_DIR": str(cache)},
    }
    with host.serve([*command, *flags, "--enable-metrics"], **settings) as (send, log):
        answers = send("/generate", request(models.prompts(1, 3, 70)))
        infos = [send("/server_info") for _ in range(8)]
        metrics = [s for f in text_string_to_metric_families(send("/metrics")) for s in f.samples]
        assert log().count(f"layers=8 weight_bytes={HELD} weight_share=") == 2

    reference.assert_matches(answers, calibrated.load(folder, calibrated.statistics(cache)))
    # SGLang's warm-up and these requests, and nothing of the calibration text's thousands.
    for name in ("prompt_tokens_total", "realtime_tokens_total"):
        assert 74 <= max(s.value for s in metrics if s.name == f"sglang:{name}") < 200
    assert infos[0]["version"] == host.version
    total = infos[0]["accel_memory"]["weight_bytes"]
    for name, value in {
        "plugin_active": 1,
        "plugin_weight_bytes": HELD,
        "model_weight_bytes": total,
    }.items():
        own = [sample for sample in metrics if sample.name == f"sglang_accel:{name}"]
        assert {s.labels["tp_rank"]: s.value for s in own} == {"0": value, "1": value}
        assert {s.labels.get("plugin", "gemlite") for s in own} == {"gemlite"}
    for info in infos:
        assert info["accel_plugins"] == {
            "gemlite": {
                "backend": "reference",
                "scheme": "gemlite-32-4-64",
                "layers": 8,
                "weight_bytes": HELD,
                "weight_share": pytest.approx(HELD / total, abs=1e-4),
                "fp8_prefill": 0,
                "fused_norms": 4,
                "fused_activations": 2,
                "calibration": "measured",
                "ranks": 2,
                "left_alone": {"the embedding and the head stay 16-bit": 2},
                "notes": {"group 32, since 64 does not divide 96": 2},
            }
        }


def test_launch_server_at_dp_2_from_yaml(new_host, llama, tmp_path):
    config = tmp_path / "serve.yaml"
    config.write_text("plugin: [gemlite]\ntorchao-config: gemlite-8-8-None\ndp-size: 2\n")
    command = [sys.executable, "-m", "sglang.launch_server", "--model-path", llama]
    # Each replica has a process group of its own, so they cannot share a rendezvous file.
    variables = {"SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": ""}
    variables["SGLANG_ACCEL_CACHE_DIR"] = str(tmp_path)

    with new_host.serve([*command, "--config", str(config)], variables=variables) as (send, _):
        body = request(models.prompts(20))
        answers = [send("/generate", body | {"routed_dp_rank": rank})[0] for rank in (0, 1)]
        report = send("/server_info")["accel_plugins"]["gemlite"]

    assert [answer["meta_info"]["dp_rank"] for answer in answers] == [0, 1]
    assert len(calibrated.files(tmp_path)) == 1
    model = calibrated.load(llama, calibrated.statistics(tmp_path), "gemlite-8-None")
    reference.assert_matches(answers, model)
    assert (report["scheme"], report["layers"], report["ranks"]) == ("gemlite-8-8-None", 8, 2)
