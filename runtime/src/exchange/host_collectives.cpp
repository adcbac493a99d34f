#include <fmt/format.h>

#include <optional>

#include "rowstow/runtime/collectives.hpp"
#include "rowstow/spec/error.hpp"

namespace rowstow {
namespace {

class HostCollectives final : public Collectives {
 public:
  HostCollectives(std::string name, int rank, int world_size,
                  std::shared_ptr<HostExchange> exchange, Timeout timeout)
      : name_(std::move(name)),
        rank_(rank),
        world_size_(world_size),
        exchange_(std::move(exchange)),
        timeout_(timeout) {}

  std::string name() const override { return name_; }
  int rank() const override { return rank_; }
  int world_size() const override { return world_size_; }
  Timeout timeout() const override { return timeout_; }

  void exchange_async(Device& device, Stream stream, std::span<const Message> sends,
                      std::span<const Message> receives) override {
    check();
    if (sends.empty() && receives.empty()) return;
    if (device.is_host()) return carry(sends, receives);

    const std::span<const Message> staged = stage(device, sends, receives);
    const auto outgoing = staged.first(sends.size()), incoming = staged.last(receives.size());
    for (std::size_t i = 0; i < sends.size(); ++i) {
      device.copy_async(outgoing[i].data, sends[i].data, sends[i].bytes, stream);
    }
    device.finish(stream);
    carry(outgoing, incoming);
    for (std::size_t i = 0; i < receives.size(); ++i) {
      device.copy_async(receives[i].data, incoming[i].data, receives[i].bytes, stream);
    }
    // The next exchange may be on another stream, or free the staging memory.
    device.finish(stream);
  }

  void check() override {
    if (failure_) throw EnvironmentError(*failure_);
  }

  void abort(const std::string& reason) noexcept override {
    if (failure_) return;
    failure_ = reason;
    exchange_->abort();
  }

 private:
  void carry(std::span<const Message> sends, std::span<const Message> receives) {
    try {
      exchange_->exchange(sends, receives, timeout_);
    } catch (const EnvironmentError& error) {
      abort(error.what());
      throw;
    } catch (const std::exception& error) {
      // Only an EnvironmentError tells the runtime that its step cannot go on.
      abort(fmt::format("an exchange over {} failed on rank {}: {}", name_, rank_, error.what()));
      check();
    }
  }

  /// The sends and then the receives, each with a place in pinned memory.
  std::span<const Message> stage(Device& device, std::span<const Message> sends,
                                 std::span<const Message> receives) {
    staged_.assign(sends.begin(), sends.end());
    staged_.insert(staged_.end(), receives.begin(), receives.end());
    Bytes total = 0;
    for (const Message& message : staged_) total += message.bytes;
    if (staging_device_.get() != &device || total > staging_.size()) {
      staging_ = {};
      staging_device_ = device.shared_from_this();
      // With room to spare, since freeing pinned memory waits for the whole GPU.
      staging_ = Buffer(device, total + total / 2, MemoryKind::kPinned);
    }
    auto* next = static_cast<std::byte*>(staging_.data());
    for (Message& message : staged_) {
      message.data = next;
      next += message.bytes;
    }
    return staged_;
  }

  std::string name_;
  int rank_, world_size_;
  std::shared_ptr<HostExchange> exchange_;
  Timeout timeout_;
  std::optional<std::string> failure_;
  std::shared_ptr<Device> staging_device_;
  Buffer staging_;
  std::vector<Message> staged_;
};

}  // namespace

std::shared_ptr<Collectives> make_host_collectives(std::string name, int rank, int world_size,
                                                   std::shared_ptr<HostExchange> exchange,
                                                   Timeout timeout) {
  if (rank < 0 || rank >= world_size) {
    throw InputError(fmt::format("there is no rank {} among {}", rank, world_size));
  }
  if (!exchange) throw InputError("the host exchange is null");
  return std::make_shared<HostCollectives>(std::move(name), rank, world_size, std::move(exchange),
                                           timeout);
}

}  // namespace rowstow
