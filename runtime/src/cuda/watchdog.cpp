#include "cuda/watchdog.hpp"

#include <algorithm>
#include <utility>

#include "rowstow/spec/error.hpp"

namespace rowstow::ROWSTOW_GPU {

Watchdog::Watchdog(int gpu, std::mutex& mutex, Timeout timeout,
                   std::function<void(Timeout)> on_waiting)
    : mutex_(mutex), on_waiting_(std::move(on_waiting)) {
  for (Mark* mark : {&watched_, &newest_}) {
    cudaEvent_t event = nullptr;
    check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "cudaEventCreateWithFlags");
    mark->reset(event);
  }
  thread_ = std::thread([=, this] {
    try {
      watch(gpu, std::min(timeout / 4, Timeout(0.25)));
    } catch (const Error&) {
      // The trainer's next call meets the same failure.
    }
  });
}

Watchdog::~Watchdog() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  stop_.notify_one();
  thread_.join();
}

void Watchdog::mark(cudaStream_t stream) {
  check(cudaEventRecord(newest_.get(), stream), "cudaEventRecord");
  has_newest_ = true;
}

void Watchdog::watch(int gpu, Timeout period) {
  check(cudaSetDevice(gpu), "cudaSetDevice");
  // Otherwise a query here would break a graph that the trainer is capturing.
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  check(cudaThreadExchangeStreamCaptureMode(&mode), "cudaThreadExchangeStreamCaptureMode");

  std::unique_lock lock(mutex_);
  bool watching = false;
  auto since = std::chrono::steady_clock::now();
  while (!stop_.wait_for(lock, period, [&] { return stopping_; })) {
    if (!watching) {
      if (!std::exchange(has_newest_, false)) continue;
      std::swap(watched_, newest_);
      since = std::chrono::steady_clock::now();
    }
    const cudaError_t status = cudaEventQuery(watched_.get());
    watching = status == cudaErrorNotReady;
    if (watching) {
      on_waiting_(std::chrono::steady_clock::now() - since);
    } else {
      check(status, "cudaEventQuery");
    }
  }
  // Here, where the GPU is current.
  watched_.reset();
  newest_.reset();
}

}  // namespace rowstow::ROWSTOW_GPU
