#include <fmt/format.h>

#include "rowstow/spec/error.hpp"
#include "rowstow/spec/io.hpp"
#include "support/catch.hpp"
#include "support/files.hpp"

using namespace rowstow;
using namespace rowstow::testing;

namespace {

std::string spec_with_tables(const std::string& tables) {
  return fmt::format(R"({{"topology": {{"hardware": "h100-80gb", "world_size": 4}},
    "training": {{"batch_size": 64, "optimizer": "sgd"}}, "tables": {}}})",
                     tables);
}

Spec from_sheet(const std::string& sheet, const std::string& reference = R"("t.csv")") {
  const ScratchFolder folder;
  folder.write("t.csv", sheet);
  return load_spec(folder.write("spec.json", spec_with_tables(reference)));
}

constexpr const char* kHeader = "name;num_embeddings;embedding_dim;pooling_factor\n";

}  // namespace

TEST_CASE("a sheet as people save it reads as the list of its tables") {
  const Spec expected = parse_spec(spec_with_tables(R"([
    {"name": "user", "num_embeddings": 40000000, "embedding_dim": 128, "pooling_factor": 2.5},
    {"name": "товар", "num_embeddings": 1500, "embedding_dim": 16}])"));
  const std::string sheet = GENERATE(
      as<std::string>{},
      "name,num_embeddings,embedding_dim,pooling_factor\nuser,40000000,128,2.5\nтовар,1500,16,",
      "\xEF\xBB\xBFName,Num Embeddings,EMBEDDING_DIM,Pooling factor\r\n"
      "user,\"40,000,000\",128,2.5\r\n,,,\r\n\r\nтовар,\"1,500\",16,\r\n",
      "Tables, third quarter;;;\n\nname;rows;dim;pooling_factor\n"
      "user;40.000.000;128;2,5\nтовар;1.500;16;\n",
      "name\trows\twidth\tpooling_factor\t# owner\n"
      "user\t40\u202f000\u202f000\t128\t2,5\tads\nтовар\t1'500\t16\t\t\n",
      "dim | name | rows | pooling_factor\n128 | user | 4E+07 | 2.5\n16.0 | товар | 1.5K |\n",
      ",name,rows,dim,pooling_factor\n0,user,40000000,128,2.5\n1,товар,1500,16,\n",
      "name,rows,dim,\"Pooling\r\nfactor\",notes\nuser,40M,128,2.5,\"two\nlines\"\n# a remark\n"
      "товар,1500,16,,7\n",
      "name,rows,dim,Pooling\u00a0factor\nuser,40M,128,2.5\nтовар,1500,16\n",
      "name,rows,dim,pooling_factor\ruser,\"4,00,00,000\",128,2.5\rтовар,1500,16,\r");
  INFO(sheet);
  CHECK(from_sheet(sheet) == expected);
}

TEST_CASE("a sheet's columns reach access, constraints and flags") {
  const Table table =
      from_sheet(
          "name,rows,dim,zipf,weighted,dtype,sharding_types,ranks,"
          "min_cache_load_factor\n"
          "\"a \"\"b\"\", c\",1000,8,1.1,Yes,FP16,\"ROW_WISE, table_wise\",0 2,5%\n")
          .tables.at(0);
  CHECK(table.name == "a \"b\", c");
  CHECK(table.access == Access{.zipf = 1.1});
  CHECK(table.weighted);
  CHECK(table.data_type == DataType::kFp16);
  CHECK(table.constraints ==
        Constraints{.sharding_types = {ShardingType::kTableWise, ShardingType::kRowWise},
                    .min_cache_load_factor = 0.05,
                    .ranks = {0, 2}});
}

TEST_CASE("a sheet takes lists as pandas and the report write them") {
  const Spec spec = from_sheet(
      "name,rows,dim,sharding_types,ranks\na,9,8,\"['row_wise', 'table_wise']\",0-1 3\n");
  CHECK(spec.tables.at(0).constraints ==
        Constraints{.sharding_types = {ShardingType::kTableWise, ShardingType::kRowWise},
                    .ranks = {0, 1, 3}});
}

TEST_CASE("a table as large as those above it is no sum") {
  CHECK(from_sheet("name,rows,dim\na,1M,8\nb,1M,8\nc,2M,8\n").tables.size() == 3);
}

