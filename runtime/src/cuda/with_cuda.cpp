#include "cuda/gpu.hpp"

namespace rowstow {

runtime::FoundGpus runtime::find_gpus() { return gpu::find_gpus(); }
std::shared_ptr<Device> make_cuda_device(int index) { return gpu::make_device(index); }

}  // namespace rowstow
