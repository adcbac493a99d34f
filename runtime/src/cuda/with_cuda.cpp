#include "cuda/gpu.hpp"

namespace rowstow {

int cuda_device_count() { return gpu::device_count(); }
std::shared_ptr<Device> make_cuda_device(int index) { return gpu::make_device(index); }

}  // namespace rowstow
