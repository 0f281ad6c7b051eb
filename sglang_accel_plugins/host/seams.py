"""The seams: the names in SGLang's engine that this package patches or uses."""

import contextlib
import functools
import importlib.util
import inspect
import pkgutil
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from sglang_accel_plugins.errors import explain

TESTED_VERSIONS = ("0.5.23", "1.0.1")


@dataclass(frozen=True)
class Seam:
    target: str
    """`module:attribute`, below `sglang.srt`."""
    parameters: tuple[str, ...] = ()
    """Parameters that we pass or read by name."""

    @property
    def name(self) -> str:
        return "sglang.srt." + self.target.replace(":", ".")

    def get(self) -> Any:
        return pkgutil.resolve_name("sglang.srt." + self.target)

    def fault(self) -> str | None:
        """How the installed SGLang differs from what we expect here, if it does."""
        try:
            found = self.get()
        except Exception as error:
            return f"{self.name} is missing ({explain(error)})"
        for parameter in self.parameters:
            if parameter not in inspect.signature(found).parameters:
                return f"{self.name} has no parameter {parameter!r}"
        return None

    def replace(self, value: Any) -> None:
        setattr(*self.place(), value)

    def wrap(self, around: Callable[..., Any]) -> None:
        """Have the host call `around(original, *arguments)` in place of the original."""
        stored = inspect.getattr_static(*self.place())
        decorated = isinstance(stored, staticmethod | classmethod)
        original = stored.__func__ if decorated else stored

        @functools.wraps(original)
        def wrapper(*arguments: Any, **keywords: Any) -> Any:
            return around(original, *arguments, **keywords)

        self.replace(type(stored)(wrapper) if decorated else wrapper)

    def place(self) -> tuple[Any, str]:
        owner, _, attribute = self.name.rpartition(".")
        return pkgutil.resolve_name(owner), attribute


@contextlib.contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


# Reading flags and keywords. These are enough to report that other seams are missing.
SERVER_ARGS = Seam("server_args:ServerArgs")
ADD_FLAGS = Seam("server_args:ServerArgs.add_cli_args", ("parser",))
READ_FLAGS = Seam("server_args:ServerArgs.from_cli_args", ("args",))
RESOLVE = Seam("server_args:ServerArgs.resolve_once")
ENGINE_ARGS = Seam("entrypoints.engine:Engine.server_args_class")
REQUEST = (SERVER_ARGS, ADD_FLAGS, READ_FLAGS, RESOLVE, ENGINE_ARGS)

# Reading the engine's settings.
_MERGER = "utils.server_args_config_parser:ConfigArgumentMerger"
READ_CONFIG_FILE = Seam(f"{_MERGER}._parse_yaml_config", ("file_path",))
CHECK_CONFIG_FILE = Seam(f"{_MERGER}._validate_yaml_file")
CURRENT_ARGS = Seam("runtime_context:get_server_args")
RESOLVED_ARGS = Seam("arg_groups.overrides:resolving_view")
MODEL_CONFIG = Seam("arg_groups.overrides:model_config_of")
PARALLEL = Seam("runtime_context:get_parallel")
FIELDS = tuple(
    Seam(f"server_args:ServerArgs.{field}")
    for field in (
        "device",
        "json_model_override_args",
        "load_format",
        "cpu_offload_gb",
        "offload_group_size",
        "startup_weight_load_mode",
        "weight_cache_mode",
        "enable_deterministic_inference",
        "enable_metrics",
        "enable_lora",
        "lora_paths",
        "lora_target_modules",
        "enable_eplb",
        "init_expert_location",
        "enable_paged_experts",
        "kt_weight_path",
        "dwdp_size",
        "moe_dense_tp_size",
        "speculative_algorithm",
        "tp_size",
        "pp_size",
        "elastic_ep_backend",
        "tokenizer_path",
        "tokenizer_mode",
        "nnodes",
        "chunked_prefill_size",
        "max_prefill_tokens",
        "max_total_tokens",
    )
)

