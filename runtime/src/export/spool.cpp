#include "export/spool.hpp"

#include <fcntl.h>
#include <fmt/format.h>

#include <memory>
#include <sstream>

namespace rowstow::runtime {
namespace {

std::filesystem::path spool_path(const std::filesystem::path& folder, int round, std::size_t rank) {
  return folder / fmt::format("spool-{}-{}", round, rank);
}

}  // namespace

Spool::Spool(const std::filesystem::path& folder, int round, int rank, bool shared)
    : file_(spool_path(folder, round, rank), O_WRONLY | O_CREAT | O_EXCL, kDraftHints),
      shared_(shared) {}

void Spool::begin(ShardId shard, Spooled what, Bytes entry_bytes) {
  end_list();
  entry_bytes_ = entry_bytes;
  index_ += fmt::format("{} {} {} {} {} {} ", shard.table, shard.block, shard.part,
                        static_cast<int>(what), written_ + std::ssize(buffer_), entry_bytes);
}

void Spool::end_list() {
  if (entry_bytes_ > 0) index_ += fmt::format("{}\n", count_);
  count_ = entry_bytes_ = 0;
}

void Spool::add(const void* entries, std::int64_t count) {
  buffer_.append(static_cast<const char*>(entries), count * entry_bytes_);
  count_ += count;
  if (std::ssize(buffer_) >= kMiB) flush();
}

void Spool::flush() {
  file_.write(buffer_.data(), std::ssize(buffer_), written_);
  written_ += std::ssize(buffer_);
  buffer_.clear();
  // Keeps each wait for the disk far below the ranks' time-out.
  if (!shared_ || written_ - synced_ < 256 * kMiB) return;
  file_.sync();
  synced_ = written_;
}

std::string Spool::finish() {
  end_list();
  flush();
  // Only this reports a write that a file server has refused.
  if (shared_ && written_ > synced_) file_.sync();
  return index_;
}

SpoolIndex::SpoolIndex(const std::filesystem::path& folder, int round,
                       const std::vector<std::string>& indices)
    : folder_(folder), round_(round) {
  for (std::size_t rank = 0; rank < indices.size(); ++rank) {
    std::istringstream words(indices[rank]);
    std::array<int, 4> key{};
    for (Place place{rank}; words >> key[0] >> key[1] >> key[2] >> key[3] >> place.start >>
                            place.entry_bytes >> place.count;) {
      places_[key] = place;
    }
  }
}

Piece SpoolIndex::list(ShardId shard, Spooled what) const {
  const auto found = places_.find({shard.table, shard.block, shard.part, static_cast<int>(what)});
  if (found == places_.end()) return {};
  const auto open = [this, place = found->second]() -> PieceReader {
    using std::int64_t;
    return [file = std::make_shared<File>(spool_path(folder_, round_, place.rank), O_RDONLY,
                                          kDraftHints),
            place, first = int64_t{0}, end = int64_t{0},
            buffer = std::vector<std::uint64_t>()](int64_t row) mutable -> const void* {
      const Bytes bytes = place.entry_bytes;
      if (row >= end) {
        first = row;
        end = std::min(place.count, row + std::max<int64_t>(256 * kKiB / bytes, 1));
        buffer.resize(((end - first) * bytes + 7) / 8);
        file->read(buffer.data(), (end - first) * bytes, place.start + first * bytes);
      }
      return reinterpret_cast<const std::byte*>(buffer.data()) + (row - first) * bytes;
    };
  };
  return {{}, {found->second.count, 1}, open};
}

}  // namespace rowstow::runtime
