// A mock of the CUDA runtime, the driver, cuBLAS, NCCL and NVML that counts kernels and runs none.
//
// It is loaded with LD_PRELOAD. Its files define the calls whose results matter to torch or Triton, and build.py adds
// every other call that they import as a function that returns success.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <atomic>
#include <cstddef>
#include <cstdint>

#define EXPORTED extern "C" __attribute__((visibility("default")))

// What has happened since the process began. driver.py declares the same fields.
struct Counters {
  std::atomic<int64_t> launches;
  std::atomic<int64_t> waits;         // of the host for the device
  std::atomic<int64_t> captures;      // of CUDA graphs
  std::atomic<int64_t> copied_bytes;  // between the host and the device
  std::atomic<int64_t> sent_bytes;    // to other ranks, by a ring algorithm
};
EXPORTED Counters null_gpu_counters;

// The card, from the variables that cards.py sets.
struct Card {
  const char *name;
  int major, minor, multiprocessors, shared_bytes;
  size_t memory_bytes, context_bytes;
};
const Card &card();

// A value that no other handle has. Nothing ever reads through it.
void *new_handle();

// Records an error for cudaGetLastError, and returns it.
cudaError_t fail(cudaError_t error);

// Counts a wait for the device. Inside a graph capture that fails, and invalidates the capture.
cudaError_t wait_for_device();

// Takes memory from the card. False if too little is free.
bool take_memory(size_t bytes);
