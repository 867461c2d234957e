// What the card says about itself, and how errors are reported.
#include <dlfcn.h>

#include <cstdlib>
#include <cstring>

#include "state.h"

Counters null_gpu_counters;

namespace {

constexpr int CUDA_VERSION_NUMBER = 13000;
thread_local cudaError_t last_error = cudaSuccess;

size_t number(const char *variable) { return strtoull(getenv(variable), nullptr, 10); }

// The runtime and the driver number their attributes alike.
int attribute(int which) {
  switch (which) {
    case cudaDevAttrMaxThreadsPerBlock:
    case cudaDevAttrMaxBlockDimX:
    case cudaDevAttrMaxBlockDimY: return 1024;
    case cudaDevAttrMaxBlockDimZ: return 64;
    case cudaDevAttrMaxGridDimX: return INT32_MAX;
    case cudaDevAttrMaxGridDimY:
    case cudaDevAttrMaxGridDimZ: return 65535;
    case cudaDevAttrWarpSize: return 32;
    case cudaDevAttrMaxRegistersPerBlock:
    case cudaDevAttrMaxRegistersPerMultiprocessor: return 65536;
    case cudaDevAttrMaxSharedMemoryPerBlock: return 48 << 10;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return card().shared_bytes;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return card().shared_bytes + 1024;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return card().minor == 0 ? 2048 : 1536;
    case cudaDevAttrMultiProcessorCount: return card().multiprocessors;
    case cudaDevAttrComputeCapabilityMajor: return card().major;
    case cudaDevAttrComputeCapabilityMinor: return card().minor;
    // These only feed libraries' tuning heuristics, so every card has an H100's.
    case cudaDevAttrClockRate: return 1980000;
    case cudaDevAttrMemoryClockRate: return 2619000;
    case cudaDevAttrGlobalMemoryBusWidth: return 5120;
    case cudaDevAttrL2CacheSize: return 50 << 20;
    default: return 0;
  }
}

int succeed() { return 0; }

}  // namespace

const Card &card() {
  static const Card found{
      getenv("NULL_GPU_NAME"),
      int(number("NULL_GPU_MAJOR")),
      int(number("NULL_GPU_MINOR")),
      int(number("NULL_GPU_MULTIPROCESSORS")),
      int(number("NULL_GPU_SHARED_BYTES")),
      number("NULL_GPU_MEMORY_BYTES"),
      number("NULL_GPU_CONTEXT_BYTES"),
  };
  return found;
}

void *new_handle() {
  static std::atomic<uintptr_t> latest{0x1000};
  return reinterpret_cast<void *>(latest += 16);
}

cudaError_t fail(cudaError_t error) { return last_error = error; }

// Errors

EXPORTED cudaError_t cudaPeekAtLastError() { return last_error; }

EXPORTED cudaError_t cudaGetLastError() {
  cudaError_t error = last_error;
  last_error = cudaSuccess;
  return error;
}

EXPORTED const char *cudaGetErrorString(cudaError_t error) {
  switch (error) {
    case cudaErrorMemoryAllocation: return "out of memory";
    case cudaErrorInvalidConfiguration: return "invalid configuration argument";
    case cudaErrorStreamCaptureUnsupported: return "operation not permitted when stream is capturing";
    case cudaErrorStreamCaptureInvalidated: return "operation failed due to a previous error during capture";
    default: return "an error of the null GPU";
  }
}

EXPORTED const char *cudaGetErrorName(cudaError_t error) { return cudaGetErrorString(error); }

EXPORTED CUresult cuGetErrorString(CUresult error, const char **text) {
  *text = cudaGetErrorString(cudaError_t(error));
  return CUDA_SUCCESS;
}

// The runtime's view of the one device

#define ANSWERS(status, name, type, value) \
  EXPORTED status name(type *answer) {     \
    *answer = value;                       \
    return status(0);                      \
  }

ANSWERS(cudaError_t, cudaGetDeviceCount, int, 1)
ANSWERS(cudaError_t, cudaGetDevice, int, 0)
ANSWERS(cudaError_t, cudaDriverGetVersion, int, CUDA_VERSION_NUMBER)
ANSWERS(cudaError_t, cudaRuntimeGetVersion, int, CUDA_VERSION_NUMBER)

EXPORTED cudaError_t cudaDeviceGetAttribute(int *value, cudaDeviceAttr which, int) {
  *value = attribute(which);
  return cudaSuccess;
}

EXPORTED cudaError_t cudaGetDeviceProperties(cudaDeviceProp *found, int) {
  *found = {};
  strncpy(found->name, card().name, sizeof found->name - 1);
  found->totalGlobalMem = card().memory_bytes;
  found->major = card().major;
  found->minor = card().minor;
  found->multiProcessorCount = card().multiprocessors;
  found->warpSize = attribute(cudaDevAttrWarpSize);
  found->maxThreadsPerBlock = attribute(cudaDevAttrMaxThreadsPerBlock);
  found->maxThreadsPerMultiProcessor = attribute(cudaDevAttrMaxThreadsPerMultiProcessor);
  found->maxBlocksPerMultiProcessor = 32;
  found->sharedMemPerBlock = attribute(cudaDevAttrMaxSharedMemoryPerBlock);
  found->sharedMemPerBlockOptin = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  found->sharedMemPerMultiprocessor = attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor);
  found->regsPerBlock = attribute(cudaDevAttrMaxRegistersPerBlock);
  found->regsPerMultiprocessor = attribute(cudaDevAttrMaxRegistersPerMultiprocessor);
  found->l2CacheSize = attribute(cudaDevAttrL2CacheSize);
  found->memoryBusWidth = attribute(cudaDevAttrGlobalMemoryBusWidth);
  found->unifiedAddressing = 1;
  for (int axis = 0; axis < 3; axis++) {
    found->maxThreadsDim[axis] = attribute(cudaDevAttrMaxBlockDimX + axis);
    found->maxGridSize[axis] = attribute(cudaDevAttrMaxGridDimX + axis);
  }
  return cudaSuccess;
}

// torch looks most of the driver's calls up by name.
EXPORTED cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned, unsigned long long,
                                                      cudaDriverEntryPointQueryResult *result) {
  *function = dlsym(RTLD_DEFAULT, name);
  if (!*function) *function = reinterpret_cast<void *>(succeed);
  if (result) *result = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

// The driver's view of it

ANSWERS(CUresult, cuDriverGetVersion, int, CUDA_VERSION_NUMBER)
ANSWERS(CUresult, cuDeviceGetCount, int, 1)
ANSWERS(CUresult, cuCtxGetDevice, CUdevice, 0)
ANSWERS(CUresult, cuCtxGetCurrent, CUcontext, reinterpret_cast<CUcontext>(16))

EXPORTED CUresult cuDeviceGet(CUdevice *device, int) { return cuCtxGetDevice(device); }

EXPORTED CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute which, CUdevice) {
  *value = attribute(which);
  return CUDA_SUCCESS;
}

EXPORTED CUresult cuDevicePrimaryCtxGetState(CUdevice, unsigned *flags, int *active) {
  *flags = 0;
  *active = 1;
  return CUDA_SUCCESS;
}

// NVML, through which torch counts devices and, when memory runs out, lists the processes that hold some

ANSWERS(int, nvmlDeviceGetCount_v2, unsigned, 1)

EXPORTED int nvmlDeviceGetComputeRunningProcesses(void *, unsigned *count, void *) { return *count = 0; }
