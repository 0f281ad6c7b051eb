"""Each cell of the tables in docs/combining.md. The columns take turns on the two hosts."""

import functools
import json
import re
from pathlib import Path

import pytest
import torch
import transformers

from sglang_accel_plugins.host.seams import TESTED_VERSIONS
from tests.gpu.test_combinations import ON_ONE_GPU
from tests.support import adapters, engines, models, packages, reference, vision, wna16
from tests.support.engines import CPU, from_disk, request
from tests.support.setups import SETUPS

PAGE = (Path(__file__).parents[2] / "docs" / "combining.md").read_text()
# Many and short, since one value that tips over to the next FP8 number moves all that follow it.
PROMPTS = models.prompts(*range(9, 25))
GENERATE = ["generate", request(PROMPTS, new_tokens=2)]
FOUR_BITS = {"gemlite": {}, "torchao": {"torchao_config": "int4wo-64"}}
LORA = {"enable_lora": True, "max_lora_rank": 8, "lora_target_modules": ["all"]}


def cells(heading):
    table = re.search(rf"## {heading}\n\n((?:\|.*\n)+)", PAGE)[1].splitlines()
    (_, *columns), _, *rows = ([cell.strip() for cell in row.split("|")[1:-1]] for row in table)
    return [
        (row, column, cell)
        for row, *own in rows
        for column, cell in zip(columns, own, strict=True)
        if cell
    ]


class Trial:
    """Engines with one column's plugin."""

    def __init__(self, column, new_folder):
        self.setup, self.new_folder = SETUPS[column], new_folder
        host = engines.find_host(TESTED_VERSIONS[list(SETUPS).index(column) % 2])
        self.host = host.with_path(packages.add_host_change(new_folder(), packages.WITHOUT_CUDA))
        self.ranks = self.setup.keywords.get("tp_size", 1)
        self.folder = self.save(models.llama())

    def save(self, model):
        return self.setup.save(model, self.new_folder())

    def keywords(self, **more):
        plugins = [*self.setup.keywords.get("plugin", ()), *more.pop("plugin", ())]
        given = {"model_path": self.folder, "log_level": "warning"} | self.setup.keywords | more
        return CPU | given | {"plugin": plugins}

    def run(self, engine, calls=(GENERATE,), layers=None, **variables):
        results, outcome = self.host.script({"engine": engine, "calls": calls}, variables=variables)
        assert results, outcome.log
        assert "error" not in results[0], results[0]
        report = results[0]["info"]["accel_plugins"][self.setup.plugin]
        assert report["layers"] == (layers or (7 if self.setup.plugin == "flashinfer" else 8))
        self.statistics = outcome.statistics
        if gemlite := results[0]["info"]["accel_plugins"].get("gemlite"):
            assert (gemlite["calibration"] == "measured") != ("pp_size" in engine)
        if self.setup.plugin == "te-overlap":
            for state in results[0]["info"]["internal_states"]:
                assert state["accel_counters"]["te-overlap"]["prefills"]
        return results[0]["answers"], results[0]["info"]

    def check(self, answers, folder=None, ranks=None, change=lambda model: model):
        model = change(
            self.setup.model(folder or self.folder, ranks or self.ranks, self.statistics)
        )
        self.setup.assert_close(
            reference.engine_logprobs(answers), reference.logprobs(model, answers)
        )

    def refusal(self, **more):
        results, outcome = self.host.script({"engine": self.keywords(**more)})
        return results[0]["error"] if results else outcome.log

    def left_to_the_host(self, **more):
        """Only as far as the launcher: SGLang's own FP8 does not run on this CPU."""
        steps = [{"flags": list(engines.as_flags(self.keywords(**more)))}]
        steps.append({"flags": [*steps[0]["flags"], "--plugin", self.setup.plugin]})
        (unnamed, named), outcome = self.host.script(*steps)
        assert unnamed["settings"]["checkpoint"] is None
        assert "left to SGLang's own code" in outcome.log
        return named["error"]

    @property
    def long_life(self):
        """One engine for the features that can share it."""
        results, self.statistics = self._long_life
        return results

    @functools.cached_property
    def _long_life(self):
        config = self.new_folder() / "serve.yaml"
        saved = self.keywords(chunked_prefill_size=16)
        config.write_text(
            "".join(f"{k.replace('_', '-')}: {json.dumps(v)}\n" for k, v in saved.items())
        )
        other = self.save(models.llama(seed=1))
        prefixed = request([prompt + PROMPTS[0] for prompt in PROMPTS], new_tokens=2)
        calls = {
            "first": GENERATE,
            "cached": ["generate", prefixed | {"logprob_start_len": 8}],
            "update": from_disk(other),
            "updated": GENERATE,
            "release": ["release_memory_occupation", {}],
            "resume": ["resume_memory_occupation", {}],
            "reload": from_disk(self.folder),
            "resumed": GENERATE,
        }
        allowed = {"SGLANG_PLUGINS": "change,sglang_accel_plugins"}
        answers, info = self.run(["--config", str(config)], list(calls.values()), **allowed)
        return dict(zip(calls, answers, strict=True)) | {
            "other": other,
            "info": info,
        }, self.statistics


