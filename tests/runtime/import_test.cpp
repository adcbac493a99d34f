#include <atomic>
#include <limits>

#include "rowstow/runtime/internal/safetensors.hpp"
#include "support/catch.hpp"
#include "support/files.hpp"
#include "support/ranks.hpp"

using namespace rowstow;
using namespace rowstow::testing;

namespace {

/// A file of F32 matrices with two columns.
std::string matrices_file(const std::vector<std::pair<std::string, std::vector<float>>>& tensors) {
  std::string header, data;
  for (const auto& [name, values] : tensors) {
    const std::size_t begin = data.size();
    data.append(reinterpret_cast<const char*>(values.data()), 4 * values.size());
    header += (header.empty() ? "{\"" : ",\"") + name + R"(":{"dtype":"F32","shape":[)" +
              std::to_string(values.size() / 2) + R"(,2],"data_offsets":[)" +
              std::to_string(begin) + "," + std::to_string(data.size()) + "]}";
  }
  return runtime::framed_header(header + "}") + data;
}

/// Tables of 1 x 2, each given as its module and its name.
Case tiny_tables(const std::vector<std::pair<std::string, std::string>>& names) {
  std::vector<Table> tables;
  for (const auto& [module, name] : names)
    tables.emplace_back(small_table(name, 1, 2)).module = module;
  return on_one_rank(spec_of(tables, 1, OptimizerType::kSgd), ComputeKernel::kFused);
}

/// The number of the tensor that each table takes.
std::vector<float> tensors_taken(const Case& problem, const std::vector<std::string>& names,
                                 const LoadOptions& options = {}) {
  std::vector<std::pair<std::string, std::vector<float>>> tensors;
  tensors.reserve(names.size());
  for (const std::string& name : names) {
    tensors.emplace_back(name, std::vector(2, static_cast<float>(tensors.size())));
  }
  const ScratchFolder folder;
  Trainer trainer(problem, Machine::kCpu);
  std::vector<float> taken;
  for (const std::string& table :
       trainer->load(folder.write("f", matrices_file(tensors)), options).tables) {
    std::vector<float> row(2);
    trainer->read_rows(table, std::vector<std::int64_t>{0}, row);
    taken.push_back(row[0]);
  }
  return taken;
}

}  // namespace

TEST_CASE("a table takes the one tensor that is named after it") {
  using Taken = std::vector<float>;
  const Case item = tiny_tables({{"", "item"}});
  for (const char* name : {"item", "item.weight", "module.tables.item.weight", "sparse.item/weight",
                           "ebc.embedding_bags.item.weight"}) {
    CHECK(tensors_taken(item, {"other_item.weight", name, "item.bias"}) == Taken{1});
  }
  CHECK(tensors_taken(item, {"weight"}) == Taken{0});
  CHECK(tensors_taken(item, {"ema.item.weight", "item.weight"}) == Taken{1});
  CHECK_THROWS_WITH(tensors_taken(item, {"weight", "bias"}), mentions("table item is not in"));
  CHECK_THROWS_WITH(tensors_taken(item, {"item", "item.weight"}), mentions("could be any of"));
  const std::vector<std::string> two{"a.item.weight", "b.item.weight"};
  CHECK_THROWS_WITH(tensors_taken(item, two), mentions("a.item.weight, b.item.weight"));
  CHECK(tensors_taken(item, two, {.tensors = {{"item", two[1]}}}) == Taken{1});
  CHECK_THROWS_WITH(tensors_taken(item, two, {.tensors = {{"item", "c"}}}),
                    mentions("no tensor c"));

  const Case both = tiny_tables({{"", "item"}, {"left", "item"}});
  CHECK(tensors_taken(both, {"m.left.embeddings.item.weight", "m.item.weight"}) == Taken{1, 0});
  CHECK_THROWS_WITH(tensors_taken(both, {"left.item.weight"}), mentions("table item is not in"));
  CHECK_THROWS_WITH(tensors_taken(both, {"item.weight"}), mentions("table left.item is not in"));
  CHECK_THROWS_WITH(tensors_taken(both, {"weight"}), mentions("table item is not in"));
  CHECK(tensors_taken(both, {"weight"}, {.tables = {"left.item"}}) == Taken{0});

  const Case towers = tiny_tables({{"left", "item"}, {"right", "item"}});
  const LoadOptions left{.tables = {"left.item"}};
  CHECK(tensors_taken(towers, {"embedding_bags.item.weight"}, left) == Taken{0});
  CHECK_THROWS_WITH(tensors_taken(towers, {"item.weight"}),
                    mentions("left.item or table right.item"));
  CHECK_THROWS_WITH(tensors_taken(towers, {"x.item.weight"}, left), mentions("is not in the file"));
}

TEST_CASE("a file that one rank cannot take is refused by all, and changes nothing") {
  Case problem{
      spec_of({small_table("a", 2, 2), small_table("b", 2, 2)}, 1, OptimizerType::kSgd, 2)};
  problem.spec.tables[1].data_type = DataType::kFp16;
  for (const Table& table : problem.spec.tables) {
    problem.plan.tables.push_back(grid_of(table, 1, {0, 1}));
  }
  const auto with_b = [](const std::vector<float>& b) {
    return matrices_file({{"a", {1, 2, 3, 4}}, {"b", b}});
  };
  const std::string sound = with_b({1, 2, 3, 4});
  const auto edited = [&](const std::string& from, const std::string& to) {
    return std::string(sound).replace(sound.rfind(from), from.size(), to);
  };
  const std::pair<std::string, const char*> cases[] = {
      {with_b({1, 2, 3, 7e4F}), "row 1 of tensor b is 70000, too large for the fp16 of table b"},
      {with_b({1, 2, std::numeric_limits<float>::quiet_NaN(), 4}), "row 1 of tensor b is nan"},
      {with_b({1, 2}), "table b is 2 x 2, but tensor b is F32 [1, 2]"},
      {edited("[2,2]", "[1,4]"), "table b is 2 x 2, but tensor b is F32 [1, 4]"},
      {edited("F32", "I32"), "tensor b is I32 [2, 2]"},
      {edited("F32", "F16"), "tensor b is F16 [2, 2], but has 16 bytes"},
      {edited("[16,32]", "[12,28]"), "tensors overlap"},
      {edited("shape", "shame"), "entry for tensor b is damaged"},
      {edited("}}", "}]"), "the header is damaged"},
      {edited("\"b\"", "\"c\""), "table b is not in the file"},
      {matrices_file({{"a", {1, 2, 3, 4}}, {"b/weight", {1, 2, 3, 4}}, {"b/ledger", {0, 0}}}),
       "table b cannot take tensor b/weight"},
      {sound.substr(0, sound.size() - 1), "the file is truncated"},
      {sound.substr(0, 20), "the file is truncated"},
      {"", "the file is truncated"},
      {sound + " ", "the file is too long"},
      {"PK\x03\x04 from torch.save", "is not a safetensors file"}};
  const ScratchFolder folder;
  for (const auto& [bytes, problem_text] : cases) {
    const std::string file = folder.write("file", bytes);
    std::atomic<int> changed = 0;
    for (const std::string& error : errors_of(2, [&](const Group& group) {
           Trainer trainer(problem, Machine::kCpu, {.collectives = group});
           const std::uint64_t before = trainer->weights_checksum();
           try {
             trainer->load(file);
           } catch (const InputError&) {
             changed += trainer->weights_checksum() != before;
             throw;
           }
         })) {
      CHECK_THAT(error, mentions(file + ": ") && mentions(problem_text));
    }
    CHECK(changed == 0);
  }
}

TEST_CASE("any altered byte of an export's tensors is refused, and so is another kind of table") {
  Table pruned = small_table("p", 20, 2), hashed = small_table("h", 32, 2);
  pruned.pruning = {.physical_rows = 8, .bucket_rows = 4};
  hashed.hashing = {.bucket_rows = 32};
  const auto trainer_of = [](const std::vector<Table>& tables) {
    return Trainer(on_one_rank(spec_of(tables, 1, OptimizerType::kSgd), ComputeKernel::kFused),
                   Machine::kCpu);
  };
  const ScratchFolder folder;
  const std::string file = folder.path("file");
  Trainer trainer = trainer_of({pruned, hashed});
  trainer->set_keys("h", std::vector<std::int64_t>{-1, 5});
  trainer->export_weights(file);
  const std::string bytes = read_text(file);
  const Bytes first = runtime::SafetensorsFile(file).find("h.keys")->start;
  for (std::size_t i = first; i < bytes.size(); ++i) {
    std::string altered = bytes;
    altered[i] ^= 1;
    CHECK_THROWS_WITH(trainer->load(folder.write("altered", altered)), mentions("the checksum of"));
  }

  CHECK_THROWS_WITH(trainer_of({small_table("p", 8, 2)})->load(file), mentions("is not pruned"));
  CHECK_THROWS_WITH(trainer_of({small_table("h", 2, 2)})->load(file), mentions("is not hashed"));
  pruned.pruning->bucket_rows = 2;
  CHECK_THROWS_WITH(trainer_of({pruned})->load(file), mentions("does not fit the buckets"));
  hashed.padding_idx = -1;
  CHECK_THROWS_WITH(trainer_of({hashed})->load(file), mentions("key -1 of table h is its padding"));
  const std::string plain = folder.write("plain", matrices_file({{"h", {1, 2}}, {"p", {1, 2}}}));
  CHECK_THROWS_WITH(trainer->load(plain, {.tables = {"h"}}), mentions("no list h.keys"));
  CHECK_THROWS_WITH(trainer->load(plain, {.tables = {"p"}}), mentions("no list p.map"));
}
