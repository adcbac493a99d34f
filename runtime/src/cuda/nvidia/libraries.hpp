#pragma once

// What the `cuda` device calls beside the CUDA runtime. None of it is linked.

#include <cuda.h>
#include <nvtx3/nvToolsExt.h>

#include "exchange/shared_library.hpp"

namespace rowstow::gpu {

inline const runtime::SharedLibrary& driver_library() {
  static const runtime::SharedLibrary library(
      "libcuda.so.1", runtime::SharedLibrary::Symbols::kPrivate, "install NVIDIA's driver");
  return library;
}

inline const runtime::SharedLibrary& nccl_library() {
  static const runtime::SharedLibrary library(
      "libnccl.so.2", runtime::SharedLibrary::Symbols::kPrivate,
      "install NCCL 2.14 or later, and add its folder to LD_LIBRARY_PATH; PyTorch's is "
      "site-packages/nvidia/nccl/lib");
  return library;
}

}  // namespace rowstow::gpu

#define ROWSTOW_DRIVER(name) ROWSTOW_LOADED(driver_library(), name)
#define ROWSTOW_NCCL(name) ROWSTOW_LOADED(nccl_library(), name)
