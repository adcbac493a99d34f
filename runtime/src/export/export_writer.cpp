#include "export/export_writer.hpp"

#include <fcntl.h>
#include <fmt/format.h>

#include <algorithm>
#include <cstring>
#include <nlohmann/json.hpp>

#include "rowstow/runtime/internal/hash.hpp"
#include "rowstow/spec/error.hpp"

namespace rowstow::runtime {

using std::int64_t;

Tick tick_of(const ExportProgress& progress) {
  return [&progress](double done) {
    if (progress && !progress(done)) throw Cancelled();
  };
}

ExportWriter::ExportWriter(const Draft& draft, std::vector<TensorEntry> tensors, ExportInfo info,
                           Tick tick)
    : draft_(draft),
      info_(std::move(info)),
      tick_(std::move(tick)),
      file_(draft.file(), O_RDWR | O_CREAT | O_EXCL, kDraftHints) {
  // The widest elements first, which keeps all aligned.
  std::ranges::sort(tensors, {}, [](const TensorEntry& tensor) {
    return std::pair<Bytes, std::string_view>(-tensor_type_bytes(tensor.type), tensor.name);
  });
  for (TensorEntry& tensor : tensors) {
    tensor.start = end_;
    if (__builtin_add_overflow(end_, tensor.rows() * tensor.row_bytes, &end_)) {
      throw InputError("the tables are too large for one file");
    }
    checksums_[tensor.name] = 0;
    if (tensor.name != "__metadata__" && tensors_.emplace(tensor.name, tensor).second) continue;
    throw InputError(fmt::format("the name {} would stand twice in the export", tensor.name),
                     "rename that table, or export it on its own with `rowstow export --table`");
  }
  // Checksums and ids have a fixed length, so the header's is known before them.
  header_bytes_ = std::ssize(header(info_.id.empty() ? checksum_text(0) : info_.id));
  if (header_bytes_ > kMaxHeaderBytes) {
    throw InputError("the tables are too many for one safetensors file",
                     "export some at a time, with `rowstow export --table`");
  }
  draft.check_room(end_);
  for (auto& [name, tensor] : tensors_) tensor.start += header_bytes_;
  end_ += header_bytes_;
}

std::string ExportWriter::header(const std::string& id) const {
  nlohmann::json document;
  nlohmann::json& metadata =
      document["__metadata__"] = {{"format", "pt"},
                                  {kExportVersionKey, kExportVersion},
                                  {kExportStepKey, std::to_string(info_.step)},
                                  {kExportIdKey, id}};
  if (!info_.base.empty()) metadata[kExportBaseKey] = info_.base;
  for (const auto& [name, tensor] : tensors_) {
    const Bytes begin = tensor.start - header_bytes_;
    document[name] = {{"dtype", tensor.type},
                      {"shape", tensor.shape},
                      {"data_offsets", {begin, begin + tensor.rows() * tensor.row_bytes}}};
    metadata[kExportChecksumKey + name] = checksum_text(checksums_.at(name));
  }
  return framed_header(document.dump());
}

void ExportWriter::write(const void* data, Bytes bytes, Bytes offset, double share) {
  file_.write(data, bytes, offset);
  done_ += share * static_cast<double>(bytes);
  // Keeps each wait for the disk far below the ranks' time-out.
  if ((unsynced_ += bytes) >= 256 * kMiB) {
    file_.sync();
    unsynced_ = 0;
  }
  tick();
}

ExportInfo ExportWriter::finish() {
  const std::string text = header(info_.id.empty() ? checksum_text(hash_of(header(""))) : info_.id);
  file_.write(text.data(), header_bytes_, 0);
  file_.truncate(end_);
  file_.sync();
  ExportInfo info = read_export_info(draft_.file());
  tick_(1);
  draft_.commit();
  return info;
}

TensorWriter::TensorWriter(ExportWriter& file, const std::string& name, double share)
    : file_(file),
      tensor_(file.tensor(name)),
      share_(share),
      checksum_(tensor_),
      buffer_(std::min(tensor_.rows(), std::max<int64_t>(kMiB / tensor_.row_bytes, 1)) *
              tensor_.row_bytes) {}

std::byte* TensorWriter::next() {
  if (written_ + waiting_ == tensor_.rows()) {
    throw InputError(
        fmt::format("the source of tensor {} changed while it was read", tensor_.name));
  }
  if (waiting_ * tensor_.row_bytes == std::ssize(buffer_)) flush();
  return &buffer_[waiting_++ * tensor_.row_bytes];
}

void TensorWriter::add(const void* row) { std::memcpy(next(), row, tensor_.row_bytes); }

void TensorWriter::flush() {
  checksum_.add(written_, waiting_, buffer_.data());
  file_.write(buffer_.data(), waiting_ * tensor_.row_bytes,
              tensor_.start + written_ * tensor_.row_bytes, share_);
  written_ += waiting_;
  waiting_ = 0;
}

void TensorWriter::finish() {
  flush();
  if (written_ != tensor_.rows()) {
    throw InputError(
        fmt::format("the source of tensor {} changed while it was read", tensor_.name));
  }
  file_.checksums_[tensor_.name] = checksum_.sum();
}

Scatter::Scatter(ExportWriter& file, const std::string& name, Bytes memory)
    : file_(file),
      tensor_(file.tensor(name)),
      window_rows_(std::clamp<int64_t>(memory / tensor_.row_bytes, 1, int64_t{1} << 32)) {
  if (tensor_.rows() <= window_rows_) {
    rows_.resize(tensor_.rows() * tensor_.row_bytes);
    return;
  }
  windows_.resize((tensor_.rows() + window_rows_ - 1) / window_rows_);
  // More than this for each window would only miss the processor's caches.
  const Bytes each = std::min(memory / std::ssize(windows_), kMiB);
  most_waiting_ = std::max<int64_t>(each / (tensor_.row_bytes + 4), 1);
  indices_.resize(windows_.size() * most_waiting_);
  rows_.resize(indices_.size() * tensor_.row_bytes);
}

std::byte* Scatter::place(int64_t row) {
  if (windows_.empty()) return &rows_[row * tensor_.row_bytes];
  const int64_t window = row / window_rows_;
  if (windows_[window].waiting == most_waiting_) flush(window);
  const int64_t at = window * most_waiting_ + windows_[window].waiting++;
  indices_[at] = static_cast<std::uint32_t>(row - window * window_rows_);
  return &rows_[at * tensor_.row_bytes];
}

void Scatter::flush(int64_t window) {
  auto& [written, waiting] = windows_[window];
  const int64_t from = window * most_waiting_;
  const int64_t to = window * window_rows_ + written;
  file_.write(&rows_[from * tensor_.row_bytes], waiting * tensor_.row_bytes,
              tensor_.start + to * tensor_.row_bytes, 0.5);
  file_.write(&indices_[from], waiting * 4, file_.end_ + to * 4, 0);
  written += waiting;
  waiting = 0;
}

void Scatter::gather(int64_t first, int64_t rows) {
  const Bytes bytes = tensor_.row_bytes;
  const int64_t most = std::min(std::max<int64_t>(kMiB / (bytes + 4), 1), rows);
  std::vector<std::byte> arrived(most * bytes);
  indices_.resize(most);
  for (int64_t done = 0; done < rows; done += most) {
    const int64_t count = std::min(most, rows - done);
    file_.file_.read(arrived.data(), count * bytes, tensor_.start + (first + done) * bytes);
    file_.file_.read(indices_.data(), count * 4, file_.end_ + (first + done) * 4);
    for (int64_t i = 0; i < count; ++i) {
      std::memcpy(&rows_.at(indices_[i] * bytes), &arrived[i * bytes], bytes);
    }
  }
}

void Scatter::finish() {
  for (int64_t window = 0; window < std::ssize(windows_); ++window) flush(window);
  if (!windows_.empty()) {
    // Freed first, so that the two passes' buffers never add up.
    rows_ = std::vector<std::byte>();
    indices_ = std::vector<std::uint32_t>();
    rows_.resize(window_rows_ * tensor_.row_bytes);
  }
  TensorWriter writer(file_, tensor_.name, windows_.empty() ? 1 : 0.5);
  for (int64_t first = 0; first < tensor_.rows(); first += window_rows_) {
    const int64_t rows = std::min(window_rows_, tensor_.rows() - first);
    if (!windows_.empty()) gather(first, rows);
    for (int64_t i = 0; i < rows; ++i) writer.add(&rows_[i * tensor_.row_bytes]);
  }
  writer.finish();
}

}  // namespace rowstow::runtime
