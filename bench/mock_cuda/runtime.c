// The CUDA runtime calls that torch makes. Kernels do nothing, and device memory is addresses with nothing behind them.
// What is left is the bookkeeping: memory, queues, syncs and the rules of stream capture.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "card.h"

Counts mock_counts;
void (*mock_on_sync)(void), (*mock_on_replay)(void);  // Python's observers

// The card

static __thread int device;

long setting(const char* name, long fallback) {
  const char* value = getenv(name);
  return value ? atol(value) : fallback;
}

int arch(void) { return setting("MOCK_CUDA_ARCH", 90); }

static size_t total_memory(void) { return setting("MOCK_CUDA_MIB", 0) << 20; }

static int shared_memory(void) {
  if (arch() >= 90 && arch() < 120) return 227 << 10;
  return (arch() == 80 ? 163 : arch() > 80 ? 99 : 64) << 10;
}

int attribute(enum cudaDeviceAttr which) {
  const int values[cudaDevAttrMax] = {
      [cudaDevAttrComputeCapabilityMajor] = arch() / 10,
      [cudaDevAttrComputeCapabilityMinor] = arch() % 10,
      [cudaDevAttrMultiProcessorCount] = setting("MOCK_CUDA_SMS", 132),
      [cudaDevAttrWarpSize] = 32,
      [cudaDevAttrMaxThreadsPerBlock] = 1024,
      [cudaDevAttrMaxThreadsPerMultiProcessor] = 2048,
      [cudaDevAttrMaxGridDimX] = 2147483647,
      [cudaDevAttrMaxGridDimY] = 65535,
      [cudaDevAttrMaxGridDimZ] = 65535,
      [cudaDevAttrMaxRegistersPerBlock] = 65536,
      [cudaDevAttrMaxRegistersPerMultiprocessor] = 65536,
      [cudaDevAttrMaxSharedMemoryPerBlock] = 48 << 10,
      [cudaDevAttrMaxSharedMemoryPerBlockOptin] = shared_memory(),
      [cudaDevAttrMaxSharedMemoryPerMultiprocessor] = shared_memory() + 1024,
      [cudaDevAttrClockRate] = 1980000,
      [cudaDevAttrMemoryClockRate] = 2619000,
      [cudaDevAttrGlobalMemoryBusWidth] = 5120,
  };
  return which < cudaDevAttrMax ? values[which] : 0;
}

cudaError_t cudaDeviceGetAttribute(int* value, enum cudaDeviceAttr which, int index) {
  *value = attribute(which);
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp* properties, int index) {
  *properties = (struct cudaDeviceProp){
      .major = arch() / 10,
      .minor = arch() % 10,
      .totalGlobalMem = total_memory(),
      .multiProcessorCount = attribute(cudaDevAttrMultiProcessorCount),
      .warpSize = 32,
      .maxThreadsPerBlock = 1024,
      .maxThreadsPerMultiProcessor = 2048,
      .maxBlocksPerMultiProcessor = 32,
      .maxThreadsDim = {1024, 1024, 64},
      .maxGridSize = {2147483647, 65535, 65535},
      .regsPerBlock = 65536,
      .regsPerMultiprocessor = 65536,
      .sharedMemPerBlock = 48 << 10,
      .sharedMemPerBlockOptin = shared_memory(),
      .sharedMemPerMultiprocessor = shared_memory() + 1024,
      .l2CacheSize = 50 << 20,
      .memoryBusWidth = 5120,
      .unifiedAddressing = 1,
  };
  snprintf(properties->name, sizeof properties->name, "Mock %s", getenv("MOCK_CUDA_CARD"));
  return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int* count) { return *count = setting("MOCK_CUDA_GPUS", 1), cudaSuccess; }
cudaError_t cudaGetDevice(int* index) { return *index = device, cudaSuccess; }
cudaError_t cudaSetDevice(int index) { return device = index, cudaSuccess; }
cudaError_t cudaDriverGetVersion(int* version) { return *version = CUDART_VERSION, cudaSuccess; }
cudaError_t cudaRuntimeGetVersion(int* version) { return *version = CUDART_VERSION, cudaSuccess; }

