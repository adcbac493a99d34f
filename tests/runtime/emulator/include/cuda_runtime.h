#pragma once

// The part of the CUDA runtime's interface that the `cuda` device uses.

#include <cstddef>

#define CUDART_VERSION 13000
#define __global__
#define __device__
#define __grid_constant__
#define __launch_bounds__(...)

namespace emulator {

struct dim3 {
  constexpr dim3(unsigned first = 1, unsigned second = 1) : x(first), y(second) {}
  unsigned x, y;
};
extern dim3 threadIdx, blockIdx, gridDim;

enum [[nodiscard]] cudaError_t{cudaSuccess,
                               cudaErrorMemoryAllocation,
                               cudaErrorNotReady,
                               cudaErrorPeerAccessAlreadyEnabled,
                               cudaErrorInvalidConfiguration,
                               cudaErrorInsufficientDriver,
                               cudaErrorNoDevice,
                               cudaErrorStubLibrary,
                               cudaErrorStreamCaptureImplicit,
                               cudaErrorUnknown};
enum cudaDeviceAttr { cudaDevAttrHostNumaId };
enum cudaStreamCaptureStatus { cudaStreamCaptureStatusNone, cudaStreamCaptureStatusActive };
enum cudaStreamCaptureMode { cudaStreamCaptureModeRelaxed };
enum cudaMemcpyKind { cudaMemcpyDefault };
enum cudaMemLocationType { cudaMemLocationTypeHost, cudaMemLocationTypeDevice };
enum cudaMemoryAdvise { cudaMemAdviseSetPreferredLocation, cudaMemAdviseSetAccessedBy };
inline constexpr unsigned cudaHostAllocPortable = 1, cudaHostAllocMapped = 2,
                          cudaHostRegisterPortable = 1, cudaHostRegisterMapped = 2,
                          cudaMemAttachGlobal = 1, cudaStreamNonBlocking = 1,
                          cudaEventDisableTiming = 2;

struct cudaMemLocation {
  cudaMemLocationType type;
  int id;
};
struct cudaDeviceProp {
  const char* name;
  int multiProcessorCount, unifiedAddressing, canMapHostMemory, hostRegisterSupported,
      canUseHostPointerForRegisteredMem;
  struct {
    char bytes[16];
  } uuid;
};
using cudaStream_t = struct StreamQueue*;
inline const auto cudaStreamPerThread = reinterpret_cast<cudaStream_t>(2);
using cudaEvent_t = struct Marker*;

cudaError_t cudaGetLastError();
const char* cudaGetErrorString(cudaError_t error);
cudaError_t cudaGetDeviceCount(int* count);
cudaError_t cudaDriverGetVersion(int* version);
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device);
cudaError_t cudaGetDevice(int* device);
cudaError_t cudaSetDevice(int device);
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device);
cudaError_t cudaDeviceCanAccessPeer(int* possible, int device, int peer);
cudaError_t cudaDeviceEnablePeerAccess(int peer, unsigned flags);

cudaError_t cudaMemGetInfo(std::size_t* free, std::size_t* total);
cudaError_t cudaMalloc(void** data, std::size_t bytes);
cudaError_t cudaHostAlloc(void** data, std::size_t bytes, unsigned flags);
cudaError_t cudaHostRegister(void* data, std::size_t bytes, unsigned flags);
cudaError_t cudaHostUnregister(void* data);
cudaError_t cudaMallocManaged(void** data, std::size_t bytes, unsigned flags);
cudaError_t cudaMemAdvise(const void* data, std::size_t bytes, cudaMemoryAdvise advice,
                          cudaMemLocation location);
cudaError_t cudaFree(void* data);
cudaError_t cudaFreeHost(void* data);
cudaError_t cudaMemcpyAsync(void* to, const void* from, std::size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream);
cudaError_t cudaMemsetAsync(void* data, int value, std::size_t bytes, cudaStream_t stream);

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest);
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int priority);
cudaError_t cudaStreamDestroy(cudaStream_t stream);
cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status);
cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode);
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags);
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags);
cudaError_t cudaEventDestroy(cudaEvent_t event);
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream);
cudaError_t cudaEventQuery(cudaEvent_t event);
cudaError_t cudaEventSynchronize(cudaEvent_t event);

}  // namespace emulator

// Only where the device's source lives, so that nothing clashes with the real runtime.
namespace rowstow::emulated {
using namespace emulator;
}
