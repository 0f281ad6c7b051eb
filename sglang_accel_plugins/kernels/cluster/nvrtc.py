"""Compile CUDA C++ with NVRTC, and launch it on torch's current stream. torch brings both."""

import ctypes
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from cuda.bindings import driver, nvrtc

_ELEMENTS = {
    2: driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16,
    8: driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT64,
}


def _checked(result: tuple[Any, ...]) -> Any:
    status, *values = result
    if status:
        raise RuntimeError(f"CUDA answered {status.name}.")
    return values[0] if values else None


class Program(NamedTuple):
    name: str
    """Of its kernel."""
    source: str
    """It may include any CUDA file of this package, by its name alone."""
    registers: int
    """What each thread must have at launch. With fewer, `setmaxnreg` would wait for ever."""


class Binary(NamedTuple):
    cubin: bytes
    log: str


@functools.cache
def _headers() -> dict[bytes, bytes]:
    files = Path(__file__).parents[1].rglob("*.cu*")
    return {file.name.encode(): file.read_bytes() for file in files}


@functools.cache
def build(source: str) -> Binary:
    """For Hopper. It needs no GPU, and other threads run meanwhile."""
    names, texts = list(_headers()), list(_headers().values())
    program = _checked(nvrtc.nvrtcCreateProgram(source.encode(), b"", len(names), texts, names))
    try:
        options = [b"--gpu-architecture=sm_90a", b"--std=c++17", b"--ptxas-options=--verbose"]
        (failed,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = bytes(_checked(nvrtc.nvrtcGetProgramLogSize(program)))
        _checked(nvrtc.nvrtcGetProgramLog(program, log))
        if failed:
            raise RuntimeError(f"NVRTC answered {failed.name}: {log.decode()}")
        cubin = bytes(_checked(nvrtc.nvrtcGetCUBINSize(program)))
        _checked(nvrtc.nvrtcGetCUBIN(program, cubin))
        return Binary(cubin, log.decode())
    finally:
        nvrtc.nvrtcDestroyProgram(program)


@functools.lru_cache(4096)
def tensor_map(
    address: int,
    element_bytes: int,
    sizes: tuple[int, ...],
    strides: tuple[int, ...],
    box: tuple[int, ...],
    swizzle_bytes: int = 0,
) -> Any:
    """What TMA needs to know. The innermost axis comes first. The others have strides in bytes."""
    return _checked(
        driver.cuTensorMapEncodeTiled(
            _ELEMENTS[element_bytes],
            len(sizes),
            address,
            [driver.cuuint64_t(size) for size in sizes],
            [driver.cuuint64_t(stride) for stride in strides],
            [driver.cuuint32_t(size) for size in box],
            [driver.cuuint32_t(1)] * len(box),
            driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            driver.CUtensorMapSwizzle((0, 32, 64, 128).index(swizzle_bytes)),
            driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    )


class Function:
    """A kernel, loaded on the current GPU. It is launched with PDL."""

    def __init__(self, program: Program) -> None:
        module = _checked(driver.cuModuleLoadData(build(program.source).cubin))
        self._function = _checked(driver.cuModuleGetFunction(module, program.name.encode()))
        count = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_NUM_REGS
        if (got := _checked(driver.cuFuncGetAttribute(count, self._function))) != program.registers:
            raise RuntimeError(
                f"NVRTC gave {program.name} {got} registers for {program.registers}."
            )
        gpu: Any = torch.cuda.get_device_properties(torch.cuda.current_device())
        shared = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        _checked(
            driver.cuFuncSetAttribute(self._function, shared, gpu.shared_memory_per_block_optin)
        )
        pdl = driver.CUlaunchAttribute()
        pdl.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        pdl.value.programmaticStreamSerializationAllowed = 1
        self._config = config = driver.CUlaunchConfig()
        config.attrs, config.numAttrs = [pdl], 1
        config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1

    def __call__(
        self, ctas: int, threads: int, shared_bytes: int, arguments: Sequence[Any]
    ) -> None:
        """An argument is a tensor map, or a value of `ctypes`."""
        config = self._config
        config.gridDimX, config.blockDimX, config.sharedMemBytes = ctas, threads, shared_bytes
        config.hStream = driver.CUstream(torch.cuda.current_stream().cuda_stream)
        addresses = (ctypes.c_void_p * len(arguments))(
            *(
                each.getPtr() if isinstance(each, driver.CUtensorMap) else ctypes.addressof(each)
                for each in arguments
            )
        )
        _checked(driver.cuLaunchKernelEx(config, self._function, ctypes.addressof(addresses), 0))


@functools.cache
def load(program: Program, device: int) -> Function:
    with torch.cuda.device(device):
        return Function(program)
