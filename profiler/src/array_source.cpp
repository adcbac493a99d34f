// Raw binary and NumPy .npy traces.

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <type_traits>

#include "array_header.hpp"
#include "ids.hpp"
#include "sample_source.hpp"

namespace rowstow::profiler {
namespace {

class ArraySource final : public SampleSource {
 public:
  ArraySource(Input& input, const std::vector<TraceColumn>& columns, const TraceOptions& options)
      : header_(read_array_header(input, options)), columns_(columns), encoding_(options.ids) {
    ColumnLayout layout{.count = header_.width};
    if (header_.width == 1) layout.only = 0;
    ranges = locate(columns, layout, input.name());
    for (const CellRange& range : ranges) ids_per_sample_ += range.size();
  }

  std::size_t read(Input& input, std::size_t max_samples, std::size_t max_ids,
                   std::vector<ColumnIds>& out) override {
    const std::size_t wanted =
        std::min(max_samples, std::max<std::size_t>(1, max_ids / ids_per_sample_));
    std::size_t done = 0;
    while (done < wanted) {
      const std::string_view bytes = input.peek(sample_bytes());
      std::uint64_t count = std::min(wanted - done, bytes.size() / sample_bytes());
      if (header_.samples) count = std::min(count, *header_.samples - samples_read_);
      if (count == 0) {
        check_end(input.name(), bytes.size());
        break;
      }
      for (std::size_t c = 0; c < columns_.size(); ++c) decode(input, count, c, out[c]);
      input.consume(count * sample_bytes());
      samples_read_ += count;
      done += count;
    }
    return done;
  }

  std::vector<std::int64_t> state() const override {
    return {static_cast<std::int64_t>(samples_read_)};
  }
  void restore(const std::vector<std::int64_t>& state) override { samples_read_ = state[0]; }

 private:
  std::size_t sample_bytes() const { return header_.width * header_.value_bytes; }

  void check_end(const std::string& file, std::size_t bytes_left) const {
    if (header_.samples && samples_read_ < *header_.samples) {
      throw InputError(fmt::format("{}: ends after {} of the {} samples in its header", file,
                                   samples_read_, *header_.samples),
                       "copy or download the file again");
    }
    if (bytes_left == 0) return;
    if (header_.samples) {
      throw InputError(fmt::format("{}: has data after the end of its array", file),
                       "save the trace as one array, with numpy.concatenate");
    }
    throw InputError(fmt::format("{}: ends with {} bytes, where a sample takes {}", file,
                                 bytes_left, sample_bytes()),
                     "check --format and --width, and that the file is whole");
  }

  void decode(Input& input, std::size_t samples, std::size_t column, ColumnIds& out) const {
    const auto as = [&](auto unsigned_value) {
      using Unsigned = decltype(unsigned_value);
      if (header_.is_signed)
        return decode_as<std::make_signed_t<Unsigned>>(input, samples, column, out);
      return decode_as<Unsigned>(input, samples, column, out);
    };
    switch (header_.value_bytes) {
      case 1: return as(std::uint8_t{});
      case 2: return as(std::uint16_t{});
      case 4: return as(std::uint32_t{});
      default: return as(std::uint64_t{});
    }
  }

  template <typename Value>
  void decode_as(Input& input, std::size_t samples, std::size_t column, ColumnIds& out) const {
    const CellRange range = ranges[column];
    const std::int64_t rows = columns_[column].num_embeddings;
    const bool swap = header_.byte_order != std::endian::native;
    // Below this, an id is its own row under every encoding but the hash.
    const auto direct = static_cast<std::uint64_t>(encoding_ == IdEncoding::kHash ? 0 : rows);
    const std::size_t stride = sample_bytes();
    const char* const bytes = input.peek(0).data();

    out.lengths.insert(out.lengths.end(), samples, static_cast<std::int32_t>(range.size()));
    out.ids.resize(out.ids.size() + samples * range.size());
    std::int64_t* next = out.ids.data() + out.ids.size() - samples * range.size();
    for (std::size_t sample = 0; sample < samples; ++sample) {
      for (std::size_t cell = range.begin; cell < range.end; ++cell) {
        const char* const from = bytes + sample * stride + cell * sizeof(Value);
        Value value;
        if (swap) {
          std::reverse_copy(from, from + sizeof value, reinterpret_cast<char*>(&value));
        } else {
          std::memcpy(&value, from, sizeof value);
        }
        const auto bits = static_cast<std::uint64_t>(+value);
        const bool negative = std::is_signed_v<Value> && static_cast<std::int64_t>(bits) < 0;
        *next = bits < direct
                    ? static_cast<std::int64_t>(bits)
                    : row_of(Whole{negative ? 0 - bits : bits, negative}, encoding_, rows);
        if (*next++ < 0) {
          throw bad_id(fmt::format("{}: sample {}, column {}", input.name(),
                                   samples_read_ + sample + 1, cell + 1),
                       std::to_string(value), encoding_, rows);
        }
      }
    }
  }

  ArrayHeader header_;
  std::vector<TraceColumn> columns_;
  IdEncoding encoding_;
  std::size_t ids_per_sample_ = 0;
  std::uint64_t samples_read_ = 0;
};

}  // namespace

std::unique_ptr<SampleSource> open_array(Input& input, const std::vector<TraceColumn>& columns,
                                         const TraceOptions& options) {
  return std::make_unique<ArraySource>(input, columns, options);
}

}  // namespace rowstow::profiler
