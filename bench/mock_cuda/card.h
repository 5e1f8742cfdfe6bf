// The mock card's state and rules, shared by the runtime calls and the driver calls.
#pragma once

#include <cuda_runtime_api.h>
#include <stdbool.h>

// Python reads these by position: keep them in the order of `Counts` in counts.py.
typedef struct {
  long launches, triton_launches, blas_launches, copies, syncs, drains;
  long graphs, replays, replays_ahead, replayed_launches, violations, allocations, tma_descriptors;
} Counts;
extern Counts mock_counts;
#define COUNT(name, n) __atomic_add_fetch(&mock_counts.name, n, __ATOMIC_RELAXED)

// Positions count the launches and copies of one stream. Work is finished only once the host has waited for it.
struct CUstream_st {
  long queued, finished, last_replay;
  cudaGraph_t capture;  // where its work goes in place of the queue, or NULL
};

struct CUevent_st {
  cudaStream_t stream;
  long position;
  cudaGraph_t capture;
};

struct CUgraph_st {
  long id, nodes;
  enum cudaStreamCaptureMode mode;
  bool open;
};

long setting(const char* name, long fallback);  // from the environment
int arch(void);                                 // 90 for sm_90
int attribute(enum cudaDeviceAttr which);
bool on_device(const void* pointer);

cudaGraph_t capture_of(cudaStream_t stream);  // the graph that it is recording, or NULL
cudaError_t launch(cudaStream_t stream);
cudaError_t check_unsafe(const char* call);
void break_context(void);  // as an illegal address does: every later call fails
