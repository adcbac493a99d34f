#include "rank.hpp"

#include <nanobind/stl/tuple.h>
#include <unistd.h>

#include <bit>

#include "exports.hpp"
#include "rowstow/runtime/runtime.hpp"

namespace rowstow::python {
namespace {

using namespace nb::literals;
using std::int64_t;
using Address = std::uintptr_t;
using Path = std::filesystem::path;

/// Ids and offsets, each an address, a count and a width; the first offset; weights.
using GivenIds = std::tuple<Address, std::size_t, int, Address, std::size_t, int, int64_t, Address>;
/// An address, and a stride in bytes.
using GivenRows = std::vector<std::pair<Address, Bytes>>;

template <class Value = void>
Value* at(Address address) {
  return std::bit_cast<Value*>(address);
}

Indices indices_at(Address address, std::size_t count, int width) {
  return width == 4 ? Indices(at<std::int32_t>(address), count)
                    : Indices(at<int64_t>(address), count);
}

std::vector<FeatureRows> rows_of(const GivenRows& given) {
  std::vector<FeatureRows> rows;
  rows.reserve(given.size());
  for (const auto& [address, stride] : given) rows.push_back({at(address), stride});
  return rows;
}

/// Hands the messages to a Python function, as lists of (peer, memoryview).
class PythonExchange final : public HostExchange {
 public:
  explicit PythonExchange(nb::callable function) : function_(std::move(function)) {}

  void exchange(std::span<const Message> sends, std::span<const Message> receives,
                Timeout timeout) override {
    const nb::gil_scoped_acquire acquired;
    try {
      function_(listed(sends), listed(receives), timeout.count());
    } catch (const nb::python_error& error) {
      throw EnvironmentError(
          std::string("the process group failed: ") + nb::repr(error.value()).c_str(),
          "a rank has died, or the ranks do not make the same calls");
    }
  }

 private:
  static nb::list listed(std::span<const Message> messages) {
    nb::list list;
    for (const Message& message : messages) {
      list.append(nb::make_tuple(message.peer,
                                 nb::steal(PyMemoryView_FromMemory(static_cast<char*>(message.data),
                                                                   message.bytes, PyBUF_WRITE))));
    }
    return list;
  }

  nb::callable function_;
};

/// By table: whether its first values are normal, their shift and their scale.
using Initializers = std::map<std::string, std::tuple<bool, float, float>>;

struct RankOptions {
  /// -1 for the CPU.
  int gpu = -1;
  int threads = 0, rank = 0, world_size = 1;
  double timeout = kDefaultTimeout.count();
  std::uint64_t seed = 0;
  Initializers initializers;
};

/// `link` is None for a lone rank, NCCL's id, or a function that exchanges host memory.
std::unique_ptr<Runtime> start(const Spec& spec, const Plan& plan, const RankOptions& given,
                               const nb::object& link) {
  const Timeout timeout(given.timeout);
  RuntimeOptions options{.seed = given.seed, .wait_for_checks = true};
  for (const auto& [name, first] : given.initializers) {
    const auto [is_normal, shift, scale] = first;
    options.tables[name].initializer = Initializer{is_normal, shift, scale};
  }
  std::string nccl_id;
  // Outlives the release below, since only a thread with the GIL may drop the function.
  std::shared_ptr<Collectives> on_host;
  if (nb::isinstance<nb::bytes>(link)) {
    const auto id = nb::borrow<nb::bytes>(link);
    nccl_id.assign(id.c_str(), id.size());
  } else if (!link.is_none()) {
    on_host = make_host_collectives("torch.distributed", given.rank, given.world_size,
                                    std::make_shared<PythonExchange>(nb::cast<nb::callable>(link)),
                                    timeout);
  }
  const nb::gil_scoped_release released;
  options.device = given.gpu < 0 ? make_cpu_device(given.threads) : make_cuda_device(given.gpu);
  options.collectives =
      nccl_id.empty()
          ? on_host
          : make_nccl_collectives(nccl_id, given.rank, given.world_size, *options.device, timeout);
  return std::make_unique<Runtime>(spec, plan, std::move(options));
}

/// A forked child, such as a data loader's worker, has neither the runtime's threads nor its GPU.
class Rank {
 public:
  Rank(const SourcedSpec& source, const Plan& plan, const RankOptions& options,
       const nb::object& link)
      : spec(source.spec), runtime_(start(spec, plan, options, link)) {}
  Rank(const Rank&) = delete;
  Rank& operator=(const Rank&) = delete;
  ~Rank() {
    if (getpid() != owner_) std::ignore = runtime_.release();
  }

