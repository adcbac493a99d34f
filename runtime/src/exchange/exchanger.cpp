#include "exchange/exchanger.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cstring>
#include <thread>

#include "rowstow/spec/error.hpp"

namespace rowstow::runtime {

Exchanger::Exchanger(Device& device, Collectives* collectives, Arena& arena, int host_size)
    : device_(device),
      collectives_(collectives),
      rank_(collectives != nullptr ? collectives->rank() : 0),
      world_size_(collectives != nullptr ? collectives->world_size() : 1),
      host_size_(host_size),
      finished_(make_event(device, "stream finished")) {
  if (world_size_ == 1) return;
  stream_ = make_stream(device, StreamPriority::kUrgent);
  entered_ = make_event(device, "messages ready");
  left_ = make_event(device, "messages arrived");
  const Bytes chunks = (world_size_ + 1) * kGatherChunkBytes;
  device_chunks_ = arena.on_device<std::byte>(&TierBytes::exchange, chunks);
  host_chunks_ = arena.on_host<std::byte>(&TierBytes::workspace, chunks);
}

Exchanger::~Exchanger() {
  try {
    if (world_size_ > 1) device_.finish(stream_);
  } catch (const Error&) {
    // The device has failed, and runs nothing more.
  }
}

void Exchanger::reserve(std::size_t messages) {
  for (auto* list : {&sends_, &receives_, &own_sends_, &own_receives_}) list->reserve(messages);
}

Stream Exchanger::enter(Stream stream) {
  if (world_size_ == 1) return stream;
  device_.record(entered_, stream);
  device_.wait(stream_, entered_);
  return stream_;
}

void Exchanger::leave(Stream stream) {
  if (world_size_ == 1) return;
  device_.record(left_, stream_);
  device_.wait(stream, left_);
}

void Exchanger::send(int peer, const void* data, Bytes bytes) {
  if (bytes == 0) return;
  (peer == rank_ ? own_sends_ : sends_).push_back({peer, const_cast<void*>(data), bytes});
  if (peer != rank_) bytes_sent_ += bytes;
  if (peer / host_size_ != rank_ / host_size_) bytes_sent_across_hosts_ += bytes;
}

void Exchanger::receive(int peer, void* data, Bytes bytes) {
  if (bytes > 0) (peer == rank_ ? own_receives_ : receives_).push_back({peer, data, bytes});
}

void Exchanger::list_all_gather(void* array, Bytes share) {
  auto* const shares = static_cast<std::byte*>(array);
  for (int peer = 0; peer < world_size_; ++peer) {
    if (peer == rank_) continue;
    send(peer, shares + rank_ * share, share);
    receive(peer, shares + peer * share, share);
  }
}

void Exchanger::flush(Stream entered) {
  for (std::size_t i = 0; i < own_sends_.size(); ++i) {
    device_.copy_async(own_receives_.at(i).data, own_sends_[i].data, own_sends_[i].bytes, entered);
  }
  if (world_size_ > 1) collectives_->exchange_async(device_, entered, sends_, receives_);
  for (auto* list : {&sends_, &receives_, &own_sends_, &own_receives_}) list->clear();
}

void Exchanger::exchange(Stream stream) {
  flush(enter(stream));
  leave(stream);
}

void Exchanger::gather_chunk(const void* data, Bytes bytes) {
  std::byte* outgoing = host_chunks_ + world_size_ * kGatherChunkBytes;
  std::memcpy(outgoing, data, bytes);
  std::byte* own = device_chunks_ + rank_ * bytes;
  device_.copy_async(own, outgoing, bytes, stream_);
  for (int peer = 0; peer < world_size_; ++peer) {
    if (peer == rank_) continue;
    sends_.push_back({peer, own, bytes});
    receives_.push_back({peer, device_chunks_ + peer * bytes, bytes});
  }
  flush(stream_);
  device_.copy_async(host_chunks_, device_chunks_, world_size_ * bytes, stream_);
  finish(stream_);
}

std::vector<std::string> Exchanger::all_gather(const std::string& bytes) {
  if (world_size_ == 1) return {bytes};
  // The size brings the first bytes along, so that a short message takes one round.
  struct Head {
    Bytes size;
    char first[56];
  } own{std::ssize(bytes), {}};
  constexpr Bytes kFirst = sizeof own.first;
  bytes.copy(own.first, kFirst);
  gather_chunk(&own, sizeof own);
  std::vector<Bytes> sizes(world_size_);
  std::vector<std::string> all(world_size_);
  for (int rank = 0; rank < world_size_; ++rank) {
    Head head{};
    std::memcpy(&head, host_chunks_ + rank * sizeof head, sizeof head);
    sizes[rank] = head.size;
    all[rank].assign(head.first, std::min(head.size, kFirst));
  }

  const Bytes longest = std::ranges::max(sizes);
  std::string padded = bytes;
  padded.resize(longest);
  for (Bytes done = kFirst; done < longest; done += kGatherChunkBytes) {
    const Bytes chunk = std::min(kGatherChunkBytes, longest - done);
    gather_chunk(padded.data() + done, chunk);
    for (int rank = 0; rank < world_size_; ++rank) {
      all[rank].append(reinterpret_cast<const char*>(host_chunks_) + rank * chunk,
                       std::clamp<Bytes>(sizes[rank] - done, 0, chunk));
    }
  }
  return all;
}

std::vector<std::int64_t> Exchanger::max_over_ranks(std::vector<std::int64_t> values) {
  std::vector<std::int64_t> theirs(values.size());
  for (const std::string& bytes :
       all_gather({reinterpret_cast<const char*>(values.data()), 8 * values.size()})) {
    std::memcpy(theirs.data(), bytes.data(), bytes.size());
    std::ranges::transform(values, theirs, values.begin(), std::ranges::max);
  }
  return values;
}

void Exchanger::await(Event event) {
  if (world_size_ == 1) return device_.synchronize(event);
  // A blocking wait could never be ended, so poll: eagerly at first, since most waits are short.
  const auto start = std::chrono::steady_clock::now();
  while (!device_.is_complete(event)) {
    collectives_->check();
    const Timeout waited = std::chrono::steady_clock::now() - start;
    if (waited > collectives_->timeout()) {
      const std::string reason = fmt::format("rank {} waited {:g} s for the other ranks", rank_,
                                             collectives_->timeout().count());
      collectives_->abort(reason);
      throw EnvironmentError(reason, "a rank has died or hangs; look at each rank's output");
    }
    if (waited < std::chrono::milliseconds(20)) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(std::chrono::microseconds(100));
    }
  }
  // What arrived is worthless if the exchange ended by failing.
  collectives_->check();
}

void Exchanger::finish(Stream stream) {
  device_.record(finished_, stream);
  await(finished_);
}

void Exchanger::finish() {
  if (world_size_ > 1) finish(stream_);
}

void Exchanger::check() {
  if (world_size_ > 1) collectives_->check();
}

}  // namespace rowstow::runtime
