// Launches, streams and graph capture.
#include "state.h"

namespace {

struct Launch {
  dim3 grid, block;
  size_t shared_bytes;
  void *stream;
};
thread_local Launch pending;

// As in CUDA's "thread_local" mode, only the thread that began a capture can spoil it.
std::atomic<cudaStream_t> capturing{nullptr};
thread_local bool began_capture = false;
std::atomic<bool> invalidated{false};

cudaError_t launch(dim3 grid) {
  null_gpu_counters.launches++;
  bool fits = grid.x > 0 && grid.y > 0 && grid.z > 0 && grid.y <= 65535 && grid.z <= 65535;
  return fits ? cudaSuccess : fail(cudaErrorInvalidConfiguration);
}

template <typename Status, typename Handle>
Status create(Handle *handle) {
  *handle = static_cast<Handle>(new_handle());
  return Status(0);
}

}  // namespace

cudaError_t wait_for_device() {
  null_gpu_counters.waits++;
  if (!began_capture) return cudaSuccess;
  invalidated = true;
  return fail(cudaErrorStreamCaptureUnsupported);
}

// Kernels that nvcc compiled

EXPORTED void **__cudaRegisterFatBinary(void *) {
  static void *binary;
  return &binary;
}

EXPORTED unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes, void *stream) {
  pending = {grid, block, shared_bytes, stream};
  return 0;
}

EXPORTED cudaError_t __cudaPopCallConfiguration(dim3 *grid, dim3 *block, size_t *shared_bytes, void **stream) {
  *grid = pending.grid;
  *block = pending.block;
  *shared_bytes = pending.shared_bytes;
  *stream = pending.stream;
  return cudaSuccess;
}

EXPORTED cudaError_t __cudaGetKernel(const void **kernel, const void *function) {
  *kernel = function;
  return cudaSuccess;
}

EXPORTED cudaError_t __cudaLaunchKernel(const void *, dim3 grid) { return launch(grid); }

EXPORTED cudaError_t cudaLaunchKernel(const void *, dim3 grid, dim3, void **, size_t, cudaStream_t) {
  return launch(grid);
}

EXPORTED cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t *config, const void *, void **) {
  return launch(config->gridDim);
}

EXPORTED cudaError_t cudaFuncGetAttributes(cudaFuncAttributes *found, const void *) {
  *found = {};
  found->maxThreadsPerBlock = 1024;
  found->numRegs = 32;
  found->ptxVersion = found->binaryVersion = 10 * card().major;
  return cudaSuccess;
}

EXPORTED cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks, const void *, int, size_t,
                                                                            unsigned) {
  *blocks = 2;
  return cudaSuccess;
}

// Kernels that Triton or NVRTC compiled

EXPORTED CUresult cuModuleLoad(CUmodule *module, const char *) { return create<CUresult>(module); }
EXPORTED CUresult cuModuleLoadData(CUmodule *module, const void *) { return create<CUresult>(module); }
EXPORTED CUresult cuModuleGetFunction(CUfunction *kernel, CUmodule, const char *) { return create<CUresult>(kernel); }

EXPORTED CUresult cuFuncGetAttribute(int *value, CUfunction_attribute which, CUfunction) {
  *value = which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : which == CU_FUNC_ATTRIBUTE_NUM_REGS ? 32 : 0;
  return CUDA_SUCCESS;
}

EXPORTED CUresult cuLaunchKernel(CUfunction, unsigned x, unsigned y, unsigned z, unsigned, unsigned, unsigned, unsigned,
                                 CUstream, void **, void **) {
  return CUresult(launch({x, y, z}));
}

EXPORTED CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction, void **, void **) {
  return CUresult(launch({config->gridDimX, config->gridDimY, config->gridDimZ}));
}

// Streams and events

EXPORTED cudaError_t cudaStreamSynchronize(cudaStream_t) { return wait_for_device(); }
EXPORTED cudaError_t cudaEventSynchronize(cudaEvent_t) { return wait_for_device(); }
EXPORTED cudaError_t cudaDeviceSynchronize() { return wait_for_device(); }
EXPORTED cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned) { return create<cudaError_t>(event); }

EXPORTED cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned, int) {
  return create<cudaError_t>(stream);
}

EXPORTED cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}

// So long that an autotuner is content with a few runs of each kernel.
EXPORTED cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t, cudaEvent_t) {
  *milliseconds = 50;
  return cudaSuccess;
}

// Graphs

EXPORTED cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
  null_gpu_counters.captures++;
  capturing = stream;
  began_capture = true;
  invalidated = false;
  return cudaSuccess;
}

EXPORTED cudaError_t cudaStreamEndCapture(cudaStream_t, cudaGraph_t *graph) {
  capturing = nullptr;
  began_capture = false;
  *graph = nullptr;
  return invalidated ? fail(cudaErrorStreamCaptureInvalidated) : create<cudaError_t>(graph);
}

EXPORTED cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus *status) {
  *status = cudaStreamCaptureStatusNone;
  if (stream && stream == capturing) {
    *status = invalidated ? cudaStreamCaptureStatusInvalidated : cudaStreamCaptureStatusActive;
  }
  return cudaSuccess;
}

EXPORTED cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus *status,
                                              unsigned long long *id, cudaGraph_t *graph, const cudaGraphNode_t **,
                                              const cudaGraphEdgeData **, size_t *dependencies) {
  if (id) *id = null_gpu_counters.captures;
  if (graph) *graph = reinterpret_cast<cudaGraph_t>(16);
  if (dependencies) *dependencies = 0;
  return cudaStreamIsCapturing(stream, status);
}

// torch warns about a graph that has none.
EXPORTED cudaError_t cudaGraphGetNodes(cudaGraph_t, cudaGraphNode_t *, size_t *count) {
  *count = 1;
  return cudaSuccess;
}

EXPORTED cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *instance, cudaGraph_t, unsigned long long) {
  return create<cudaError_t>(instance);
}