static int succeed(void) { return 0; }

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned version,
                                             unsigned long long flags, enum cudaDriverEntryPointQueryResult* status) {
  *function = dlsym(RTLD_DEFAULT, name) ?: (void*)succeed;
  if (status) *status = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

// Errors

static cudaError_t sticky_error;
static __thread cudaError_t last_error;

void break_context(void) { sticky_error = cudaErrorIllegalAddress; }

cudaError_t cudaPeekAtLastError(void) { return sticky_error ?: last_error; }

cudaError_t cudaGetLastError(void) {
  cudaError_t error = cudaPeekAtLastError();
  last_error = cudaSuccess;
  return error;
}

const char* cudaGetErrorString(cudaError_t error) {
  switch (error) {
    case cudaErrorInvalidValue:
      return "invalid argument";
    case cudaErrorMemoryAllocation:
      return "out of memory";
    case cudaErrorNoKernelImageForDevice:
      return "no kernel image is available for execution on the device";
    case cudaErrorIllegalAddress:
      return "an illegal memory access was encountered";
    case cudaErrorStreamCaptureUnsupported:
      return "operation not permitted when stream is capturing";
    default:
      return "unknown error";
  }
}

const char* cudaGetErrorName(cudaError_t error) { return cudaGetErrorString(error); }

// Stream capture

static cudaGraph_t any_capture;  // torch records one graph at a time
static __thread cudaGraph_t own_capture;
static __thread enum cudaStreamCaptureMode thread_mode = cudaStreamCaptureModeGlobal;
static struct CUstream_st default_stream;

static cudaStream_t resolve(cudaStream_t stream) { return stream <= cudaStreamPerThread ? &default_stream : stream; }

cudaGraph_t capture_of(cudaStream_t stream) {
  cudaGraph_t graph = resolve(stream)->capture;
  return graph && graph->open ? graph : NULL;
}

static cudaError_t violation(const char* what) {
  COUNT(violations, 1);
  fprintf(stderr, "mock CUDA: %s during stream capture\n", what);
  return last_error = cudaErrorStreamCaptureUnsupported;
}

// Allocating and waiting are barred by this thread's capture, and in global mode by any thread's.
cudaError_t check_unsafe(const char* call) {
  if (sticky_error || thread_mode == cudaStreamCaptureModeRelaxed) return sticky_error;
  cudaGraph_t other = any_capture;
  bool by_own = own_capture && own_capture->mode != cudaStreamCaptureModeRelaxed;
  bool by_other = other && other->mode == cudaStreamCaptureModeGlobal && thread_mode == cudaStreamCaptureModeGlobal;
  return by_own || by_other ? violation(call) : cudaSuccess;
}

cudaError_t cudaThreadExchangeStreamCaptureMode(enum cudaStreamCaptureMode* mode) {
  enum cudaStreamCaptureMode previous = thread_mode;
  thread_mode = *mode;
  *mode = previous;
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, enum cudaStreamCaptureMode mode) {
  static long captures;
  cudaGraph_t graph = malloc(sizeof *graph);
  *graph = (struct CUgraph_st){.id = ++captures, .mode = mode, .open = true};
  resolve(stream)->capture = own_capture = any_capture = graph;
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  *graph = resolve(stream)->capture;
  (*graph)->open = false;
  own_capture = any_capture = NULL;
  if ((*graph)->nodes) COUNT(graphs, 1);  // torch records an empty one to hold its memory pool
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus* status) {
  *status = capture_of(stream) ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, enum cudaStreamCaptureStatus* status, unsigned long long* id,
                                     cudaGraph_t* graph, const cudaGraphNode_t** nodes, const cudaGraphEdgeData** edges,
                                     size_t* count) {
  cudaGraph_t capture = capture_of(stream);
  if (id) *id = capture ? capture->id : 0;
  if (graph) *graph = capture;
  if (count) *count = 0;
  return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t* nodes, size_t* count) {
  return *count = graph->nodes, cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph, unsigned long long flags) {
  return *executable = (cudaGraphExec_t)graph, cudaSuccess;
}

// Queues

static cudaError_t enqueue(cudaStream_t stream, long* counter) {
  if (sticky_error) return sticky_error;
  if (capture_of(stream)) return capture_of(stream)->nodes++, cudaSuccess;
  if (own_capture) return violation("work on another stream");  // CUDA would run it once and leave it out of the graph
  __atomic_add_fetch(&resolve(stream)->queued, 1, __ATOMIC_RELAXED);
  __atomic_add_fetch(counter, 1, __ATOMIC_RELAXED);
  return cudaSuccess;
}

cudaError_t launch(cudaStream_t stream) { return enqueue(stream, &mock_counts.launches); }

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  stream = resolve(stream);
  cudaError_t error = enqueue(stream, &mock_counts.replays);
  if (error) return error;
  COUNT(replayed_launches, ((cudaGraph_t)executable)->nodes);
  COUNT(replays_ahead, stream->last_replay > stream->finished);
  stream->last_replay = stream->queued;
  if (mock_on_replay) mock_on_replay();
  return cudaSuccess;
}

