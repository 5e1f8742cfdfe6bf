// The driver calls that Triton and Inductor make, and the libraries: cuBLAS, cuFFT and cuSOLVER.
// The driver's error codes and attribute numbers are those of the runtime.
#include <cuda.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "card.h"

static char token;  // any handle that is never looked into
#define HANDLE ((void*)&token)

CUresult cuDriverGetVersion(int* version) { return (CUresult)cudaDriverGetVersion(version); }
CUresult cuDeviceGetCount(int* count) { return (CUresult)cudaGetDeviceCount(count); }
CUresult cuDeviceGet(CUdevice* device, int index) { return *device = index, CUDA_SUCCESS; }
CUresult cuCtxGetDevice(CUdevice* device) { return (CUresult)cudaGetDevice(device); }
CUresult cuCtxGetCurrent(CUcontext* context) { return *context = HANDLE, CUDA_SUCCESS; }
CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) { return cuCtxGetCurrent(context); }

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* active) {
  return *flags = 0, *active = 1, CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice device) {
  return *value = attribute((enum cudaDeviceAttr)which), CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult error, const char** text) {
  return *text = cudaGetErrorString((cudaError_t)error), CUDA_SUCCESS;
}

// Pointers. Triton's launcher refuses a tensor that is not on the device.

CUresult cuPointerGetAttribute(void* value, CUpointer_attribute which, CUdeviceptr pointer) {
  *(CUdeviceptr*)value = pointer;
  return on_device((void*)pointer) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute* which, void** values, CUdeviceptr pointer) {
  bool found = on_device((void*)pointer);
  for (unsigned i = 0; i < count; i++) {
    if (which[i] == CU_POINTER_ATTRIBUTE_DEVICE_POINTER) {
      *(CUdeviceptr*)values[i] = found ? pointer : 0;
    } else {
      *(unsigned*)values[i] = found && which[i] == CU_POINTER_ATTRIBUTE_MEMORY_TYPE ? CU_MEMORYTYPE_DEVICE : 0;
    }
  }
  return CUDA_SUCCESS;
}

// Kernels. A function's handle is its name.

CUresult cuModuleLoadData(CUmodule* module, const void* image) { return *module = HANDLE, CUDA_SUCCESS; }
CUresult cuModuleLoad(CUmodule* module, const char* path) { return *module = HANDLE, CUDA_SUCCESS; }

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  return *function = (CUfunction)strdup(name), CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute which, CUfunction function) {
  *value = which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : which == CU_FUNC_ATTRIBUTE_NUM_REGS ? 32 : 0;
  return CUDA_SUCCESS;
}

static bool is_faulty(const char* name, unsigned threads) {
  const char* faulty = getenv("MOCK_CUDA_FAULT");
  return faulty && !strcmp(name, faulty) && threads == setting("MOCK_CUDA_FAULT_THREADS", threads);
}

CUresult cuLaunchKernel(CUfunction function, unsigned x, unsigned y, unsigned z, unsigned threads, unsigned threads_y,
                        unsigned threads_z, unsigned shared, CUstream stream, void** args, void** extra) {
  const char* name = (const char*)function;
  if (setting("MOCK_CUDA_TRACE", 0)) fprintf(stderr, "%s grid (%u, %u, %u), %u threads\n", name, x, y, z, threads);
  bool fits = x && y && z && x <= INT32_MAX && y <= 65535 && z <= 65535 && threads * threads_y * threads_z <= 1024;
  if (!fits || shared > attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin)) return CUDA_ERROR_INVALID_VALUE;
  cudaError_t error = launch(stream);
  COUNT(triton_launches, !error && !capture_of(stream));
  if (is_faulty(name, threads)) break_context();  // the launch itself succeeds, as on a card
  return (CUresult)error;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** args, void** extra) {
  return cuLaunchKernel(function, config->gridDimX, config->gridDimY, config->gridDimZ, config->blockDimX,
                        config->blockDimY, config->blockDimZ, config->sharedMemBytes, config->hStream, args, extra);
}

