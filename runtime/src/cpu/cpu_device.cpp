#include "cpu/cpu_device.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cstring>
#include <mutex>
#include <numeric>

#include "cpu/deduplicate.hpp"
#include "cpu/host_pages.hpp"
#include "cpu/simd.hpp"
#include "ops/operation.hpp"
#include "rowstow/base/internal/cores.hpp"
#include "rowstow/spec/error.hpp"

namespace rowstow {
namespace {

using std::int64_t;

/// Does all work before it returns, so streams and events have nothing to do.
class CpuDevice final : public Device {
 public:
  CpuDevice(int threads, std::string remark)
      : remark_(std::move(remark)), pool_(threads), deduplicator_(pool_) {}

  std::string backend() const override { return "cpu"; }
  std::string description() const override {
    return fmt::format("{} thread{}, {}{}{}", pool_.size(), pool_.size() == 1 ? "" : "s",
                       instruction_set_, remark_.empty() ? "" : "; ", remark_);
  }
  bool is_host() const override { return true; }
  void activate() override {}

  void* allocate(Bytes bytes, MemoryKind) override {
    void* data = cpu::map_pages(bytes);
    if (data == nullptr) {
      throw EnvironmentError(
          fmt::format("too little host memory: {} are needed, and {} are free", format_bytes(bytes),
                      format_bytes(available_host_memory())),
          "the cpu device also keeps a plan's HBM in host memory; use smaller tables");
    }
    return data;
  }
  void deallocate(void* data, Bytes bytes, MemoryKind) noexcept override {
    cpu::unmap_pages(data, bytes);
  }

  Stream create_stream(StreamPriority) override { return this; }
  void destroy_stream(Stream) noexcept override {}
  Event create_event(const char*) override { return this; }
  void destroy_event(Event) noexcept override {}
  void record(Event, Stream) override {}
  void wait(Stream, Event) override {}
  bool is_complete(Event) override { return true; }
  void synchronize(Event) override {}

  void reach(Device& other) override {
    if (!other.is_host()) throw InputError("ranks in one process need devices of one kind");
  }
  void copy_async(void* to, const void* from, Bytes bytes, Stream) override {
    if (bytes > 0) std::memcpy(to, from, bytes);
  }
  void zero_async(void* data, Bytes bytes, Stream) override {
    if (bytes > 0) std::memset(data, 0, bytes);
  }
  void launch_async(const ops::Operation& operation, Stream) override {
    const std::lock_guard lock(busy_);
    std::visit([this](const auto& op) { this->run(op); }, operation.value);
  }

 private:
  static void run(const ops::Scan& op) {
    std::exclusive_scan(op.lengths, op.lengths + op.count, op.offsets, std::uint32_t{0});
  }
  void run(const ops::Deduplicate& op) { deduplicator_.run(op); }

  template <class Op>
  void run(const Op& op) {
    // Enough to pay for handing it out, and few enough to share hot rows evenly.
    constexpr int64_t kGrain = 8192;
    const ops::Grid& grid = op.grid;
    const int64_t items = grid.count != nullptr ? *grid.count : grid.items;
    int64_t grain = std::max<int64_t>(kGrain / std::max<int64_t>(grid.lanes, 4), 1);
    if constexpr (requires { Op::kGrain; }) grain = Op::kGrain;
    pool_.for_ranges(items * grid.groups, grain, [&](int64_t begin, int64_t end) {
      while (begin < end) {
        const int64_t first = begin % items;
        const int64_t count = std::min(items - first, end - begin);
        run_items(op, static_cast<int>(begin / items), first, first + count);
        begin += count;
      }
    });
  }

  template <class Op>
  static void run_items(const Op& shared, int group, int64_t begin, int64_t end) {
    if constexpr (requires { cpu::run_simd(shared, group, begin, end); }) {
      cpu::run_simd(shared, group, begin, end);
    } else {
      const Op op = shared;  // a copy, which the operation's stores cannot alias
      for (int64_t item = begin; item < end; ++item) op(group, item, ops::OnlyLane{});
    }
  }

  const char* instruction_set_ = cpu::instruction_set();
  std::string remark_;
  /// Several runtimes may share the device.
  std::mutex busy_;
  cpu::ThreadPool pool_;
  cpu::Deduplicator deduplicator_;
};

}  // namespace

std::shared_ptr<Device> cpu::make_device(int threads, std::string remark) {
  if (threads < 0 || threads > 4096) {
    throw InputError(fmt::format("{} threads were asked for; the range is 0 to 4096", threads));
  }
  return std::make_shared<CpuDevice>(threads > 0 ? threads : internal::usable_cores(),
                                     std::move(remark));
}

std::shared_ptr<Device> make_cpu_device(int threads) { return cpu::make_device(threads, {}); }

}  // namespace rowstow