# Reading a quantized checkpoint's config.
NEW_MODEL_CONFIG = Seam("configs.model_config:ModelConfig.from_server_args", ("server_args",))
READ_QUANTIZATION = Seam("configs.model_config:ModelConfig._parse_quant_hf_config")
QUANT_CONFIG = Seam(
    "model_loader.loader:get_quant_config",
    ("model_config", "load_config", "packed_modules_mapping", "remap_prefix"),
)
MODELOPT_CONFIG = Seam(
    "layers.quantization.modelopt_quant:ModelOptFp8Config",
    ("kv_cache_quant_method", "exclude_modules", "packed_modules_mapping"),
)
KV_METHOD = Seam("layers.quantization.kv_cache:BaseKVCacheMethod", ("quant_config",))
RENAME = Seam("model_loader.weight_utils:replace_prefix")

# Loading the model.
LOAD_MODEL = Seam("model_executor.model_runner:ModelRunner.load_model")
SIZE_KV_CACHE = Seam("model_executor.model_runner:ModelRunner.alloc_memory_pool")
BUILD_MODEL = Seam("model_loader.loader:_initialize_model", ("model_config",))
FIND_WEIGHTS = Seam("model_loader.loader:DefaultModelLoader._prepare_weights")
READ_WEIGHTS = Seam("model_loader.loader:DefaultModelLoader._get_weights_iterator", ("source",))
NEW_LINEAR = Seam("layers.linear:LinearBase.__init__", ("prefix",))
LINEAR = Seam("layers.linear:LinearBase")
HEAD = Seam("layers.vocab_parallel_embedding:ParallelLMHead")
LOGITS = Seam("layers.logits_processor:LogitsProcessor")
EMBEDDING_METHOD = Seam("layers.quantization.unquant:UnquantizedEmbeddingMethod")
ATTENTION = Seam("layers.radix_attention:RadixAttention")
REPLICATED_LINEAR = Seam("layers.linear:ReplicatedLinear")
EMBEDDING = Seam("layers.vocab_parallel_embedding:VocabParallelEmbedding")
METHOD_BASE = Seam("layers.quantization.base_config:LinearMethodBase")
PLAIN_METHOD = Seam("layers.quantization.unquant:UnquantizedLinearMethod")
CREATE_WEIGHTS = Seam(
    "layers.quantization.unquant:UnquantizedLinearMethod.create_weights",
    ("layer", "input_size_per_partition", "output_partition_sizes", "params_dtype"),
)
APPLY = Seam("layers.quantization.unquant:UnquantizedLinearMethod.apply", ("layer", "x", "bias"))

# MoE experts.
EXPERTS = Seam("layers.moe.fused_moe_triton.layer:FusedMoE")
LOAD_EXPERT = Seam(
    "layers.moe.fused_moe_triton.layer:FusedMoE._weight_loader_impl",
    ("param", "loaded_weight", "shard_id", "expert_id"),
)
PLAIN_EXPERTS = Seam("layers.quantization.unquant:UnquantizedFusedMoEMethod")
CREATE_EXPERTS = Seam("layers.quantization.unquant:UnquantizedFusedMoEMethod.create_weights")
EXPERTS_METHOD_BASE = Seam("layers.quantization.base_config:FusedMoEMethodBase")
COMBINE_INPUT = Seam("layers.moe.token_dispatcher:StandardCombineInput")
ALL_TO_ALL = Seam("layers.moe.utils:get_moe_a2a_backend")
MOE_RUNNER = Seam("layers.moe.utils:get_moe_runner_backend")
LORA_CONFIG = Seam("lora.lora_config:LoRAConfig")
SHARED_EXPERTS = Seam("model_loader.loader:resolve_shared_experts_config", ("model_class",))
DEFAULT_LOADER = Seam("model_loader.loader:DefaultModelLoader")

