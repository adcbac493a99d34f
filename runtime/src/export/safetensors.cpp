#include "rowstow/runtime/internal/safetensors.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cstring>
#include <nlohmann/json.hpp>

#include "rowstow/runtime/internal/hash.hpp"
#include "rowstow/spec/error.hpp"

namespace rowstow::runtime {
namespace {

using std::int64_t;

/// Empty unless the member is a list of counts.
std::optional<std::vector<int64_t>> counts_under(const nlohmann::json& entry, const char* key) {
  const auto member = entry.find(key);
  if (member == entry.end() || !member->is_array()) return std::nullopt;
  std::vector<int64_t> counts;
  for (const nlohmann::json& count : *member) {
    if (!count.is_number_unsigned() || count.get<std::uint64_t>() >> 62 != 0) return std::nullopt;
    counts.push_back(count.get<int64_t>());
  }
  return counts;
}

/// Sets the bytes of its rows. Returns whether its type and shape take `bytes` in all.
bool measure_tensor(TensorEntry& tensor, Bytes bytes) {
  tensor.row_bytes = tensor_type_bytes(tensor.type);
  if (tensor.row_bytes == 0) return true;
  for (std::size_t axis = 1; axis < tensor.shape.size(); ++axis) {
    if (__builtin_mul_overflow(tensor.row_bytes, tensor.shape[axis], &tensor.row_bytes)) {
      return false;
    }
  }
  Bytes needed = 0;
  return !__builtin_mul_overflow(tensor.row_bytes, tensor.rows(), &needed) && needed == bytes;
}

}  // namespace

std::string TensorEntry::described() const {
  return fmt::format("{} [{}]", type, fmt::join(shape, ", "));
}

Bytes tensor_type_bytes(std::string_view type) {
  static const std::map<std::string_view, Bytes> kBytes{
      {"BOOL", 1}, {"U8", 1},  {"I8", 1},  {"U16", 2}, {"I16", 2}, {"F16", 2}, {"BF16", 2},
      {"U32", 4},  {"I32", 4}, {"F32", 4}, {"U64", 8}, {"I64", 8}, {"F64", 8}};
  const auto found = kBytes.find(type);
  return found == kBytes.end() ? 0 : found->second;
}

SafetensorsFile::SafetensorsFile(const std::filesystem::path& path)
    : path_(path),
      file_(path, O_RDONLY | O_NONBLOCK, {.reading = "check the name, or copy the file again"}),
      size_(file_.size()) {
  if (std::error_code ignored; !is_regular_file(path, ignored)) {
    refuse("is not a regular file", "name a safetensors file");
  }
  const std::string header = read_header();
  header_hash_ = hash_of(header);
  read_entries(header);
}

std::string SafetensorsFile::read_header() {
  constexpr Bytes kStart = 9;
  std::string start(std::min(size_, kStart), '\0');
  file_.read(start.data(), std::ssize(start), 0);
  if (size_ < kStart) refuse_as_damaged("the file is truncated");
  std::uint64_t length = 0;
  std::memcpy(&length, start.data(), sizeof length);
  if (start.back() != '{' || length > kMaxHeaderBytes) {
    refuse("is not a safetensors file",
           "name a checkpoint's folder, or a file from safetensors.torch.save_file; one from "
           "torch.save must be saved again that way");
  }
  const auto bytes = static_cast<Bytes>(length);
  if (bytes > size_ - 8) refuse_as_damaged("the file is truncated");
  std::string header(bytes, '\0');
  file_.read(header.data(), bytes, 8);
  return header;
}

void SafetensorsFile::read_entries(const std::string& header) {
  const auto document = nlohmann::json::parse(header, nullptr, /*allow_exceptions=*/false);
  if (!document.is_object()) refuse_as_damaged("the header is damaged: it is not a JSON object");
  const Bytes data = 8 + std::ssize(header);
  std::vector<std::pair<Bytes, Bytes>> ranges;
  for (const auto& [name, entry] : document.get_ref<const nlohmann::json::object_t&>()) {
    if (name == "__metadata__") {
      if (!entry.is_object()) continue;
      for (const auto& [key, value] : entry.get_ref<const nlohmann::json::object_t&>()) {
        if (value.is_string()) metadata_[key] = value.get<std::string>();
      }
      continue;
    }
    const auto type = entry.find("dtype");
    const auto shape = counts_under(entry, "shape");
    const auto range = counts_under(entry, "data_offsets");
    if (type == entry.end() || !type->is_string() || !shape || !range || range->size() != 2 ||
        range->front() > range->back()) {
      refuse_as_damaged(fmt::format("the header's entry for tensor {} is damaged", name));
    }
    TensorEntry tensor{name, type->get<std::string>(), *shape, data + range->front()};
    if (const Bytes bytes = range->back() - range->front(); !measure_tensor(tensor, bytes)) {
      refuse_as_damaged(
          fmt::format("tensor {} is {}, but has {} bytes", name, tensor.described(), bytes));
    }
    ranges.emplace_back(range->front(), range->back());
    tensors_.emplace(name, std::move(tensor));
  }

  std::ranges::sort(ranges);
  Bytes filled = 0;
  for (const auto& [begin, end] : ranges) {
    if (begin != filled) refuse_as_damaged("the header is damaged: tensors overlap or leave a gap");
    filled = end;
  }
  if (data + filled == size_) return;
  refuse_as_damaged(fmt::format("the file is {}: it has {} bytes, and its header describes {}",
                                size_ < data + filled ? "truncated" : "too long", size_,
                                data + filled));
}

const TensorEntry* SafetensorsFile::find(const std::string& name) const {
  const auto found = tensors_.find(name);
  return found == tensors_.end() ? nullptr : &found->second;
}

void SafetensorsFile::read(const TensorEntry& tensor, int64_t first_row, int64_t rows,
                           void* to) const {
  file_.read(to, rows * tensor.row_bytes, tensor.start + first_row * tensor.row_bytes);
}

void SafetensorsFile::refuse(const std::string& problem, const std::string& hint) const {
  throw InputError(fmt::format("{}: {}", path_.string(), problem), hint);
}

const std::byte* TensorRows::operator[](int64_t row) {
  const Bytes bytes = tensor_->row_bytes;
  if (row < first_ || row >= end_) {
    const int64_t count = std::clamp<int64_t>(64 * kKiB / bytes, 1, tensor_->rows() - row);
    buffer_.resize((count * bytes + 7) / 8);
    first_ = end_ = row;
    file_->read(*tensor_, row, count, buffer_.data());
    end_ += count;
  }
  return reinterpret_cast<const std::byte*>(buffer_.data()) + (row - first_) * bytes;
}

int64_t TensorRows::integer(int64_t row) {
  const auto as = [&](auto value) -> int64_t {
    std::memcpy(&value, (*this)[row], sizeof value);
    return value;
  };
  return tensor_->row_bytes == 4 ? as(std::int32_t{}) : as(int64_t{});
}

}  // namespace rowstow::runtime
