#include "cuda/found_gpus.hpp"
#include "rowstow/runtime/device.hpp"
#include "rowstow/spec/error.hpp"

namespace rowstow {

runtime::FoundGpus runtime::find_gpus() { return {0, "this build has no CUDA"}; }

std::shared_ptr<Device> make_cuda_device(int) {
  throw EnvironmentError("no GPU can be used: this build has no CUDA",
                         "build with nvcc on the PATH, or use the cpu backend");
}

}  // namespace rowstow