# Calibrating.
TOKENIZER = Seam("managers.scheduler:get_tokenizer", ("tokenizer_mode",))
WORKER_READY = Seam("managers.scheduler:Scheduler.init_model_worker")
ALL_WEIGHTS = Seam("model_loader.loader:DefaultModelLoader._get_all_weights")
DEFAULT_DTYPE = Seam("model_loader.utils:set_default_torch_dtype")

# Updating the weights.
_UPDATER = "model_executor.model_runner_components.weight_updater:WeightUpdater"
UPDATE_FROM_DISK = Seam(f"{_UPDATER}.update_weights_from_disk", ("weight_name_filter",))
UPDATE_FROM_TENSORS = Seam(
    f"{_UPDATER}.update_weights_from_tensor", ("named_tensors", "load_format")
)
UPDATE_FROM_GROUP = Seam(f"{_UPDATER}.load_weights_from_distributed", ("named_tensors",))
LOAD_DIRECTLY = Seam(
    "model_executor.model_runner_components.weight_updater:_model_load_weights_direct",
    ("model", "named_tensors"),
)

# Norms and activations.
NORM = Seam("layers.layernorm:RMSNorm")
NORM_CALL = Seam(
    "layers.layernorm:RMSNorm.forward_native",
    ("x", "residual", "post_residual_addition", "quant_linear"),
)
NORM_UNDER_COMPILE = Seam("layers.layernorm:RMSNorm._torch_compile_forward", ("num_tokens",))
FUSED_INPUT_SCALE = Seam("layers.layernorm:_fp8_static_input_scale")
GEMMA_NORM = Seam("layers.layernorm:GemmaRMSNorm")
GEMMA_3_NORM = Seam("layers.layernorm:Gemma3RMSNorm")
GEMMA_4_NORM = Seam("layers.layernorm:Gemma4RMSNorm")
SILU_GATE = Seam("layers.activation:SiluAndMul")
GELU_GATE = Seam("layers.activation:GeluAndMul")
FORCED_BACKEND = Seam("layers.quantization.fp8_activation:get_fused_op_backend")

# Sequence parallelism.
FLAGS = Seam("runtime_context:get_flags")
FORWARD_FLAGS = Seam("runtime_context:get_forward")
COLUMN_LINEAR = Seam("layers.linear:ColumnParallelLinear")
ROW_LINEAR = Seam("layers.linear:RowParallelLinear")
RUNS_SP = Seam("layers.layernorm_sp:runs_sp")
SP_ENTRY = Seam("layers.layernorm_sp:sp_entry_scatter", ("hidden_states",))
SP_GATHER = Seam("layers.layernorm_sp:column_parallel_g_matmul", ("linear", "bias"))
SP_SCATTER = Seam("layers.layernorm_sp:row_parallel_gbar_matmul", ("linear", "bias"))
SP_EXIT = Seam("layers.layernorm_sp:sp_exit_gather", ("num_tokens",))

# Reporting back.
RANK_STATE = Seam("managers.scheduler:Scheduler.get_internal_state")
RANK_READY = Seam("managers.scheduler:Scheduler.get_init_info")
REPLICAS_STARTED = Seam(
    "managers.data_parallel_controller:DataParallelController._record_scheduler_init_infos",
    ("infos",),
)
REPLICAS_READY = Seam("managers.data_parallel_controller:DataParallelController.get_init_info")
ALL_READY = Seam("entrypoints.engine:_wait_for_scheduler_ready")
END_ENGINE = Seam("entrypoints.engine:kill_process_tree")

ALL = (*(seam for seam in list(globals().values()) if isinstance(seam, Seam)), *FIELDS)


def faults(seams: Iterable[Seam] = ALL) -> list[str]:
    return [fault for seam in seams if (fault := seam.fault())]


def one_batch_benchmark() -> Any:
    renamed = importlib.util.find_spec("sglang.benchmark.model_batch")  # Its name from 1.0.1.
    return importlib.import_module(renamed.name if renamed else "sglang.benchmark.one_batch")


def gather(value: Any) -> list[Any]:
    """The value of each tensor-parallel rank."""
    return list(PARALLEL.get()().tp_group.all_gather_object(value))
