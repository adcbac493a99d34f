#include <fmt/format.h>

#include <deque>

#include "export/export_writer.hpp"

namespace rowstow {
namespace runtime {
namespace {

using std::int64_t;
using Deltas = std::deque<SafetensorsFile>;

/// A tensor of the base, with what the deltas put over it. It takes memory for each changed row.
class Overlay {
 public:
  /// Without `keys`, the tensor's rows are numbered.
  Overlay(const SafetensorsFile& base, const TensorEntry& tensor, const TensorEntry* keys)
      : base_(base), tensor_(tensor), keys_(keys) {
    if (keys != nullptr && keys->rows() != tensor.rows()) misfit(base, keys->name);
  }

  void put(const SafetensorsFile& delta, const std::string& list, const std::string& rows) {
    const TensorEntry& keys = list_in(delta, list);
    const TensorEntry* values = delta.find(rows);
    if (values == nullptr || values->type != tensor_.type || values->rows() != keys.rows() ||
        values->row_bytes != tensor_.row_bytes) {
      misfit(delta, rows);
    }
    sources_.emplace_back(delta, *values);
    TensorRows listed(delta, keys);
    for (int64_t i = 0; i < keys.rows(); ++i) {
      const int64_t key = listed.integer(i);
      if (keys_ == nullptr && (key < 0 || key >= tensor_.rows())) misfit(delta, list);
      changes_[key] = {&sources_.back(), i};
    }
  }

  void evict(const SafetensorsFile& delta, const std::string& list) {
    const TensorEntry& keys = list_in(delta, list);
    TensorRows listed(delta, keys);
    for (int64_t i = 0; i < keys.rows(); ++i) changes_[listed.integer(i)] = {nullptr, 0};
  }

  void describe(std::vector<TensorEntry>& tensors) {
    int64_t rows = keys_ == nullptr ? tensor_.rows() : 0;
    if (keys_ != nullptr) merge([&](int64_t, TensorRows&, int64_t) { ++rows; });
    tensors.emplace_back(tensor_).shape[0] = rows;
    if (keys_ != nullptr) tensors.push_back({keys_->name, "I64", {rows}, 0, 8});
  }

  void write(ExportWriter& file) {
    TensorWriter rows(file, tensor_.name);
    std::optional<TensorWriter> keys;
    if (keys_ != nullptr) keys.emplace(file, keys_->name);
    merge([&](int64_t key, TensorRows& source, int64_t row) {
      rows.add(source[row]);
      if (keys) keys->add_integer(key);
    });
    rows.finish();
    if (keys) keys->finish();
  }

 private:
  struct Change {
    /// Null if the key is evicted.
    TensorRows* source;
    int64_t row;
  };

  [[noreturn]] static void misfit(const SafetensorsFile& file, const std::string& name) {
    file.refuse_as_damaged(fmt::format("tensor {} is missing, or does not fit its table", name));
  }
  static const TensorEntry& list_in(const SafetensorsFile& file, const std::string& name) {
    const TensorEntry* list = find_list(file, name);
    if (list == nullptr) misfit(file, name);
    return *list;
  }

  /// Visits the result's rows, by rising key.
  template <class Visit>
  void merge(Visit visit) {
    TensorRows old_rows(base_, tensor_), old_keys(base_, keys_ != nullptr ? *keys_ : tensor_);
    auto change = changes_.begin();
    const auto take_change = [&] {
      if (change->second.source != nullptr) {
        visit(change->first, *change->second.source, change->second.row);
      }
      ++change;
    };
    for (int64_t row = 0, last = 0; row < tensor_.rows(); ++row) {
      const int64_t key = keys_ != nullptr ? old_keys.integer(row) : row;
      if (row > 0 && key <= last) misfit(base_, keys_->name);
      last = key;
      while (change != changes_.end() && change->first < key) take_change();
      change != changes_.end() && change->first == key ? take_change() : visit(key, old_rows, row);
    }
    while (change != changes_.end()) take_change();
  }

  const SafetensorsFile& base_;
  const TensorEntry& tensor_;
  const TensorEntry* keys_;
  std::deque<TensorRows> sources_;
  std::map<int64_t, Change> changes_;
};

/// Visits the rows of each table, and the map of each pruned one.
template <class Visit>
void for_overlays(const SafetensorsFile& base, const Deltas& deltas, Visit visit) {
  for (const auto& [name, tensor] : base.tensors()) {
    if (!weight_columns(tensor)) continue;
    const TensorEntry* keys = find_list(base, name + kKeysSuffix);
    Overlay rows(base, tensor, keys);
    for (const SafetensorsFile& delta : deltas) {
      if (keys != nullptr) rows.evict(delta, name + kEvictedSuffix);
      rows.put(delta, name + kChangedSuffix, name + kRowsSuffix);
    }
    visit(rows);
    if (const TensorEntry* old_map = find_list(base, name + kMapSuffix)) {
      Overlay map(base, *old_map, nullptr);
      for (const SafetensorsFile& delta : deltas) {
        map.put(delta, name + kRemappedSuffix, name + kMapSuffix);
      }
      visit(map);
    }
  }
}

}  // namespace
}  // namespace runtime

ExportInfo apply_deltas(const std::filesystem::path& base,
                        const std::vector<std::filesystem::path>& deltas,
                        const std::filesystem::path& file, const ExportProgress& progress) {
  using namespace runtime;
  const SafetensorsFile full(base);
  ExportInfo last = export_info_of(full);
  if (!last.base.empty()) full.refuse("is a delta", "start from the full export before it");
  Deltas files;
  for (const std::filesystem::path& path : deltas) {
    check_delta(files.emplace_back(path), last.id, last.step);
    last = export_info_of(files.back());
  }
  std::vector<std::filesystem::path> inputs = deltas;
  inputs.push_back(base);
  const Draft draft(file, inputs);

  const Tick tick = tick_of(progress);
  const auto verify = [&](const SafetensorsFile& input) {
    for (const auto& [name, tensor] : input.tensors()) {
      check_checksum(input, tensor,
                     checksum_of_rows(input, tensor, 0, tensor.rows(), [&] { tick(0); }));
    }
  };
  verify(full);
  for (const SafetensorsFile& delta : files) verify(delta);

  std::vector<TensorEntry> tensors;
  for_overlays(full, files, [&](Overlay& overlay) { overlay.describe(tensors); });
  ExportWriter writer(draft, std::move(tensors), {.step = last.step, .id = last.id}, tick);
  for_overlays(full, files, [&](Overlay& overlay) { overlay.write(writer); });
  return writer.finish();
}

}  // namespace rowstow
