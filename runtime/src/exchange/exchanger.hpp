#pragma once

#include <string>
#include <vector>

#include "memory/arena.hpp"
#include "rowstow/runtime/collectives.hpp"
#include "rowstow/runtime/internal/handles.hpp"

namespace rowstow::runtime {

/// Collects messages and exchanges them, all on one stream so that every rank has one order. It
/// also does all of the host's waiting, which must notice a rank that has failed.
class Exchanger {
 public:
  /// `collectives` is null for a lone rank, which exchanges on the caller's stream.
  Exchanger(Device& device, Collectives* collectives, Arena& arena, int host_size = 1);
  Exchanger(const Exchanger&) = delete;
  Exchanger& operator=(const Exchanger&) = delete;
  /// Waits for its stream. After a failure, abort the collectives first.
  ~Exchanger();

  /// So that listing up to this many messages each way does not allocate.
  void reserve(std::size_t messages);

  /// Orders the exchange stream after `stream`, and returns it.
  Stream enter(Stream stream);
  /// Orders `stream` after the exchange stream.
  void leave(Stream stream);

  /// Empty messages are dropped, and those to this rank become copies.
  void send(int peer, const void* data, Bytes bytes);
  void receive(int peer, void* data, Bytes bytes);
  void list(int peer, bool outgoing, void* data, Bytes bytes) {
    outgoing ? send(peer, data, bytes) : receive(peer, data, bytes);
  }
  /// Lists this rank's share of an array to every other rank, and theirs from them.
  void list_all_gather(void* array, Bytes share);
  /// Exchanges what was listed, on the stream that `enter` returned.
  void flush(Stream entered);
  /// All three.
  void exchange(Stream stream);

  /// Waits. Throws EnvironmentError if the ranks time out.
  std::vector<std::string> all_gather(const std::string& bytes);
  std::vector<std::int64_t> max_over_ranks(std::vector<std::int64_t> values);
  void await(Event event);
  void finish(Stream stream);
  /// Waits for the exchange stream.
  void finish();
  void check();

  Bytes bytes_sent() const { return bytes_sent_; }
  Bytes bytes_sent_across_hosts() const { return bytes_sent_across_hosts_; }

 private:
  /// Every rank's chunk of this size, in `host_chunks_`.
  void gather_chunk(const void* data, Bytes bytes);

  Device& device_;
  Collectives* collectives_;
  int rank_, world_size_, host_size_;
  OwnedStream stream_;
  OwnedEvent entered_, left_, finished_;
  std::vector<Message> sends_, receives_, own_sends_, own_receives_;
  /// A chunk for each rank; on the host, one more to send from.
  std::byte *device_chunks_ = nullptr, *host_chunks_ = nullptr;
  Bytes bytes_sent_ = 0, bytes_sent_across_hosts_ = 0;
};

}  // namespace rowstow::runtime