// TMA. It refuses what the driver's manual says that it refuses, for tensors that are not interleaved.
CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType dtype, cuuint32_t rank, void* address,
                                const cuuint64_t* shape, const cuuint64_t* strides, const cuuint32_t* box,
                                const cuuint32_t* element_strides, CUtensorMapInterleave interleave,
                                CUtensorMapSwizzle swizzle, CUtensorMapL2promotion promotion,
                                CUtensorMapFloatOOBfill fill) {
  static const unsigned itemsizes[] = {1, 2, 4, 4, 8, 8, 2, 4, 8, 2, 4, 4, 4};  // by CUtensorMapDataType
  if (arch() < 90 || dtype >= sizeof itemsizes / sizeof *itemsizes) return CUDA_ERROR_NOT_SUPPORTED;
  bool valid = rank >= 1 && rank <= 5 && on_device(address) && (uintptr_t)address % 16 == 0 && (uintptr_t)map % 64 == 0;
  for (unsigned i = 0; valid && i < rank; i++) {
    valid = shape[i] >= 1 && shape[i] <= 1ul << 32 && box[i] >= 1 && box[i] <= 256;
    if (i > 0) valid = valid && strides[i - 1] % 16 == 0 && strides[i - 1] < 1ul << 40;
  }
  unsigned row_bytes = box[0] * itemsizes[dtype];
  if (swizzle >= CU_TENSOR_MAP_SWIZZLE_32B && swizzle <= CU_TENSOR_MAP_SWIZZLE_128B) {
    valid = valid && row_bytes <= 16u << swizzle;
  }
  if (!valid || row_bytes % 16) return CUDA_ERROR_INVALID_VALUE;
  memset(map, 0, sizeof *map);
  COUNT(tma_descriptors, 1);
  return CUDA_SUCCESS;
}

// The libraries. Their status codes are ints, with 0 for success, and any other call to them just succeeds.

static __thread cudaStream_t blas_stream;

static int blas_launch(cudaStream_t stream) {
  cudaError_t error = launch(stream);
  COUNT(blas_launches, !error && !capture_of(stream));
  return error;
}

int mock_gemm(void) { return blas_launch(blas_stream); }  // every cublas*gemm* and *gemv* calls this

int cublasCreate_v2(void** handle) { return *handle = HANDLE, check_unsafe("cublasCreate"); }
int cublasSetStream_v2(void* handle, cudaStream_t stream) { return blas_stream = stream, 0; }
size_t cublasLtGetVersion(void) { return 130101; }

int cublasLtMatmulAlgoGetHeuristic(void* handle, void* operation, void* a, void* b, void* c, void* d, void* preference,
                                   int wanted, void* results, int* found) {
  return *found = 1, 0;
}

int cublasLtMatmul(void* handle, void* operation, void* alpha, void* a, void* a_layout, void* b, void* b_layout,
                   void* beta, void* c, void* c_layout, void* d, void* d_layout, void* algorithm, void* workspace,
                   size_t workspace_size, cudaStream_t stream) {
  return blas_launch(stream);
}

static __thread cudaStream_t fft_stream;

int cufftSetStream(int plan, cudaStream_t stream) { return fft_stream = stream, 0; }
int cufftXtExec(int plan, void* input, void* output, int direction) { return launch(fft_stream); }

int cufftXtMakePlanMany(int plan, int rank, void* shape, void* input_shape, long input_stride, long input_distance,
                        int input_dtype, void* output_shape, long output_stride, long output_distance, int output_dtype,
                        long batch, size_t* workspace_size, int dtype) {
  return *workspace_size = 0, check_unsafe("a cuFFT plan");
}

// LU factorization, for torch.linalg.solve, in each of the four dtypes.
#define NEEDS_NO_WORKSPACE(name) \
  int name(void* handle, int rows, int columns, void* matrix, int stride, int* size) { return *size = 0, 0; }
NEEDS_NO_WORKSPACE(cusolverDnSgetrf_bufferSize)
NEEDS_NO_WORKSPACE(cusolverDnDgetrf_bufferSize)
NEEDS_NO_WORKSPACE(cusolverDnCgetrf_bufferSize)
NEEDS_NO_WORKSPACE(cusolverDnZgetrf_bufferSize)
