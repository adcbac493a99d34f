#include "rowstow/runtime/internal/weights_file.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "rowstow/base/internal/text.hpp"
#include "rowstow/spec/error.hpp"

namespace rowstow::runtime {
namespace {

using TablesByName = std::map<std::string, std::size_t, std::less<>>;

constexpr const char* kNameTheTensor = "name its tensor with --load-tensor or the option `tensors`";

/// How a tensor's name stands for a table. The earlier kinds hide the later.
enum class Naming { kWhole, kInModule, kWithoutModule, kNameless };

/// The tensor's name, and what is left of it without the words that PyTorch, TorchRec and our own
/// state dicts add.
std::vector<std::string> stems_of(std::string name) {
  std::vector<std::string> stems{name};
  if (name.ends_with("/weight")) std::ranges::replace(name, '/', '.');
  if (!name.ends_with(".weight")) return stems;
  name.resize(name.rfind('.'));
  stems.push_back(name);
  for (const std::string_view word : {".embedding_bags.", ".embeddings."}) {
    std::string rooted = "." + name;
    const std::size_t at = rooted.rfind(word);
    if (at != std::string::npos) stems.push_back(rooted.erase(at, word.size() - 1).substr(1));
  }
  return stems;
}

/// Each table's tensors, of the best naming that it has.
class TensorNames {
 public:
  TensorNames(const SafetensorsFile& file, const Spec& spec) : found_(spec.tables.size()) {
    for (std::size_t t = 0; t < spec.tables.size(); ++t) {
      whole_[qualified_name(spec.tables[t])] = t;
      bare_.emplace(spec.tables[t].name, t);
    }
    for (const auto& [name, tensor] : file.tensors()) {
      if (!is_export(file)) {
        place(tensor);
      } else if (whole_.contains(name) && weight_columns(tensor)) {
        note(whole_.at(name), Naming::kWhole, tensor);
      }
    }
  }

  std::size_t table_named(const std::string& name) const {
    if (whole_.contains(name)) return whole_.at(name);
    std::vector<std::string> names;
    for (const auto& table : whole_) names.push_back(table.first);
    throw InputError(fmt::format("the spec has no table \"{}\"", internal::printable(name)),
                     internal::suggestion(name, names));
  }
  void note(std::size_t table, Naming naming, const TensorEntry& tensor) {
    found_[table][naming].push_back(tensor.name);
  }
  std::vector<std::string> of(std::size_t table) const {
    return found_[table].empty() ? std::vector<std::string>() : found_[table].begin()->second;
  }

 private:
  void place(const TensorEntry& tensor) {
    const std::vector<std::string> stems = stems_of(tensor.name);
    // It belongs to the table with the longest name that it ends with.
    const TablesByName::value_type* longest = nullptr;
    bool is_whole = false;
    for (const std::string_view stem : stems) {
      for (std::size_t start = 0; start != std::string::npos;) {
        const auto table = whole_.find(stem.substr(start));
        if (table != whole_.end() &&
            (longest == nullptr || longest->first.size() < table->first.size() + (start == 0))) {
          longest = &*table;
          is_whole = start == 0;
        }
        start = stem.find('.', start);
        start += start != std::string::npos;
      }
    }
    if (longest != nullptr)
      return note(longest->second, is_whole ? Naming::kWhole : Naming::kInModule, tensor);
    for (const std::string& stem : stems) {
      const auto [first, end] = bare_.equal_range(stem);
      for (auto table = first; table != end; ++table)
        note(table->second, Naming::kWithoutModule, tensor);
    }
  }