  Runtime* operator->() const {
    if (getpid() == owner_) return runtime_.get();
    throw InputError("the tables belong to the process that made them, and this is a fork of it");
  }

  const Spec spec;

 private:
  std::unique_ptr<Runtime> runtime_;
  pid_t owner_ = getpid();
};

void hand_over(const Rank& self, const std::optional<std::vector<GivenIds>>& given, bool training,
               bool repeats, bool prepend, Address stream) {
  std::vector<FeatureIds> features;
  for (std::size_t f = 0; given && f < given->size(); ++f) {
    const auto& [ids, id_count, id_width, offsets, count, width, first, weights] = (*given)[f];
    features.push_back({indices_at(ids, id_count, id_width), indices_at(offsets, count, width),
                        first, at<float>(weights)});
  }
  const Batch batch{.on_device = true,
                    .training = training,
                    .features = features,
                    .withheld = !given,
                    .repeats = repeats};
  prepend ? self->prepend(batch, at(stream)) : self->prefetch(batch, at(stream));
}

/// `rates` are none, or by table of the spec. Returns the weights that updates have rejected, as
/// far as the device has told.
int64_t backward(const Rank& self, const GivenRows& gradients, const std::vector<double>& rates,
                 double factor, std::optional<double> max_gradient, Address loss_scale,
                 Address found_overflow, Address stream) {
  self->backward_features(rows_of(gradients),
                          {.learning_rate_factor = factor,
                           .max_gradient = max_gradient,
                           .device_loss_scale = at<float>(loss_scale),
                           .found_overflow = at<float>(found_overflow),
                           .table_learning_rates = rates},
                          at(stream));
  int64_t rejected = 0;
  for (const TableCounters& table : self->counters().tables) rejected += table.rejected_values;
  return rejected;
}

using Counts = std::map<std::string, int64_t>;

std::pair<Counts, std::map<std::string, Counts>> counters(const Rank& self) {
  self->progress();  // waits, so that every finished batch is counted
  const Counters all = self->counters();
  std::map<std::string, Counts> tables;
  for (std::size_t t = 0; t < all.tables.size(); ++t) {
    const TableCounters& table = all.tables[t];
    tables[qualified_name(self.spec.tables[t])] = {{"lookups", table.lookups},
                                                   {"unique_lookups", table.unique_lookups},
                                                   {"misses", table.misses},
                                                   {"evictions", table.evictions},
                                                   {"overflows", table.overflows},
                                                   {"bytes_from_host", table.bytes_from_host},
                                                   {"bytes_to_host", table.bytes_to_host},
                                                   {"shared_lookups", table.shared_lookups},
                                                   {"reassigned_rows", table.reassigned_rows},
                                                   {"rejected_values", table.rejected_values},
                                                   {"admitted_keys", table.admitted_keys},
                                                   {"evicted_keys", table.evicted_keys},
                                                   {"rowless_keys", table.rowless_keys}};
  }
  return {{{"batches", all.batches},
           {"skipped_steps", all.skipped_steps},
           {"prepended_batches", all.prepended_batches},
           {"side_bytes", all.side_bytes},
           {"spilled_batches", all.spilled_batches},
           {"bytes_sent", all.bytes_sent},
           {"bytes_sent_across_hosts", all.bytes_sent_across_hosts}},
          tables};
}

void bind_description(nb::class_<Rank>& rank) {
  rank.def("features",
           [](const Rank& self) {
             // Its name, its table, columns and type, and whether it is a sequence and weighted.
             std::vector<std::tuple<std::string, std::string, int64_t, std::string, bool, bool>>
                 list;
             for (const FeatureLayout& feature : self->layout().features) {
               const Table& table = self.spec.tables[feature.table];
               list.emplace_back(feature.name, qualified_name(table), feature.columns,
                                 name_of(feature.data_type), feature.sequence, table.weighted);
             }
             return list;
           })
      .def("tables",
           [](const Rank& self) {
             // By name: its type, its learning rate if it trains, and the extent of each part.
             using Extents = std::map<std::string, std::pair<int64_t, int64_t>>;
             std::map<std::string, std::tuple<std::string, std::optional<double>, Extents>> tables;
             for (const Table& table : self.spec.tables) {
               auto& [type, rate, extents] = tables[qualified_name(table)];
               type = name_of(table.data_type);
               const Optimizer& optimizer = optimizer_of(self.spec, table);
               if (optimizer.type != OptimizerType::kNone) rate = optimizer.learning_rate;
               for (const TablePart part :
                    {TablePart::kWeights, TablePart::kOptimizerState, TablePart::kLedger}) {
                 const auto [rows, columns] = extent_of(self.spec, table, part);
                 if (columns > 0) extents[std::string(name_of(part))] = {rows, columns};
               }
             }
             return tables;
           })
      .def("hashed_tables",
           [](const Rank& self) {
             std::vector<std::string> names;
             for (const Table& table : self.spec.tables) {
               if (table.hashing) names.push_back(qualified_name(table));
             }
             return names;
           })
      .def_prop_ro("window", [](const Rank& self) { return self->window(); })
      .def_prop_ro("step", [](const Rank& self) { return self->step(); })
      .def("counters", &counters, WithoutGil())
      .def(
          "observed_spec", [](const Rank& self) { return to_json(self->observed_spec()); },
          WithoutGil());
}

void bind_steps(nb::class_<Rank>& rank) {
  rank.def("hand_over", &hand_over, "features"_a.none(), "training"_a, "repeats"_a, "prepend"_a,
           "stream"_a, WithoutGil())
      .def(
          "forward",
          [](const Rank& self, const GivenRows& outputs, Address stream) {
            self->forward_features(rows_of(outputs), at(stream));
          },
          "outputs"_a, "stream"_a, WithoutGil())
      .def(
          "weight_gradients",
          [](const Rank& self, const GivenRows& gradients, Address result, Address stream) {
            self->weight_gradients(rows_of(gradients), at<float>(result), at(stream));
          },
          "gradients"_a, "result"_a, "stream"_a, WithoutGil())
      .def("backward", &backward, "gradients"_a, "rates"_a, "factor"_a, "max_gradient"_a.none(),
           "loss_scale"_a, "found_overflow"_a, "stream"_a, WithoutGil())
      .def(
          "skip", [](const Rank& self, Address stream) { self->skip(at(stream)); }, "stream"_a,
          WithoutGil())
      .def(
          "all_gather",
          [](const Rank& self, const std::string& text) { return self->all_gather(text); },
          "text"_a, WithoutGil())
      .def(
          "recover", [](const Rank& self) { self->recover(); }, WithoutGil())
      .def(
          "set_frozen",
          [](const Rank& self, const std::string& table, bool frozen) {
            self->set_frozen(table, frozen);
          },
          "table"_a, "frozen"_a, WithoutGil());
}

void bind_state(nb::class_<Rank>& rank) {
  rank.def(
          "move_part",
          [](const Rank& self, const std::string& table, const std::string& part, int64_t first,
             Address words, std::size_t count, bool write) {
            const std::span span(at<std::uint32_t>(words), count);
            const auto which = named<TablePart>("part", part);
            write ? self->write_part(table, which, first, span)
                  : self->read_part(table, which, first, span);
          },
          "table"_a, "part"_a, "first"_a, "words"_a, "count"_a, "write"_a, WithoutGil())
      .def(
          "read_rows",
          [](const Rank& self, const std::string& table, Address ids, std::size_t id_count,
             Address values, std::size_t count) {
            self->read_rows(table, {at<int64_t>(ids), id_count}, {at<float>(values), count});
          },
          "table"_a, "ids"_a, "id_count"_a, "values"_a, "count"_a, WithoutGil())
      .def(
          "write_rows",
          [](const Rank& self, const std::string& table, Address ids, std::size_t id_count,
             Address values, std::size_t count) {
            self->write_rows(table, {at<int64_t>(ids), id_count}, {at<float>(values), count});
          },
          "table"_a, "ids"_a, "id_count"_a, "values"_a, "count"_a, WithoutGil())
      .def(
          "keys",
          [](const Rank& self, const std::string& table) {
            const std::vector<int64_t> keys = [&] {
              const nb::gil_scoped_release released;
              return self->keys(table);
            }();
            return nb::bytearray(keys.data(), 8 * keys.size());
          },
          "table"_a)
      .def(
          "set_keys",
          [](const Rank& self, const std::string& table, Address keys, std::size_t count) {
            self->set_keys(table, {at<int64_t>(keys), count});
          },
          "table"_a, "keys"_a, "count"_a, WithoutGil())
      .def(
          "progress",
          [](const Rank& self) {
            const auto [step, skipped, seed] = self->progress();
            return std::tuple(step, skipped, static_cast<int64_t>(seed));
          },
          WithoutGil())
      .def(
          "set_progress",
          [](const Rank& self, int64_t step, int64_t skipped, int64_t seed) {
            self->set_progress({step, skipped, static_cast<std::uint64_t>(seed)});
          },
          "step"_a, "skipped"_a, "seed"_a, WithoutGil())
      .def(
          "check_save",
          [](const Rank& self, const Path& folder, bool overwrite) {
            self->check_save(folder, {overwrite});
          },
          "folder"_a, "overwrite"_a, WithoutGil())
      .def(
          "save",
          [](const Rank& self, const Path& folder, const Metadata& metadata, bool overwrite) {
            self->save(folder, metadata, {overwrite});
          },
          "folder"_a, "metadata"_a, "overwrite"_a, WithoutGil())
      .def(
          "load",
          [](const Rank& self, const Path& folder, const std::vector<std::string>& tables,
             bool weights_only, const std::map<std::string, std::string>& tensors) {
            return self
                ->load(folder, {.tables = tables, .weights_only = weights_only, .tensors = tensors})
                .metadata;
          },
          "folder"_a, "tables"_a, "weights_only"_a, "tensors"_a, WithoutGil())
      .def(
          "export_weights",
          [](const Rank& self, const Path& file, const std::optional<std::string>& data_type,
             bool deltas) {
            return self->export_weights(file, {export_type(data_type), deltas});
          },
          "file"_a, "data_type"_a.none(), "deltas"_a, WithoutGil())
      .def(
          "export_delta",
          [](const Rank& self, const Path& file) { return self->export_delta(file); }, "file"_a,
          WithoutGil());
}

}  // namespace

void bind_rank(nb::module_& module) {
  module.def("nccl_id", [] {
    const std::string id = make_nccl_id();
    return nb::bytes(id.data(), id.size());
  });
  nb::class_<RankOptions>(module, "RankOptions")
      .def(nb::init<int, int, int, int, double, std::uint64_t, Initializers>(), "gpu"_a,
           "threads"_a, "rank"_a, "world_size"_a, "timeout"_a, "seed"_a, "initializers"_a);
  nb::class_<Rank> rank(module, "Rank");
  rank.def(nb::init<const SourcedSpec&, const Plan&, const RankOptions&, const nb::object&>(),
           "spec"_a, "plan"_a, "options"_a, "link"_a.none());
  bind_description(rank);
  bind_steps(rank);
  bind_state(rank);
}

}  // namespace rowstow::python
