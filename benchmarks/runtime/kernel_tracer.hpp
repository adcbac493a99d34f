#pragma once

#include <map>
#include <string>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "emulator.hpp"

namespace rowstow::benchmark {

/// Of all launches of one kernel. A *request* is one load, store or atomic of a warp: between two
/// shuffles, the k-th time that its lanes reach an instruction. One in which several lanes read the
/// same address is a *broadcast*.
struct KernelCounts {
  /// Of the requests that are no broadcasts: their number, their active lanes, and the 128-byte
  /// lines that each touches.
  double requests = 0, lanes = 0, lines = 0;
  /// Distinct 32-byte sectors that each launch reads, and that it writes.
  double sectors = 0;
  /// Over the launches: all requests of each one's longest warp.
  double longest_warp = 0;
  int launches = 0;

  void add(const KernelCounts& other, int times = 1);
};

/// Counts the accesses to the memory that it has been shown, so not to registers or parameters.
class KernelTracer final : public emulator::Tracer {
 public:
  /// Sorts are counted as if their keys had `extra_key_bits` more, as at a workload's full size.
  explicit KernelTracer(int extra_key_bits);
  ~KernelTracer() override;

  void watch(const void* data, Bytes bytes);
  void access(const void* instruction, std::uintptr_t address, std::size_t bytes, bool write);

  /// By the kernel's name; CUB's are under "CUB", and have only launches.
  std::map<std::string, KernelCounts> kernels;

 private:
  struct Request {
    int lanes = 0;
    std::uintptr_t first = 0;
    bool alike = true;
    std::vector<std::uintptr_t> lines;
  };
  struct Instruction {
    int lane = -1;
    std::size_t turn = 0;
    std::vector<Request> requests;
  };

  void launch(const char* name, bool by_cub, int sorted_bits) override;
  void begin_kernel(const char* name) override;
  void converge(bool finished) override;
  void end_kernel() override;

  int extra_key_bits_;
  /// The end of each watched block, by its start.
  std::map<std::uintptr_t, std::uintptr_t, std::greater<>> blocks_;
  KernelCounts* running_ = nullptr;
  std::unordered_map<const void*, Instruction> instructions_;
  std::unordered_set<std::uintptr_t> sectors_;
  double warp_ = 0, longest_ = 0;
};

}  // namespace rowstow::benchmark