  TablesByName whole_;
  std::multimap<std::string, std::size_t> bare_;
  std::vector<std::map<Naming, std::vector<std::string>>> found_;
};

std::vector<std::string> matrices_in(const SafetensorsFile& file) {
  std::vector<std::string> names;
  for (const auto& [name, tensor] : file.tensors()) {
    if (weight_columns(tensor)) names.push_back(name);
  }
  return names;
}

const TensorEntry& only_tensor(const SafetensorsFile& file, const std::string& table,
                               const std::vector<std::string>& names) {
  if (names.size() > 1) {
    file.refuse(
        fmt::format("table {} could be any of the tensors {}", table, internal::listed(names)),
        kNameTheTensor);
  }
  if (names.empty()) {
    const std::vector<std::string> matrices = matrices_in(file);
    file.refuse(
        fmt::format("table {} is not in the file", table),
        fmt::format("{}, or list the tables to load with --load-table or the option "
                    "`tables`; it has {}",
                    kNameTheTensor, matrices.empty() ? "no matrix" : internal::listed(matrices)));
  }
  const TensorEntry* tensor = file.find(names[0]);
  if (tensor == nullptr) {
    file.refuse(fmt::format("there is no tensor {}, which is named for table {}", names[0], table),
                internal::suggestion(names[0], matrices_in(file)));
  }
  return *tensor;
}

TableTensors checked_tensors(const SafetensorsFile& file, const Table& table,
                             const TensorEntry& rows) {
  const TableTensors found{&rows, find_list(file, rows.name + kKeysSuffix),
                           find_list(file, rows.name + kMapSuffix)};
  const auto refuse = [&](const std::string& problem, const char* hint) {
    file.refuse(fmt::format("table {} {}", qualified_name(table), problem), hint);
  };
  if (const std::size_t slash = rows.name.rfind("/weight");
      slash != std::string::npos && file.find(rows.name.substr(0, slash) + "/ledger") != nullptr) {
    refuse(
        fmt::format("cannot take tensor {}, whose rows are a hashed or pruned table's", rows.name),
        "load this state dict with load_state_dict, or take an export");
  }
  const auto require = [&](bool needed, const TensorEntry* list, const char* kind,
                           const char* suffix, const char* hint) {
    if (needed == (list != nullptr)) return;
    refuse(fmt::format("is {}{}, but the file has {} list {}{}", needed ? "" : "not ", kind,
                       needed ? "no" : "the", rows.name, suffix),
           hint);
  };
  require(table.hashing.has_value(), found.keys, "hashed", kKeysSuffix,
          "the rows of a hashed table, and of no other, have their keys beside them as I64");
  require(table.pruning.has_value(), found.map, "pruned", kMapSuffix,
          "the ids of a pruned table share rows, so it takes only an export with its own pruning");
  const std::int64_t count = table.hashing ? found.keys->rows() : physical_rows(table);
  if (weight_columns(rows) != table.embedding_dim || rows.rows() != count) {
    refuse(fmt::format("is {} x {}, but tensor {} is {}", count, table.embedding_dim, rows.name,
                       rows.described()),
           "give a matrix of that shape in F64, F32, F16 or BF16, or row-wise int8 as U8 with 8 "
           "more columns");
  }
  if (table.pruning && found.map->rows() != table.num_embeddings) {
    refuse(fmt::format("has {} ids, but tensor {} is {}", table.num_embeddings, found.map->name,
                       found.map->described()),
           "keep a pruned table's sizes");
  }
  return found;
}

}  // namespace

bool is_weights_file(const std::filesystem::path& path) {
  std::error_code ignored;
  return !is_directory(path, ignored) &&
         (exists(path, ignored) || path.extension() == ".safetensors");
}

WeightsFile::WeightsFile(const std::filesystem::path& path, const Spec& spec,
                         const LoadOptions& options)
    : file_(path), tables_(spec.tables.size()) {
  if (is_export(file_)) {
    const ExportInfo exported = export_info_of(file_);
    if (!exported.base.empty()) {
      file_.refuse("is a delta, which holds only some rows",
                   "apply it to its full export, with `rowstow export --delta`");
    }
    info_.step = exported.step;
  }
  TensorNames names(file_, spec);
  std::vector<bool> wanted(spec.tables.size(), options.tables.empty());
  for (const std::string& name : options.tables) wanted[names.table_named(name)] = true;
  for (const auto& [table, tensor] : options.tensors) {
    if (wanted[names.table_named(table)]) continue;
    throw InputError(fmt::format("a tensor is named for table {}, which is not loaded", table),
                     "add it to the tables to load");
  }
  // What a lone nn.Embedding saves.
  if (file_.tensors().size() == 1 && file_.find("weight") != nullptr &&
      std::count(wanted.begin(), wanted.end(), true) == 1) {
    names.note(std::find(wanted.begin(), wanted.end(), true) - wanted.begin(), Naming::kNameless,
               *file_.find("weight"));
  }

  // By tensor: a table that takes it, and whether it was told to.
  std::map<const TensorEntry*, std::pair<std::string, bool>> taken;
  for (std::size_t t = 0; t < spec.tables.size(); ++t) {
    if (!wanted[t]) continue;
    const std::string name = qualified_name(spec.tables[t]);
    const bool told = options.tensors.contains(name);
    const TensorEntry& rows =
        only_tensor(file_, name, told ? std::vector{options.tensors.at(name)} : names.of(t));
    const auto [other, is_first] = taken.try_emplace(&rows, name, told);
    if (!is_first && !told && !other->second.second) {
      file_.refuse(fmt::format("tensor {} could be table {} or table {}", rows.name,
                               other->second.first, name),
                   kNameTheTensor);
    }
    tables_[t] = checked_tensors(file_, spec.tables[t], rows);
    info_.tables.push_back(name);
  }
}

std::vector<std::int64_t> WeightsFile::read_keys(std::size_t table) const {
  TensorRows listed(file_, *tables_[table].keys);
  std::vector<std::int64_t> keys(tables_[table].keys->rows());
  for (std::int64_t i = 0; i < std::ssize(keys); ++i) keys[i] = listed.integer(i);
  return keys;
}

}  // namespace rowstow::runtime
