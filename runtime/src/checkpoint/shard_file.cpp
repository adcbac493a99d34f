#include "rowstow/runtime/internal/shard_file.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <nlohmann/json.hpp>
#include <system_error>

#include "rowstow/runtime/internal/hash.hpp"
#include "rowstow/spec/error.hpp"
#include "rowstow/spec/layout.hpp"

namespace rowstow::runtime {
namespace {

static_assert(std::endian::native == std::endian::little, "safetensors is little-endian");

constexpr int kEnd = std::tuple_size_v<Tensors>;

std::string last_error() { return std::generic_category().message(errno); }

std::string header_of(const Tensors& tensors, const SavedShard& shard,
                      const ShardFileShape& shape) {
  nlohmann::ordered_json header{{"__metadata__",
                                 {{"format", "pt"},
                                  {"first_row", std::to_string(shard.offset.rows)},
                                  {"first_column", std::to_string(shard.offset.columns)}}}};
  const auto add = [&](const Tensor& tensor, std::int64_t rows, Bytes begin, Bytes end) {
    if (begin == end) return;
    const auto extent = tensor.columns > 0 ? std::vector{rows, tensor.columns} : std::vector{rows};
    header[tensor.name] = {
        {"dtype", tensor.type}, {"shape", extent}, {"data_offsets", {begin, end}}};
  };
  add({"checksums", "I64"}, shape.blocks(), 0, shape.start(0));
  for (int i = 0; i < kEnd; ++i)
    add(tensors[i], shard.size.rows, shape.start(i), shape.start(i + 1));
  return framed_header(header.dump());
}

std::uint64_t checksum_of(const std::string& header, const std::vector<std::uint64_t>& blocks) {
  return hash_of(blocks.data(), blocks.size() * 8, hash_of(header));
}

}  // namespace

std::string framed_header(std::string json) {
  json.resize((json.size() + 7) / 8 * 8, ' ');
  const std::uint64_t length = json.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof length) + json;
}

Tensors row_tensors(const SavedTable& table, const SavedShard& shard) {
  constexpr std::array kTypeNames{"F32", "F16", "BF16"};
  static_assert(kTypeNames.size() == names_of(DataType{}).size());
  const std::int64_t columns = shard.size.columns;
  const std::int64_t state = state_floats(table.optimizer, columns);
  return {{{"ids", "I64", table.row_order == RowOrder::kIdentity ? 0 : 8},
           {"optimizer_state", "F32", 4 * state, state},
           {"weights", kTypeNames[static_cast<std::size_t>(table.data_type)],
            columns * size_of(table.data_type), columns}}};
}

ShardFileShape::ShardFileShape(const Tensors& tensors, const SavedShard& shard)
    : rows_(shard.size.rows),
      rows_per_block_(shard.rows_per_block),
      row_bytes_{tensors[0].row_bytes, tensors[1].row_bytes, tensors[2].row_bytes} {}

std::int64_t ShardFileShape::rows_in(std::int64_t block) const {
  return std::min(rows_per_block_, rows_ - first_row(block));
}

Bytes ShardFileShape::start(int tensor) const {
  Bytes offset = 8 * blocks();
  for (int earlier = 0; earlier < tensor; ++earlier) offset += rows_ * row_bytes_[earlier];
  return offset;
}

std::uint64_t ShardFileShape::checksum(std::int64_t block, const Block& bytes) const {
  std::uint64_t hash = 0;
  for (int tensor = 0; tensor < kEnd; ++tensor) {
    const Bytes size = rows_in(block) * row_bytes_[tensor];
    if (size > 0) hash = hash_of(bytes[tensor], size, hash);
  }
  return hash;
}

File::File(std::filesystem::path path, int flags, FileHints hints)
    : path_(std::move(path)),
      hints_(hints),
      descriptor_(::open(path_.c_str(), flags | O_CLOEXEC, 0666)) {
  if (descriptor_ >= 0) return;
  if ((flags & (O_CREAT | O_DIRECTORY)) != 0) fail_to_write();
  refuse("cannot read: " + last_error());
}

File::~File() { ::close(descriptor_); }

void File::write(const void* data, Bytes bytes, Bytes offset) {
  for (Bytes done = 0; done < bytes;) {
    const ssize_t count =
        ::pwrite(descriptor_, static_cast<const char*>(data) + done, bytes - done, offset + done);
    if (count < 0 && errno != EINTR) fail_to_write();
    done += std::max<ssize_t>(count, 0);
  }
}