def at_first(trial):
    assert trial.long_life["info"]["chunked_prefill_size"] == 16 < max(map(len, PROMPTS))
    trial.check(trial.long_life["first"])


def radix_cache(trial):
    answers = trial.long_life["cached"]
    for prompt, answer in zip(PROMPTS, answers, strict=True):
        assert answer["meta_info"]["cached_tokens"] == 8
        answer["meta_info"]["input_token_logprobs"][:0] = [[None, token] for token in prompt[:8]]
    known = [score for a in answers for score, *_ in reference.scored(a)[1:]]
    expected = reference.logprobs(
        trial.setup.model(trial.folder, trial.ranks, trial.statistics), answers
    )
    is_known = torch.tensor([score is not None for score in known])
    trial.setup.assert_close(torch.tensor([s for s in known if s is not None]), expected[is_known])


def weight_updates(trial):
    assert trial.long_life["update"][0]
    trial.check(trial.long_life["updated"], trial.long_life["other"])


def memory_release(trial):
    assert trial.long_life["reload"][0]
    trial.check(trial.long_life["resumed"])


def data_parallelism(trial):
    calls = [["generate", GENERATE[1] | {"routed_dp_rank": rank}] for rank in (0, 1)]
    # Each replica has a process group of its own, so they cannot share a rendezvous file.
    own_groups = {"SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": ""}
    answers, info = trial.run(trial.keywords(dp_size=2), calls, **own_groups)
    assert info["accel_plugins"][trial.setup.plugin]["ranks"] == 2 * trial.ranks
    for rank, own in enumerate(answers):
        assert own[0]["meta_info"]["dp_rank"] == rank
        trial.check(own)


def pipeline_parallelism(trial):
    [answers], info = trial.run(trial.keywords(pp_size=2))
    assert info["accel_plugins"][trial.setup.plugin]["ranks"] == 2
    trial.check(answers)


def lora(trial):
    folder = trial.new_folder() / "adapter"
    apply = adapters.save(models.llama(), folder)
    keywords = trial.keywords(lora_paths=[f"own={folder}"], lora_backend="torch_native")
    calls = [["generate", GENERATE[1] | {"lora_path": ["own"] * len(PROMPTS)}], GENERATE]
    (adapted, plain), _ = trial.run(keywords, calls)
    trial.check(adapted, change=apply)
    trial.check(plain)


def moe_folder(trial):
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
    return trial.save(
        models.build(transformers.Qwen3MoeConfig(**models.SMALL, **experts, head_dim=32))
    )


def moe(trial):
    folder, layers = moe_folder(trial), 5 if trial.setup.plugin == "flashinfer" else 4
    layers += 2 * (
        trial.setup.save in (models.save, wna16.save) and trial.setup.plugin != "flashinfer"
    )
    calls = [from_disk(folder), GENERATE]
    (update, answers), _ = trial.run(trial.keywords(model_path=folder), calls, layers)
    assert update[0]
    trial.check(answers, folder)


