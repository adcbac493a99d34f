// How the `cuda` device is found, and how it treats its caller's thread and the host's memory.

#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <sstream>
#include <thread>

#include "emulator/emulator.hpp"
#include "emulator/include/cuda_runtime.h"
#include "exchange/shared_library.hpp"
#include "rowstow/runtime/internal/handles.hpp"
#include "support/catch.hpp"
#include "support/thrown.hpp"
#include "support/training.hpp"

using namespace rowstow;
using namespace rowstow::testing;

namespace {

/// Emulator settings for one test.
struct Emulating {
  explicit Emulating(const emulator::Settings& settings = {}) { emulator::configure(settings); }
  Emulating(const Emulating&) = delete;
  Emulating& operator=(const Emulating&) = delete;
  ~Emulating() { emulator::configure({}); }
};

Case one_cached_table() {
  return on_one_rank(spec_of({small_table("t", 100, 4)}, 2, OptimizerType::kSgd),
                     ComputeKernel::kFusedUvmCaching);
}

/// The first line with `key`, from that of the mapping which starts at `data`.
std::string mapping_line(const char* file, const void* data, const std::string& key) {
  std::ostringstream address;
  address << std::hex << reinterpret_cast<std::uintptr_t>(data);
  std::ifstream lines(file);
  bool reached = false;
  for (std::string line; std::getline(lines, line);) {
    reached = reached || line.starts_with(address.str());
    if (reached && line.find(key) != std::string::npos) return line + ' ';
  }
  return {};
}

}  // namespace

TEST_CASE("no driver or no GPU is a count of 0 with its reason, and an old driver is an error",
          "[no-gpu]") {
  SECTION("no driver") {
    const Emulating machine({.driver_version = 0});
    CHECK(emulated::find_gpus().count == 0);
    CHECK(emulated::find_gpus().why_none == "there is no NVIDIA driver");
    CHECK_THROWS_WITH(emulated::make_device(0), mentions("there is no NVIDIA driver"));
  }
  SECTION("no GPU") {
    const Emulating machine({.gpus = 0});
    CHECK(emulated::find_gpus().why_none == "the driver shows no GPU");
  }
  SECTION("an old driver") {
    const Emulating machine({.driver_version = 12040});
    CHECK_THAT(thrown_by<EnvironmentError>(emulated::find_gpus).what(),
               mentions("the driver has CUDA 12.4, and this build 13.0"));
  }
}

TEST_CASE("the default device is a GPU, or says why it is not") {
  const runtime::FoundGpus gpus = runtime::find_gpus();
  const auto device = make_default_device(1);
  CHECK(device->is_host() == (gpus.count == 0));
  CHECK(gpus.why_none.empty() == (gpus.count > 0));
  CHECK_THAT(device->description(), mentions(gpus.why_none));
}

TEST_CASE("the default GPU is the current one, and a scope restores the caller's", "[no-gpu]") {
  const Emulating machine;
  const auto callers = emulated::make_device(3), other = emulated::make_device(5);
  const DeviceScope outer(*callers);
  CHECK(emulated::make_device(kCurrentGpu)->index() == 3);
  {
    const DeviceScope inner(*other);
    CHECK(emulator::current_device() == 5);
  }
  CHECK(emulator::current_device() == 3);
  CHECK(callers->uuid() != other->uuid());
}

TEST_CASE("a runtime leaves a thread that has chosen no GPU so, and never touches GPU 0",
          "[no-gpu]") {
  const Emulating machine;
  int current = -1;
  std::thread([&] {
    const auto device = emulated::make_device(2);
    {
      Trainer trainer(one_cached_table(), device);
      trainer.step(batch_of({{1, 2}, {3}}));
      trainer->weights_checksum();
    }
    current = emulator::current_device();
  }).join();
  CHECK(current == 0);
  CHECK(emulator::observations().used_gpus == std::set{2});
}