void File::read(void* data, Bytes bytes, Bytes offset) {
  for (Bytes done = 0; done < bytes;) {
    const ssize_t count =
        ::pread(descriptor_, static_cast<char*>(data) + done, bytes - done, offset + done);
    if (count == 0) refuse("the file is truncated");
    if (count < 0 && errno != EINTR) refuse("cannot read: " + last_error());
    done += std::max<ssize_t>(count, 0);
  }
}

void File::truncate(Bytes size) {
  if (::ftruncate(descriptor_, size) != 0) fail_to_write();
}

void File::sync() {
  // Some file systems cannot sync a folder, and say so with EINVAL.
  if (::fsync(descriptor_) != 0 && errno != EINVAL) fail_to_write();
}

Bytes File::size() const {
  struct stat status {};
  if (::fstat(descriptor_, &status) != 0) refuse("cannot read: " + last_error());
  return status.st_size;
}

void File::refuse(const std::string& problem) const {
  throw InputError(fmt::format("{}: {}", path_.string(), problem), hints_.reading);
}

void File::fail_to_write() const {
  throw EnvironmentError(fmt::format("{}: cannot write: {}", path_.string(), last_error()),
                         hints_.writing);
}

ShardWriter::ShardWriter(const std::filesystem::path& folder, const Tensors& tensors,
                         SavedShard& shard)
    : shard_(shard),
      shape_(tensors, shard),
      header_(header_of(tensors, shard, shape_)),
      checksums_(shape_.blocks()),
      file_(folder / shard.file, O_WRONLY | O_CREAT | O_EXCL) {
  shard.header_bytes = std::ssize(header_);
}

void ShardWriter::write(std::int64_t block, const Block& bytes) {
  checksums_[block] = shape_.checksum(block, bytes);
  for (int tensor = 0; tensor < kEnd; ++tensor) {
    const Bytes row = shape_.row_bytes(tensor);
    file_.write(bytes[tensor], shape_.rows_in(block) * row,
                shard_.header_bytes + shape_.start(tensor) + shape_.first_row(block) * row);
    unsynced_ += shape_.rows_in(block) * row;
  }
  // Keeps the dirty page cache small, and each wait for the disk far below the ranks' time-out.
  if (unsynced_ < 256 * kMiB) return;
  file_.sync();
  unsynced_ = 0;
}

void ShardWriter::finish() {
  file_.write(header_.data(), shard_.header_bytes, 0);
  file_.write(checksums_.data(), shape_.start(0), shard_.header_bytes);
  file_.sync();
  shard_.checksum = checksum_of(header_, checksums_);
}

ShardReader::ShardReader(const std::filesystem::path& folder, const Tensors& tensors,
                         const SavedShard& shard)
    : shape_(tensors, shard),
      header_bytes_(shard.header_bytes),
      file_(folder / shard.file, O_RDONLY | O_NONBLOCK) {
  const Bytes expected = header_bytes_ + shape_.start(kEnd);
  if (const Bytes size = file_.size(); size != expected) {
    file_.refuse(fmt::format("the file is {}: it has {} bytes, and was saved with {}",
                             size < expected ? "truncated" : "too long", size, expected));
  }
  std::string header(header_bytes_, '\0');
  checksums_.resize(shape_.blocks());
  file_.read(header.data(), header_bytes_, 0);
  file_.read(checksums_.data(), shape_.start(0), header_bytes_);
  if (checksum_of(header, checksums_) != shard.checksum) {
    file_.refuse("the header's checksum does not match: the file was altered or replaced");
  }
}

Block ShardReader::read(std::int64_t block) {
  Block bytes{};
  for (int tensor = 0; tensor < kEnd; ++tensor) {
    const Bytes row = shape_.row_bytes(tensor);
    const Bytes size = shape_.rows_in(block) * row;
    buffers_[tensor].resize((size + 7) / 8);
    file_.read(buffers_[tensor].data(), size,
               header_bytes_ + shape_.start(tensor) + shape_.first_row(block) * row);
    bytes[tensor] = buffers_[tensor].data();
  }
  if (shape_.checksum(block, bytes) != checksums_[block]) {
    file_.refuse(fmt::format("the checksum of rows {} to {} does not match: the file was altered",
                             shape_.first_row(block),
                             shape_.first_row(block) + shape_.rows_in(block) - 1));
  }
  return bytes;
}

}  // namespace rowstow::runtime
