#include "rowstow/profiler/trace_reader.hpp"

#include <fmt/format.h>

#include <random>

#include "rowstow/spec/error.hpp"
#include "support/catch.hpp"
#include "support/files.hpp"

namespace rowstow {
namespace {

using namespace std::string_literals;

struct Trace {
  std::string content;
  std::string column;
  TraceOptions options;
  std::string file = "trace.txt";
  std::int64_t rows = 1000;
};

/// The samples, as "1 2/3//4".
std::string samples_of(const Trace& trace) {
  const testing::ScratchFolder folder;
  TraceReader reader(folder.write(trace.file, trace.content), {{trace.column, trace.rows}},
                     trace.options);
  std::vector<std::string> samples;
  std::vector<ColumnIds> chunk;
  while (reader.read(2, chunk) > 0) {
    const std::int64_t* ids = chunk[0].ids.data();
    for (const std::int32_t length : chunk[0].lengths) {
      samples.push_back(fmt::format("{}", fmt::join(ids, ids + length, " ")));
      ids += length;
    }
  }
  return fmt::format("{}", fmt::join(samples, "/"));
}

std::string compressed(const std::string& program, const std::string& content) {
  const testing::CommandResult result =
      testing::run_program("/usr/bin/env", {program, "-c"}, content);
  REQUIRE(result.status == 0);
  return result.out;
}

std::string gzipped(const std::string& content) { return compressed("gzip", content); }

std::string packed(const std::vector<std::int64_t>& values, int bytes, bool big_endian = false) {
  std::string result;
  for (const std::int64_t value : values) {
    for (int i = 0; i < bytes; ++i) {
      result += static_cast<char>(value >> (8 * (big_endian ? bytes - 1 - i : i)));
    }
  }
  return result;
}

std::string npy(const std::string& type, const std::string& shape, const std::string& data,
                const std::string& fortran = "False") {
  const std::string dict = fmt::format("{{'descr': '{}', 'fortran_order': {}, 'shape': {}, }}  \n",
                                       type, fortran, shape);
  return "\x93NUMPY\x01\x00"s + packed({std::ssize(dict)}, 2) + dict + data;
}

TEST_CASE("one id a line, as people save it") {
  const std::string content = GENERATE(
      "7\n40\n900\n"s, "7\r\n40\r\n900"s, "7\r40\r900\r"s,
      "\xef\xbb\xbf"
      "7\n40\n900\n"s,
      "\xff\xfe"
      "7\0\n\0"
      "4\0"
      "0\0\n\0"
      "9\0"
      "0\0"
      "0\0"s,
      "  7 \n\t40\n900\n\n"s, "item\n7\n40\n900\n"s, "Clicks of May\n\nitem id\n7\n40\n900\n"s,
      "# ids\n7\n# more\n40\n900\n"s, "\"7\"\n\"40\"\n\"900\"\n"s, "7.0\n4e1\n9.000000e+02\n"s,
      "007\n+40\n900\n"s, "7,\n40,\n900,\n"s, "id\n7\nid\n40\n900\n"s);
  CAPTURE(content);
  CHECK(samples_of({content}) == "7/40/900");
  CHECK(samples_of({gzipped(content)}) == "7/40/900");
}

TEST_CASE("a column of delimited text, with lists and empty cells") {
  const std::string content =
      GENERATE("user,item\n1,7 8\n2,\n3,9\n"s, "user\titem\n1\t7,8\n2\t\n3\t9\n"s,
               "sep=;\nUser; ITEM\n1; 7|8\n2;\n3; 9\n"s, "user|item\r\n1|7;8\r\n2|\r\n3|9\r\n"s,
               "\"user\",\"item\"\n1,\"[7, 8]\"\n2,[]\n3,[9]\n"s,
               "Report 2024,\n,\nuser,item\n1,\"7,8\"\n2,\"\"\n3,9,,\n"s,
               "note,item\n\"a \"\"b\"\",\nc\",7 8\nd,\ne,9\n"s);
  CAPTURE(content);
  CHECK(samples_of({content, "item"}) == "7 8//9");
  CHECK(samples_of({content, "2"}) == "7 8//9");
}

TEST_CASE("other layouts of text") {
  CHECK(samples_of({"user item\n1  7\n2  8 \n", "item"}) == "7/8");
  CHECK(samples_of({"1,2,3\n4,5,6\n", "2-3"}) == "2 3/5 6");
  CHECK(samples_of({"Clicks,,\n,,\n1,2,3\n,,\n4,5,6\n", "2"}) == "2//5");
  CHECK(samples_of({"1 2 3\n4\n5 6\n"}) == "1 2 3/4/5 6");
  CHECK(samples_of({"1,234\n5,6\n", "", {.separator = '\n'}}) == "1 234/5 6");
  CHECK(samples_of({"1:2\n3\n", "", {.id_separator = ':'}}) == "1 2/3");
  CHECK(samples_of({"0\n5\n", "", {.header = true}}) == "5");
  CHECK(samples_of({"a,商品\n1,7\n", "商品"}) == "7");
}

TEST_CASE("hashed ids wrap around the table") {
  const std::string criteo = "0\t5\t68fd1e64\t\n1\t\t000003e9\t\n0\t-1\t\t25239412\n";
  CHECK(samples_of({criteo, "3"}) == fmt::format("{}/1/", 0x68fd1e64 % 1000));
  CHECK(samples_of({"0x3e9\n0xff\n"}) == "1/255");
  CHECK(samples_of({"10\nff\n", "", {.ids = IdEncoding::kHex}}) == "16/255");
  CHECK(samples_of({"1001\n-1\n18446744073709551615\n", "", {.ids = IdEncoding::kModulo}}) ==
        "1/999/615");
  // XXH3 of "abc" is published, so a trainer can map ids alike.
  const std::string row = std::to_string(0x78af5f94892f3950U % 1000);
  CHECK(samples_of({"abc\nabc|abc\n", "", {.ids = IdEncoding::kHash, .id_separator = '|'}}) ==
        fmt::format("{0}/{0} {0}", row));
  CHECK(samples_of({packed({-5, 77}, 8), "", {.ids = IdEncoding::kHash}, "t.i64"}) ==
        samples_of({"-5\n77\n", "", {.ids = IdEncoding::kHash}}));
}

TEST_CASE("arrays of integers") {
  const std::vector<std::int64_t> values{7, 40, 200, 3};
  const std::string expected = "7/40/200/3";
  CHECK(samples_of({.content = packed(values, 4), .file = "t.i32"}) == expected);
  CHECK(samples_of({.content = gzipped(packed(values, 8)), .file = "t.uint64.gz"}) == expected);
  CHECK(samples_of({packed(values, 8), "2", {.format = TraceFormat::kInt64, .width = 2}}) ==
        "40/3");
  CHECK(samples_of({npy("<i8", "(4,)", packed(values, 8))}) == expected);
  CHECK(samples_of({npy("|u1", "(4, 1)", packed(values, 1))}) == expected);
  CHECK(samples_of({gzipped(npy(">i2", "(4,)", packed(values, 2, true)))}) == expected);
  CHECK(samples_of({npy("<u4", "(2, 2)", packed(values, 4)), "1-2"}) == "7 40/200 3");
  // This id is gzip's magic number.
  CHECK(samples_of({packed({0x088b1f, 1, 2, 3, 4}, 4), "", {}, "t.i32", 1'000'000}) ==
        "559903/1/2/3/4");
  // And this one is zstd's.
  CHECK(samples_of({packed({0x184d2a50, 9}, 4), "", {}, "t.i32", 1 << 30}) == "407710288/9");
  CHECK(samples_of({packed({0x184d2a50, 4, 9}, 4), "", {}, "t.i32", 1 << 30}) == "407710288/4/9");
}

TEST_CASE("a compressed trace is read whole, or refused by name") {
  const auto [program, ending] = GENERATE(table<std::string, std::string>(
      {{"gzip", ".gz"}, {"zstd", ".zst"}, {"xz", ".xz"}, {"bzip2", ".bz2"}}));
  CAPTURE(program);
  CHECK(samples_of({compressed(program, "1\n2\n") + compressed(program, "3\n")}) == "1/2/3");
  CHECK_THROWS_WITH(samples_of({compressed(program, "")}), mentions("is empty"));

  // Random ids hardly compress, so they span several blocks, and any 32 bits are a valid id.
  std::vector<std::int64_t> ids(80'000);
  std::ranges::generate(ids, std::mt19937(1));
  const std::string whole = compressed(program, packed(ids, 4));
  Trace trace{.content = whole, .file = "t.u32" + ending, .rows = std::int64_t{1} << 32};
  CHECK((samples_of(trace) == fmt::format("{}", fmt::join(ids, "/"))));

  std::string flipped = whole;
  flipped[whole.size() / 2] ^= 1;
  for (const std::string& broken :
       {flipped, whole.substr(0, whole.size() / 2), whole.substr(0, whole.size() - 1),
        whole + whole.substr(0, 2), (whole + "?").append(whole)}) {
    trace.content = broken;
    CAPTURE(broken.size());
    CHECK_THROWS_AS(samples_of(trace), InputError);
    CHECK_THROWS_WITH(samples_of(trace), mentions(trace.file + ": the") && mentions(" data is "));
  }
}

TEST_CASE("zeros may pad a gzip file") {
  const std::string zeros(300'000, '\0');
  CHECK(samples_of({gzipped("1\n2\n") + zeros + gzipped("3\n") + zeros}) == "1/2/3");
}

TEST_CASE("UTF-16 is converted across blocks") {
  std::string wide = "\xfe\xff";
  std::string narrow;
  for (int line = 0; line < 60'000; ++line) {
    wide += "\xd8\x3d\xde\x00\x55\x46\x00,\x00"s + static_cast<char>('0' + line % 10) + "\x00\n"s;
    narrow += fmt::format("😀商,{}\n", line % 10);
  }
  CHECK((samples_of({wide, "2"}) == samples_of({narrow, "2"})));
}

TEST_CASE("a trace longer than every buffer is read whole, in chunks of the size asked for") {
  std::string text;
  std::vector<std::int64_t> values;
  for (std::int64_t id = 0; id < 300'000; ++id) {
    values.push_back(id * 1'000'003);
    text += fmt::format("{}\r\n", values.back());
  }
  const testing::ScratchFolder folder;
  for (const auto& path : {folder.write("a.txt", text), folder.write("b.i64", packed(values, 8))}) {
    TraceReader reader(path, {{"", std::int64_t{1} << 40}});
    std::vector<ColumnIds> chunk;
    REQUIRE(reader.read(1000, chunk, 10) == 10);
    std::vector<std::int64_t> read = chunk[0].ids;
    CHECK(reader.share_read() < 1.0);
    REQUIRE(reader.read(400'000, chunk) == 299'990);
    read.insert(read.end(), chunk[0].ids.begin(), chunk[0].ids.end());
    CHECK((read == values));
    CHECK(reader.read(1, chunk) == 0);
    CHECK(reader.share_read() == 1.0);
  }
}

TEST_CASE("bad input is refused with its place and cause") {
  const auto refused = [](const Trace& trace, const std::string& message) {
    CAPTURE(trace.content.substr(0, 80));
    CHECK_THROWS_AS(samples_of(trace), InputError);
    CHECK_THROWS_WITH(samples_of(trace), mentions(message));
  };
  refused({"1\n\n2\noops\n", "", {.blank_lines = BlankLines::kSkip}},
          "trace.txt: line 4: \"oops\" is not an id");
  refused({"\n\n"}, "trace.txt: is empty");
  refused({"1x\n2\n"}, "line 1: \"1x\" is not an id");
  refused({"apple\npear\n"}, "line 1: \"apple\" is not an id");
  refused({"id\r\n1\r\n1000\r\n"}, "line 3: id 1000 is outside the table's rows, 0 to 999");
  refused({"1\n-1\n"}, "line 2: id -1 is outside");
  for (const std::string id : {"2.5", "1.000", "1.2E+2", "99999999999999999999", "#N/A"}) {
    refused({"1\n" + id}, "line 2: \"" + id + "\" is not an id");
  }
  refused({"1\n2\n3\n1,234\n"}, "line 4: \"1,234\" may be one number or several ids");
  refused({"a;b\n1;12,0\n", "b"}, "line 2, column 2: \"12,0\" may be one number");
  for (const std::string id : {"1,2E+02", "12,34,567"}) {
    refused({"a;b\n1;" + id + "\n", "b"}, "\"" + id + "\" may be one number");
  }
  refused({"a\tb\n1\t\"red\n2\t\"blue\" shoes\n", "a"}, "line 2: a quote is never closed");
  refused({"1\n2\n3 4\n5\n"}, "line 3: \"3 4\" has several ids");
  refused({"a,b\n\"x\ny\",2\n1,2\n3\n", "b"}, "line 5: \"3\" has 1 cell, where the trace has 2");
  refused({"a,b\n1,2\n1,2\n3,\"4\n", "b"}, "line 4: a quote is never closed");
  refused({"a,b\n1,2\n"}, "has 2 columns, and none was chosen");
  refused({"a,b\n1,2\n", "c"}, "has no column \"c\"");
  refused({"a,a\n1,2\n", "a"}, "columns 1 and 2 are both named \"a\"");
  refused({"1\n" + std::string(TraceReader::kMaxLineBytes + 1, '1')}, "line 2: is longer than");
  refused({std::string(2 * TraceReader::kMaxLineBytes, '1')}, "line 1: is longer than");
  refused({gzipped("1\n2\n").substr(0, 15)}, "gzip data is cut short");
  refused({.content = gzipped("1\n2\n") + "junk", .file = "t.gz"}, "gzip data is damaged");
  refused({"\xff\xfe"
           "7\0\n"s},
          "UTF-16 text is damaged");
  refused({"PAR1\x15"}, "is Parquet");
  refused({packed({1, 2}, 8)}, "is not text");
  refused({.content = packed({1, 0, 3}, 4), .file = "t.i64"}, "ends with 4 bytes");
  refused({.content = packed({1, -2}, 4), .file = "t.i32"}, "sample 2, column 1: id -2 is outside");
  refused({"", "", {.format = TraceFormat::kInt32, .width = -1}}, "a sample has -1 columns");
  refused({npy("<f4", "(1,)", packed({0}, 4))}, "type is \"<f4\"");
  refused({npy("<i4", "(3,)", packed({1, 2}, 4))}, "ends after 2 of the 3 samples");
  refused({npy("<i4", "(1,)", packed({1, 2}, 4))}, "data after the end");
  refused({npy("<i4", "(2, 2)", packed({1, 2, 3, 4}, 4), "True")}, "stored by columns");
  refused({npy("<i4", "(1, 1, 1)", packed({1}, 4))}, "3 dimensions");
  refused({npy("<i4", "(1, 9999999999)", "")}, "must have 1 to 100000");
  CHECK_THROWS_WITH(TraceReader("no/such/trace", {{"", 1}}), mentions("cannot open"));
}

TEST_CASE("a damaged trace gives rows of the table or an InputError") {
  const std::string original =
      GENERATE("user,item\n1,\"[7, 8]\"\n2,68fd1e64\n"s, gzipped("1,2\n3,4\n"),
               npy("<i2", "(2, 2)", packed({1, 2, 3, 4}, 2)));
  const testing::ScratchFolder folder;
  std::mt19937 random(5);
  for (int round = 0; round < 100; ++round) {
    std::string content = original;
    content[random() % content.size()] = static_cast<char>(random());
    if (round % 2 == 0) content.resize(random() % content.size());
    std::vector<ColumnIds> chunk(1);
    try {
      TraceReader(folder.write("trace", content), {{"1", 10}}).read(100, chunk);
    } catch (const InputError& error) {
      CHECK_THAT(error.what(), mentions("trace: "));
      continue;
    }
    CHECK(std::ranges::all_of(chunk[0].ids, [](std::int64_t id) { return id >= 0 && id < 10; }));
  }
}

}  // namespace
}  // namespace rowstow