// It is a sync only if there is something to wait for, and a drain if nothing stays queued behind it.
static cudaError_t wait_for(cudaStream_t stream, long position, const char* call) {
  cudaError_t error = capture_of(stream) ? violation(call) : check_unsafe(call);
  if (error || position <= stream->finished) return error;
  stream->finished = position;
  COUNT(syncs, 1);
  COUNT(drains, position == stream->queued);
  if (mock_on_sync) mock_on_sync();
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return wait_for(resolve(stream), resolve(stream)->queued, "a stream sync");
}

cudaError_t cudaDeviceSynchronize(void) {
  return any_capture ? violation("a device sync") : cudaStreamSynchronize(NULL);
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  return *stream = calloc(1, sizeof **stream), cudaSuccess;
}

cudaError_t cudaStreamCreate(cudaStream_t* stream) { return cudaStreamCreateWithFlags(stream, 0); }

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int priority) {
  return cudaStreamCreate(stream);
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  return *least = 0, *greatest = -5, cudaSuccess;
}

// Events

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  *event = calloc(1, sizeof **event);
  (*event)->stream = &default_stream;
  return cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t* event) { return cudaEventCreateWithFlags(event, 0); }
cudaError_t cudaEventDestroy(cudaEvent_t event) { return free(event), cudaSuccess; }

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  *event = (struct CUevent_st){resolve(stream), resolve(stream)->queued, capture_of(stream)};
  return sticky_error;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) {
  return cudaEventRecord(event, stream);
}

// A stream that waits for a captured event joins the capture.
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
  if (event->capture) resolve(stream)->capture = event->capture;
  return sticky_error;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  return wait_for(event->stream, event->position, "an event sync");
}

// Every launch takes 10 us, so autotuning picks the first of the candidates with the fewest launches. With
// MOCK_CUDA_LAST_WINS the card speeds up a little at each reading, and it picks the last of them.
cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  static float per_launch = 0.01f;
  if (setting("MOCK_CUDA_LAST_WINS", 0)) per_launch *= 0.997f;
  *milliseconds = per_launch * (1 + end->position - start->position);
  return sticky_error;
}

// Memory

#define ADDRESS_SPACE (1ul << 42)
#define CONTEXT_BYTES (600ul << 20)  // about what a context and its modules take of a real card

typedef struct Block {
  char* start;
  size_t size;
  struct Block* next;
} Block;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static Block *device_blocks, *pinned_blocks;
static char* base;
static size_t handed_out, used = CONTEXT_BYTES;

bool on_device(const void* pointer) { return base && (size_t)((char*)pointer - base) < ADDRESS_SPACE; }

static void* add_block(Block** list, void* start, size_t size) {
  Block* block = malloc(sizeof *block);
  pthread_mutex_lock(&lock);
  *block = (Block){start, size, *list};
  *list = block;
  pthread_mutex_unlock(&lock);
  return start;
}

// Returns the size of the block that holds the pointer, or 0.
static size_t find_block(Block** list, const void* pointer, bool remove) {
  pthread_mutex_lock(&lock);
  while (*list && (size_t)((char*)pointer - (*list)->start) >= (*list)->size) list = &(*list)->next;
  Block* block = *list;
  size_t size = block ? block->size : 0;
  if (block && remove) *list = block->next, free(block);
  pthread_mutex_unlock(&lock);
  return size;
}

static bool is_pinned(const void* pointer) { return find_block(&pinned_blocks, pointer, false); }

