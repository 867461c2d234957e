// cuBLAS and NCCL. Each call is declared only as far as its arguments are read, so their headers are not needed.
#include "state.h"

namespace {

constexpr int NCCL_SYSTEM_ERROR = 2;
constexpr size_t COMMUNICATOR_BYTES = 512 << 20;  // an assumption: NCCL's buffers vary with the topology

struct Communicator {
  int64_t ranks;
};

int64_t element_bytes(int nccl_type) {
  static const int sizes[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};  // in the order of ncclDataType_t
  return sizes[nccl_type];
}

int collective(int64_t elements_sent, int nccl_type) {
  null_gpu_counters.launches++;
  null_gpu_counters.sent_bytes += elements_sent * element_bytes(nccl_type);
  return 0;
}

}  // namespace

// cuBLAS

#define LAUNCHES(name)            \
  EXPORTED int name() {           \
    null_gpu_counters.launches++; \
    return 0;                     \
  }

LAUNCHES(cublasGemmEx)
LAUNCHES(cublasGemmStridedBatchedEx)
LAUNCHES(cublasSgemm_v2)
LAUNCHES(cublasSgemmStridedBatched)
LAUNCHES(cublasSgemv_v2)
LAUNCHES(cublasSdot_v2)
LAUNCHES(cublasLtMatmul)

EXPORTED int cublasCreate_v2(void **handle) {
  *handle = new_handle();
  return 0;
}

EXPORTED int cublasLtMatmulAlgoGetHeuristic(void *, void *, void *, void *, void *, void *, void *, int, void *,
                                            int *algorithms) {
  *algorithms = 1;
  return 0;
}

// NCCL, which here needs no peers

EXPORTED int ncclCommInitRankConfig(Communicator **communicator, int ranks) {
  *communicator = new Communicator{ranks};
  return ranks == 1 || take_memory(COMMUNICATOR_BYTES) ? 0 : NCCL_SYSTEM_ERROR;
}

EXPORTED int ncclCommGetAsyncError(Communicator *, int *error) { return *error = 0; }

EXPORTED int ncclAllReduce(void *, void *, size_t count, int type, int, Communicator *group) {
  return collective(2 * count * (group->ranks - 1) / group->ranks, type);
}

EXPORTED int ncclAllGather(void *, void *, size_t count, int type, Communicator *group) {
  return collective(count * (group->ranks - 1), type);
}

EXPORTED int ncclReduceScatter(void *, void *, size_t count, int type, int, Communicator *group) {
  return collective(count * (group->ranks - 1), type);
}

EXPORTED int ncclReduce(void *, void *, size_t count, int type, int, int, Communicator *group) {
  return collective(group->ranks > 1 ? count : 0, type);
}

EXPORTED int ncclBcast(void *, size_t count, int type, int, Communicator *group) {
  return collective(group->ranks > 1 ? count : 0, type);
}

EXPORTED int ncclBroadcast(void *, void *, size_t count, int type, int root, Communicator *group) {
  return ncclBcast(nullptr, count, type, root, group);
}
