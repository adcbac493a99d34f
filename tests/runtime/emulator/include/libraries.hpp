#pragma once

// The parts of the driver's and NVTX's interfaces that the `cuda` device uses.

#include "cuda_runtime.h"

namespace emulator {

using CUcontext = struct Context*;
void cuCtxGetCurrent(CUcontext* context);
void cuCtxSetCurrent(CUcontext context);

void nvtxRangePushA(const char* name);
void nvtxRangePop();

}  // namespace emulator

#define ROWSTOW_DRIVER(name) name
#define ROWSTOW_NCCL(name) name