TEST_CASE("a count has three decimals only if the spec says so") {
  const std::string sheet = "name,rows,dim\na,500.000,8\n";
  CHECK_THROWS_WITH(from_sheet(sheet), mentions("ambiguous"));
  CHECK(from_sheet(sheet, R"({"file": "t.csv", "decimal_mark": "."})").tables[0].num_embeddings ==
        500);
  CHECK(from_sheet(sheet, R"({"file": "t.csv", "decimal_mark": ","})").tables[0].num_embeddings ==
        500'000);
}

TEST_CASE("a number that reads two ways is refused until the spec names the decimal mark") {
  const std::string sheet = std::string(kHeader) + "t;1000;8;1,250\n";
  CHECK_THROWS_WITH(from_sheet(sheet), mentions("line 2, pooling_factor") && mentions("ambiguous"));
  const auto factor = [&](const char* mark) {
    const auto reference = fmt::format(R"({{"file": "t.csv", "decimal_mark": "{}"}})", mark);
    return from_sheet(sheet, reference).tables.at(0).pooling_factor;
  };
  CHECK(factor(",") == 1.25);
  CHECK(factor(".") == 1250);
}

TEST_CASE("a bad sheet is refused with its line and the cause") {
  const std::string header = kHeader;
  const std::vector<std::pair<std::string, std::string>> cases{
      {"", "no header"},
      {"PK\x03\x04", "a workbook"},
      {header, "no table stands under the header"},
      {"name,rows,dim,poling\n", "line 1, column \"poling\": unknown heading"},
      {"name,rows,num_embeddings\n", "a second column of num_embeddings"},
      {header + "a;9;8;1\n\nb;0;8;1\n", "t.csv: line 4, num_embeddings = 0"},
      {header + "a;9;;1\n", "line 2, embedding_dim: is required"},
      {header + "a;12,34,5;8;1\n", "separators do not stand between thousands"},
      {header + "a;#REF!;8;1\n", "line 2, num_embeddings"},
      {header + "\"a;9;8;1\n", "line 2: a quote is never closed"},
      {header + "caf\xE9;9;8;1\n", "not UTF-8"},
      {header + "a;9;8;1\nTotal;9;8;1\n", "looks like a sum"},
      {header + "a;9;8;1\nb;5;4;1\nSumme;14;12;\nc;5;4;1\n", "line 4: \"Summe\" looks like a sum"},
      {header + "a;9;8;1\nb;5;4;1\nTotal:;14;6;\nMean;7;6;1\n", "line 4: \"Total:\" looks like"},
      {header + "a;500.000;8;1.05\n", "ambiguous"},
      {header + "a;9;8;1\nb;500;1", "line 3: the file seems to be cut off"},
      {header + "# of clicks;9;8;1\n", "line 2: may be a comment or a table"},
      {"name,rows,dim\na,5,8\n\nname,rows,dim,zipf\nc,6,8,1.1\n", "line 4: a second header"},
      {"name,rows,dim,notes\na,5,8,\"big\nb,6,8,\"small\" one\n",
       "line 2: a quote is never closed"},
      {"name,rows,dim,notes\na,5,8,\"\nb,6,8,\"\n", "line 2: a quote is never closed"},
      {"name,dim,rows,notes\na,8,500,000\n", "\"500,000\" may be one number"},
      {"name,rows,dim\na,1,000,8\n", "line 2: \"8\" stands in a column without a heading"},
      {header + std::string(70'000, 'a'), "longer than the limit"}};
  for (const auto& [sheet, expected] : cases) {
    CHECK_THROWS_WITH(from_sheet(sheet), mentions(expected));
  }
}

TEST_CASE("a setting can name the sheet, and later ones edit its tables") {
  const ScratchFolder folder;
  const std::string sheet = folder.write("t.csv", std::string(kHeader) + "a;9;8;1\n");
  const Spec spec = parse_spec(spec_with_tables("[]"),
                               {.settings = {"tables=" + sheet, "tables[a].num_embeddings=x2"}});
  CHECK(spec.tables.at(0).num_embeddings == 18);
}

TEST_CASE("a sheet says which tables are hashed, and how many keys they expect") {
  const Spec spec = from_sheet(
      "name,rows,dim,Expected keys (M),hashing\na,9,8,,yes\nb,9,8,,no\nc,9,8,,\nd,9,8,1.5,\n");
  CHECK(spec.tables[0].hashing == Hashing{});
  CHECK(!spec.tables[1].hashing);
  CHECK(!spec.tables[2].hashing);
  CHECK(spec.tables[3].hashing == Hashing{.expected_keys = 1'500'000});
  CHECK(parse_spec(to_stated_json(spec)) == spec);
  CHECK_THROWS_WITH(from_sheet("name,rows,dim,hashing,expected_keys\na,9,8,no,5\n"),
                    mentions("line 2: has expected_keys, but is not hashed"));
}