// Only torch's allocator calls this and cudaFree, under a lock of its own.
cudaError_t cudaMalloc(void** pointer, size_t size) {
  cudaError_t error = check_unsafe("cudaMalloc");
  if (error) return error;
  if (used + size > total_memory()) return last_error = cudaErrorMemoryAllocation;
  if (!base) base = mmap(NULL, ADDRESS_SPACE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  *pointer = add_block(&device_blocks, base + handed_out, size);
  handed_out += (size + 4095) & ~4095ul;
  used += size;
  COUNT(allocations, 1);
  return cudaSuccess;
}

cudaError_t cudaFree(void* pointer) {
  used -= find_block(&device_blocks, pointer, true);
  return pointer ? check_unsafe("cudaFree") : cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t* available, size_t* total) {
  return *total = total_memory(), *available = *total - used, cudaSuccess;
}

cudaError_t cudaHostAlloc(void** pointer, size_t size, unsigned flags) {
  *pointer = add_block(&pinned_blocks, aligned_alloc(4096, (size + 4095) & ~4095ul), size);
  COUNT(allocations, 1);
  return check_unsafe("cudaHostAlloc");
}

cudaError_t cudaFreeHost(void* pointer) {
  if (find_block(&pinned_blocks, pointer, true)) free(pointer);
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes* attributes, const void* pointer) {
  *attributes = (struct cudaPointerAttributes){.type = cudaMemoryTypeUnregistered, .device = device};
  if (on_device(pointer)) attributes->type = cudaMemoryTypeDevice;
  if (is_pinned(pointer)) attributes->type = cudaMemoryTypeHost;
  return cudaSuccess;
}

// The host reads zeros. A copy to pageable memory waits for the stream, and one of over 64 KB from it may.
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, enum cudaMemcpyKind kind, cudaStream_t stream) {
  if (on_device(to) && on_device(from)) return launch(stream);
  bool download = !on_device(to), pageable = !is_pinned(download ? to : from);
  if (pageable && capture_of(stream)) return violation("a copy with pageable memory");
  if (download) memset(to, 0, size);
  cudaError_t error = enqueue(stream, &mock_counts.copies);
  return error ?: pageable && (download || size > 64 << 10) ? cudaStreamSynchronize(stream) : cudaSuccess;
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t size, enum cudaMemcpyKind kind) {
  return cudaMemcpyAsync(to, from, size, kind, NULL) ?: cudaStreamSynchronize(NULL);
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t size, cudaStream_t stream) { return launch(stream); }

// ATen's kernels. nvcc turns each <<<...>>> into a push, a pop and a launch.

static __thread cudaLaunchConfig_t pushed;

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, cudaStream_t stream) {
  pushed = (cudaLaunchConfig_t){grid, block, shared, stream};
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared, cudaStream_t* stream) {
  *grid = pushed.gridDim, *block = pushed.blockDim, *shared = pushed.dynamicSmemBytes, *stream = pushed.stream;
  return cudaSuccess;
}

cudaError_t cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** args, size_t shared,
                             cudaStream_t stream) {
  if (arch() < 75) return last_error = cudaErrorNoKernelImageForDevice;  // CUDA 13 compiles for nothing older
  return launch(stream);
}

cudaError_t __cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** args, size_t shared,
                               cudaStream_t stream) {
  return cudaLaunchKernel(kernel, grid, block, args, shared, stream);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* kernel, void** args) {
  return cudaLaunchKernel(kernel, config->gridDim, config->blockDim, args, config->dynamicSmemBytes, config->stream);
}

cudaError_t __cudaGetKernel(const void** kernel, const void* function) { return *kernel = function, cudaSuccess; }

void** __cudaRegisterFatBinary(void* binary) {
  static void* handle;
  return &handle;
}

cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes* attributes, const void* kernel) {
  int built_for = arch() == 89 ? 86 : arch();
  *attributes = (struct cudaFuncAttributes){
      .maxThreadsPerBlock = 1024, .numRegs = 32, .ptxVersion = built_for, .binaryVersion = built_for};
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void* kernel, int threads,
                                                                   size_t shared, unsigned flags) {
  return *blocks = 2, cudaSuccess;
}