def vision_folder(trial):
    folder = trial.save(vision.text_model())
    text = trial.setup.load(folder, 1)
    return folder, text, vision.add_encoder(folder)


def vision_language(trial):
    folder, text, shown = vision_folder(trial)
    layers = 11 if trial.setup.plugin == "flashinfer" else 8
    [answers], _ = trial.run(trial.keywords(model_path=folder), [["generate", shown]], layers)
    if trial.statistics:
        text = trial.setup.model(trial.save(vision.text_model()), 1, trial.statistics)
    trial.setup.assert_close(*vision.scores(folder, text, answers))


WORKS = {
    "chunked prefill": at_first,
    "radix cache": radix_cache,
    "`--config` YAML": at_first,
    "`SGLANG_PLUGINS`": at_first,
    "weight updates": weight_updates,
    "memory release and resume": memory_release,
    "data parallelism": data_parallelism,
    "pipeline parallelism": pipeline_parallelism,
    "LoRA": lora,
    "MoE models": moe,
    "vision-language models": vision_language,
}
# The keywords that ask for a feature, and what a refusal has to name.
REFUSED = {
    "pipeline parallelism": (lambda _: {"pp_size": 2}, "--pp-size"),
    "LoRA": (lambda _: LORA, "(?i)lora"),
    "MoE models": (lambda trial: {"model_path": moe_folder(trial)}, "it has MoE experts"),
    "vision-language models": (
        lambda trial: {"model_path": vision_folder(trial)[0]},
        "cannot serve Qwen2_5_VL",
    ),
    "speculative decoding": (lambda _: {"speculative_algorithm": "NGRAM"}, "--speculative-alg"),
    "deterministic inference": (
        lambda _: {"enable_deterministic_inference": True, "attention_backend": "triton"},
        "--enable-deterministic-inference",
    ),
}


@pytest.fixture(scope="module")
def trial_of(tmp_path_factory):
    return functools.cache(lambda column: Trial(column, lambda: tmp_path_factory.mktemp("trial")))


@pytest.mark.parametrize(("feature", "column", "cell"), cells("Plugins with SGLang's features"))
def test_feature(trial_of, feature, column, cell):
    trial = trial_of(column)
    if cell == "on a GPU":
        assert feature == "speculative decoding"
        assert column in ON_ONE_GPU
    elif cell == "yes":
        WORKS[feature](trial)
    else:
        keywords, cause = REFUSED[feature]
        ask = {"refused": trial.refusal, "SGLang's": trial.left_to_the_host}[cell]
        assert re.search(cause, ask(**keywords(trial)))


@pytest.mark.parametrize(("row", "column", "cell"), cells("Plugins with each other"))
def test_pair(trial_of, row, column, cell):
    trial, other = trial_of(column), SETUPS[row]
    if cell == "refused":
        if other.save is not models.save:  # The checkpoint is the row's.
            trial, other = trial_of(row), trial.setup
        cause = "already quantized|gemlite and torchao do the same job"
        assert re.search(cause, trial.refusal(**other.keywords))
        return
    if cell == "from FP8":  # test_wna16.py serves it.
        flags = engines.as_flags(trial_of(row).keywords(**trial.setup.keywords | FOUR_BITS[column]))
        [result], _ = trial.host.script({"flags": list(flags)})
        assert result["settings"]["source"]["method"] == "modelopt"
        return
    assert cell == "yes"
    [answers], info = trial.run(trial.keywords(**other.keywords))
    assert info["accel_plugins"][other.plugin]["layers"]
    trial.check(answers, ranks=other.keywords.get("tp_size"))


def test_allow_list_without_this_package_is_no_silent_fallback(old_host, llama):
    steps = [
        {"engine": CPU | {"model_path": llama, "plugin": "gemlite"}},
        {"flags": ["--model-path", llama, "--torchao-config", "int8wo"]},
    ]
    (keyword, flag), outcome = old_host.script(*steps, variables={"SGLANG_PLUGINS": "another"})
    assert (keyword["type"], "plugin" in keyword["error"]) == ("TypeError", True)
    assert flag["type"] == "SystemExit"
    assert "unrecognized arguments: --torchao-config" in outcome.log
