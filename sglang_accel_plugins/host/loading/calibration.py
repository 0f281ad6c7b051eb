"""In each rank: give a plugin's layers their statistics, from the cache or from the text.

With cached statistics the weights load once. Otherwise they load roughly quantized, the text runs,
and the checkpoint is read again into the same memory.
"""

import functools
import logging
import os
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from sglang_accel_plugins.core.active_plugins import ActivePlugins
from sglang_accel_plugins.errors import explain
from sglang_accel_plugins.expert_types import ExpertsLayer, Routed
from sglang_accel_plugins.host import flags, seams
from sglang_accel_plugins.host.calibration import plan, prefill
from sglang_accel_plugins.host.calibration.cache import Statistics, StatisticsCache
from sglang_accel_plugins.host.loading.model_weights import ModelWeights
from sglang_accel_plugins.settings import QUANTIZE_HEAD
from sglang_accel_plugins.utils.environment import cache_dir

logger = logging.getLogger(__name__)

_NO_EFFECT = ("calibration", QUANTIZE_HEAD)
"""Options that are no part of the key. The text itself is."""


class Calibration:
    def __init__(
        self, runner: Any, planned: plan.Plan, weights: ModelWeights, active: ActivePlugins
    ) -> None:
        self._runner, self._plan, self._weights = runner, planned, weights
        self._cache: StatisticsCache | None = None
        self.plugin = planned.plugin
        self.outcome = planned.obstacle and f"none: {planned.obstacle}"
        """For the report. None while the text has yet to run."""
        self._methods = {
            loader.layer.name: module.quant_method
            for module, loader in weights.layers.loaders.items()
            if active.has_taken(self.plugin, module.quant_method.implementation)
        }

    def look_up(self, files: Sequence[str]) -> None:
        """Once the checkpoint's files are known, and before they are read."""
        if self.outcome or self._cache:
            return
        self._cache = StatisticsCache(cache_dir() / "calibration", self._key(files))
        with _disable_current_modes():
            statistics = self._cache.get()
            if all(seams.gather(statistics is not None)):
                self._hand_over(statistics)
                self.outcome = "cached"

    def _key(self, files: Sequence[str]) -> dict[str, Any]:
        config, place = self._runner.model_config, seams.PARALLEL.get()()
        settings = flags.settings_of(self._runner.server_args)
        stats = {os.path.realpath(file): os.stat(file) for file in files}
        return {
            "weights": {file: (stat.st_size, stat.st_mtime_ns) for file, stat in stats.items()},
            "config": config.hf_config.to_json_string(),
            "dtype": config.dtype,
            "text": self._plan.text,
            "options": [option for option in settings.options if option[0] not in _NO_EFFECT],
            "rank": (place.tp_rank, place.tp_size),
            "placement": seams.RESOLVED_ARGS.get()(self._runner.server_args).init_expert_location,
            "inputs": {name: _inputs(method.described) for name, method in self._methods.items()},
        }

    def run(self) -> None:
        """Once the engine can run a prefill."""
        assert self._cache is not None
        runner, statistics, failure = self._runner, None, None
        logger.info("Calibrating on %d tokens.", sum(map(len, self._plan.samples)))
        try:
            statistics = self._measure(self._plan.samples)
        except Exception as error:
            logger.debug("The calibration text failed.", exc_info=True)
            failure = f"the text could not run ({explain(error)})"
        if failure := next(filter(None, seams.gather(failure)), None):
            plan.warn(self.plugin, failure)
        self._hand_over(self._cache.share(statistics) if statistics and not failure else None)
        self.outcome = f"none: {failure}" if failure else "measured"
        with seams.DEFAULT_DTYPE.get()(runner.model_config.dtype):
            self._weights.requantize(
                seams.ALL_WEIGHTS.get()(runner.loader, runner.model_config, runner.model)
            )
        torch.cuda.empty_cache()

    def _measure(self, samples: Sequence[list[int]]) -> Statistics:
        methods = self._methods
        found: Statistics = {}

        def observe(name: str, x: torch.Tensor | Routed) -> None:
            if (x.x if isinstance(x, Routed) else x).numel():
                found[name] = methods[name].implementation.measure(x, found.get(name))

        for name, method in methods.items():
            method.observer = functools.partial(observe, name)
        try:
            prefill.run(self._runner, samples)
        finally:
            for method in methods.values():
                method.observer = None
        for name, own in found.items():
            if not own.isfinite().all():
                raise ArithmeticError(f"{name} got NaN or infinite inputs")
        return {name: found.get(name, torch.empty(0)).cpu() for name in methods}

    def _hand_over(self, statistics: Statistics | None) -> None:
        for name, method in self._methods.items():
            method.implementation.calibrate(statistics[name] if statistics else None)


def _inputs(layer: Any) -> object:
    if isinstance(layer, ExpertsLayer):
        return layer.experts, layer.hidden, layer.intermediate
    return layer.inputs