TEST_CASE("a caller's earlier CUDA error and a capturing stream are told from our failures",
          "[no-gpu]") {
  const Emulating machine;
  const auto device = emulated::make_device(0);
  const auto stream = runtime::make_stream(*device);
  Trainer trainer(one_cached_table(), device);
  const HostBatch batch = batch_of({{1, 2}, {3}});
  const auto refusal = [&]() -> std::string {
    return thrown_by<InputError>([&] { trainer->prefetch(batch.view(), stream); }).what();
  };
  void* data = nullptr;
  REQUIRE(emulator::cudaMalloc(&data, 1024 * kGiB) == emulator::cudaErrorMemoryAllocation);
  CHECK_THAT(refusal(), mentions("failed before the runtime was called"));
  trainer.step(batch);

  emulator::set_capturing(stream, true);
  CHECK_THAT(refusal(), mentions("cannot be captured into a CUDA graph"));
  emulator::set_capturing(stream, false);
  trainer.step(batch);
  trainer->synchronize();
  CHECK(trainer->step() == 2);
}

TEST_CASE("each kernel is launched in a range with its operation's name", "[no-gpu]") {
  const Emulating machine({.notes_ranges = true});
  const auto device = emulated::make_device(0);
  {
    const ProfileRange range(*device, "trainer");
    Trainer(one_cached_table(), device).step(batch_of({{1, 2}, {3}}));
  }
  std::set<std::string> names;
  for (const std::string& path : emulator::observations().kernel_ranges) {
    CHECK(path.starts_with("/trainer/"));
    names.insert(path.substr(path.rfind('/') + 1));
  }
  const std::set<std::string> some{"Initialise", "WriteRuns", "Pool", "Update"};
  CHECK(std::ranges::includes(names, some));
}

TEST_CASE("large pinned memory is resident, registered and kept out of forks", "[no-gpu]") {
  const Emulating machine({.numa_node = 0});
  constexpr Bytes kBytes = 130 * kMiB + 1;
  const auto device = emulated::make_device(0);
  {
    const Buffer large(*device, kBytes, MemoryKind::kPinned),
        small(*device, kMiB, MemoryKind::kPinned);
    CHECK(emulator::observations().registered == std::set{large.data()});
    std::vector<unsigned char> resident(kBytes / sysconf(_SC_PAGESIZE) + 1);
    REQUIRE(mincore(large.data(), kBytes, resident.data()) == 0);
    CHECK(std::ranges::count(resident, 0) == 0);
    CHECK_THAT(mapping_line("/proc/self/smaps", large.data(), "VmFlags"), mentions(" dc "));
    // A container may forbid memory policies, and a kernel may have none.
    if (syscall(SYS_get_mempolicy, nullptr, nullptr, 0, nullptr, 0) == 0) {
      CHECK_THAT(mapping_line("/proc/self/numa_maps", large.data(), " "), mentions("prefer:0"));
    }
  }
  CHECK(emulator::observations().registered.empty());
}

TEST_CASE("a GPU that cannot use registered memory gets the driver's own", "[no-gpu]") {
  const Emulating machine({.can_register = false});
  const auto device = emulated::make_device(0);
  const Buffer large(*device, 8 * kMiB, MemoryKind::kPinned);
  CHECK(large.data() != nullptr);
  CHECK(emulator::observations().registered.empty());
}

TEST_CASE("an offloaded table in registered memory trains as on the CPU") {
  const Spec spec = spec_of({small_table("t", 4200, 256)}, 8, OptimizerType::kSgd);
  const Case problem = on_one_rank(spec, ComputeKernel::kFusedUvmCaching, 0.01);
  const Script script = plain_script(spec, 4);
  CHECK(train(problem, script, {gpu_machine()}).weights() == train(problem, script, {}).weights());
}

TEST_CASE("a missing library or symbol is an error with a remedy") {
  using runtime::SharedLibrary;
  const auto error = thrown_by<EnvironmentError>([] {
    SharedLibrary("librowstow-none.so.1", SharedLibrary::Symbols::kPrivate, "install it");
  });
  CHECK_THAT(error.what(), mentions("cannot load librowstow-none.so.1"));
  CHECK(error.hint() == "install it");

  static const SharedLibrary libc("libc.so.6", SharedLibrary::Symbols::kPrivate, "");
  CHECK(ROWSTOW_LOADED(libc, getpid)() == getpid());
  CHECK_THROWS_WITH(libc.find("rowstow_none"), mentions("libc.so.6 has no rowstow_none"));
}
