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
  ArraySource(Input input, const std::vector<TraceColumn>& columns, const TraceOptions& options)
      : input_(std::move(input)), header_(read_array_header(input_, options)), columns_(columns) {
    ColumnLayout layout{.count = header_.width};
    if (header_.width == 1) layout.only = 0;
    ranges = locate(columns, layout, input_.name());
    readers = cell_readers(columns, ranges, layout, options, input_.name());
    for (const CellRange& range : ranges) ids_per_sample_ += range.size();
  }

  std::size_t read(std::size_t max_samples, std::size_t max_ids,
                   std::vector<ColumnIds>& out) override {
    const std::size_t wanted =
        std::min(max_samples, std::max<std::size_t>(1, max_ids / ids_per_sample_));
    std::size_t done = 0;
    while (done < wanted) {
      const std::string_view bytes = input_.peek(sample_bytes());
      std::uint64_t count = std::min(wanted - done, bytes.size() / sample_bytes());
      if (header_.samples) count = std::min(count, *header_.samples - samples_read_);
      if (count == 0) {
        check_end(input_.name(), bytes.size());
        break;
      }
      for (std::size_t c = 0; c < columns_.size(); ++c) decode(count, c, out[c]);
      input_.consume(count * sample_bytes());
      samples_read_ += count;
      done += count;
    }
    return done;
  }

  std::optional<double> share_read() const override { return input_.share_read(); }

  std::optional<TracePlace> place() const override {
    const std::optional<std::int64_t> offset = input_.offset();
    if (!offset) return std::nullopt;
    return TracePlace{*offset, {static_cast<std::int64_t>(samples_read_)}};
  }
  void go_to(const TracePlace& place) override {
    input_.seek(place.bytes);
    samples_read_ = place.state[0];
  }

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

  void decode(std::size_t samples, std::size_t column, ColumnIds& out) {
    const auto as = [&](auto unsigned_value) {
      using Unsigned = decltype(unsigned_value);
      if (header_.is_signed) return decode_as<std::make_signed_t<Unsigned>>(samples, column, out);
      return decode_as<Unsigned>(samples, column, out);
    };
    switch (header_.value_bytes) {
      case 1: return as(std::uint8_t{});
      case 2: return as(std::uint16_t{});
      case 4: return as(std::uint32_t{});
      default: return as(std::uint64_t{});
    }
  }

  template <typename Value>
  void decode_as(std::size_t samples, std::size_t column, ColumnIds& out) {
    const CellRange range = ranges[column];
    const bool swap = header_.byte_order != std::endian::native;
    const std::uint64_t direct = readers[column].direct_limit();
    const std::size_t stride = sample_bytes();
    const char* const bytes = input_.peek(0).data();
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
        if (const auto bits = static_cast<std::uint64_t>(+value); bits < direct) {
          *next++ = static_cast<std::int64_t>(bits);
        } else if (const auto row =
                       other_row(whole_of(bits, std::is_signed_v<Value>), sample, cell, column)) {
          *next++ = *row;
        } else {
          --out.lengths[out.lengths.size() - samples + sample];
        }
      }
    }
    out.ids.resize(next - out.ids.data());
  }

  std::optional<std::int64_t> other_row(Whole id, std::size_t sample, std::size_t cell,
                                        std::size_t column) {
    try {
      return readers[column].row_for(id);
    } catch (const InputError& error) {
      std::string hint = error.hint();
      // In a raw file, the likelier fault is the width of its values.
      if (!header_.samples && hint.starts_with("check")) {
        const std::size_t bits = narrower_bits(columns_[column].num_embeddings);
        hint =
            bits > 0
                ? fmt::format(
                      "as {0}-bit values, its first ids fit the table: give --format uint{0}", bits)
                : "check that --format is the type that wrote the file; " + hint;
      }
      throw InputError(fmt::format("{}: sample {}, column {}: {}", input_.name(),
                                   samples_read_ + sample + 1, cell + 1, error.what()),
                       hint);
    }
  }

  /// The width at which all the bytes at hand are rows, where that is no matter of course; or 0.
  std::size_t narrower_bits(std::int64_t rows) {
    const std::string_view bytes = input_.peek(0);
    for (std::size_t size = header_.value_bytes / 2; size > 0; size /= 2) {
      bool fits = rows < std::int64_t{1} << (8 * size);
      for (std::size_t at = 0; fits && at + size <= bytes.size(); at += size) {
        std::uint32_t value = 0;
        for (std::size_t i = size; i-- > 0;)
          value = value << 8U | static_cast<unsigned char>(bytes[at + i]);
        fits = value < rows;
      }
      if (fits) return 8 * size;
    }
    return 0;
  }

  Input input_;
  ArrayHeader header_;
  std::vector<TraceColumn> columns_;
  std::size_t ids_per_sample_ = 0;
  std::uint64_t samples_read_ = 0;
};

}  // namespace

Source open_array(Input input, const std::vector<TraceColumn>& columns,
                  const TraceOptions& options) {
  return std::make_unique<ArraySource>(std::move(input), columns, options);
}

}  // namespace rowstow::profiler
