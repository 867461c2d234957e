// The card's memory is only counted. Its addresses are real, but as on a GPU, the host cannot read or write them.
#include <sys/mman.h>

#include <cstring>
#include <map>
#include <mutex>

#include "state.h"

namespace {

constexpr size_t PAGE = 4096, GRANULARITY = 2 << 20;

struct Memory {
  std::recursive_mutex lock;
  std::map<uintptr_t, size_t> ranges;  // of device addresses, by their start
  std::map<CUmemGenericAllocationHandle, size_t> physical;
  std::map<void *, size_t> pinned;
  size_t used = card().context_bytes;
};

// Never destroyed, since torch frees memory while the process exits.
Memory &memory() {
  static Memory *only = new Memory;
  return *only;
}

size_t rounded_up(size_t value, size_t unit) { return (value + unit - 1) / unit * unit; }

void *map(size_t bytes, int protection) {
  return mmap(nullptr, bytes ? bytes : 1, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
}

uintptr_t add_range(size_t bytes) {
  std::lock_guard guard(memory().lock);
  auto start = reinterpret_cast<uintptr_t>(map(bytes, PROT_NONE));
  memory().ranges[start] = bytes;
  return start;
}

size_t remove_range(uintptr_t start) {
  std::lock_guard guard(memory().lock);
  auto range = memory().ranges.extract(start);
  if (!range) return 0;
  munmap(reinterpret_cast<void *>(start), range.mapped());
  return range.mapped();
}

bool on_device(const void *pointer) {
  std::lock_guard guard(memory().lock);
  auto address = reinterpret_cast<uintptr_t>(pointer);
  auto next = memory().ranges.upper_bound(address);
  return next != memory().ranges.begin() && address < std::prev(next)->first + std::prev(next)->second;
}

// Whole pages are given back to the system instead of written, so that a copy of a large model takes no memory.
void clear(void *start, size_t bytes) {
  auto begin = reinterpret_cast<uintptr_t>(start), end = begin + bytes;
  uintptr_t first_page = rounded_up(begin, PAGE), last_page = end / PAGE * PAGE;
  if (first_page >= last_page) {
    memset(start, 0, bytes);
    return;
  }
  memset(start, 0, first_page - begin);
  madvise(reinterpret_cast<void *>(first_page), last_page - first_page, MADV_DONTNEED);
  memset(reinterpret_cast<void *>(last_page), 0, end - last_page);
}

}  // namespace

bool take_memory(size_t bytes) {
  std::lock_guard guard(memory().lock);
  if (memory().used + bytes > card().memory_bytes) return false;
  memory().used += bytes;
  return true;
}

EXPORTED cudaError_t cudaMemGetInfo(size_t *free, size_t *total) {
  std::lock_guard guard(memory().lock);
  *total = card().memory_bytes;
  *free = *total - memory().used;
  return cudaSuccess;
}

// Plain allocations

EXPORTED cudaError_t cudaMalloc(void **pointer, size_t bytes) {
  if (!take_memory(bytes)) return fail(cudaErrorMemoryAllocation);
  *pointer = reinterpret_cast<void *>(add_range(bytes));
  return cudaSuccess;
}

EXPORTED cudaError_t cudaFree(void *pointer) {
  std::lock_guard guard(memory().lock);
  memory().used -= remove_range(reinterpret_cast<uintptr_t>(pointer));
  return cudaSuccess;
}

EXPORTED cudaError_t cudaHostAlloc(void **pointer, size_t bytes, unsigned) {
  std::lock_guard guard(memory().lock);
  *pointer = map(bytes, PROT_READ | PROT_WRITE);
  memory().pinned[*pointer] = bytes;
  return cudaSuccess;
}

EXPORTED cudaError_t cudaFreeHost(void *pointer) {
  std::lock_guard guard(memory().lock);
  if (auto block = memory().pinned.extract(pointer)) munmap(pointer, block.mapped());
  return cudaSuccess;
}

// Virtual memory, on which torch builds its expandable segments

EXPORTED CUresult cuMemAddressReserve(CUdeviceptr *start, size_t bytes, size_t, CUdeviceptr, unsigned long long) {
  *start = add_range(bytes);
  return CUDA_SUCCESS;
}

EXPORTED CUresult cuMemAddressFree(CUdeviceptr start, size_t) {
  remove_range(start);
  return CUDA_SUCCESS;
}

EXPORTED CUresult cuMemGetAllocationGranularity(size_t *bytes, const CUmemAllocationProp *,
                                                CUmemAllocationGranularity_flags) {
  *bytes = GRANULARITY;
  return CUDA_SUCCESS;
}

EXPORTED CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t bytes, const CUmemAllocationProp *,
                              unsigned long long) {
  std::lock_guard guard(memory().lock);
  if (!take_memory(bytes)) return CUDA_ERROR_OUT_OF_MEMORY;
  *handle = reinterpret_cast<uintptr_t>(new_handle());
  memory().physical[*handle] = bytes;
  return CUDA_SUCCESS;
}

EXPORTED CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  std::lock_guard guard(memory().lock);
  if (auto block = memory().physical.extract(handle)) memory().used -= block.mapped();
  return CUDA_SUCCESS;
}

// Where a pointer leads. Triton's launcher asks, and so refuses a CPU tensor.

EXPORTED cudaError_t cudaPointerGetAttributes(cudaPointerAttributes *found, const void *pointer) {
  *found = {};
  found->type = on_device(pointer) ? cudaMemoryTypeDevice : cudaMemoryTypeUnregistered;
  return cudaSuccess;
}

EXPORTED CUresult cuPointerGetAttribute(void *found, CUpointer_attribute, CUdeviceptr pointer) {
  *static_cast<CUdeviceptr *>(found) = pointer;
  return on_device(reinterpret_cast<void *>(pointer)) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

// Copies. Every value that the host reads is zero.

EXPORTED cudaError_t cudaMemcpyAsync(void *target, const void *source, size_t bytes, cudaMemcpyKind, cudaStream_t) {
  null_gpu_counters.launches++;
  if (on_device(target) != on_device(source)) null_gpu_counters.copied_bytes += bytes;
  if (!on_device(target)) clear(target, bytes);
  return cudaSuccess;
}

EXPORTED cudaError_t cudaMemcpy(void *target, const void *source, size_t bytes, cudaMemcpyKind kind) {
  cudaMemcpyAsync(target, source, bytes, kind, nullptr);
  return wait_for_device();
}

EXPORTED cudaError_t cudaMemsetAsync(void *, int, size_t, cudaStream_t) {
  null_gpu_counters.launches++;
  return cudaSuccess;
}
