#include <bit>
#include <cmath>

#include "cases/files/atomic_file.h"
#include "cases/files/find_cases.h"
#include "cases/files/json.h"
#include "cases/files/safetensors.h"
#include "cases/generate/case_line.h"
#include "cases/recorded_case.h"
#include "reference/ops/ops.h"
#include "testing/errors.h"
#include "testing/paths.h"

namespace moecheck {
namespace {

namespace fs = std::filesystem;
using namespace std::string_literals;

class Files : public ::testing::Test {
 protected:
  fs::path write(std::string_view bytes) const {
    write_file_atomically(path, bytes);
    return path;
  }
  TensorFile read(const std::string& header, const std::string& data = "") const {
    const auto length = std::bit_cast<std::array<char, 8>>(uint64_t{header.size()});
    return read_safetensors(write(std::string(length.data(), 8) + header + data));
  }

  testing::TemporaryFolder folder;
  fs::path path = folder / "un fichier été";
};

std::string entry(std::string_view name, std::string_view dtype, std::string_view shape, int begin, int end) {
  return fmt::format(R"("{}":{{"dtype":"{}","shape":{},"data_offsets":[{},{}]}})", name, dtype, shape, begin,
                     end);
}
std::string one(std::string_view dtype, std::string_view shape, int end) {
  return "{" + entry("a", dtype, shape, 0, end) + "}";
}

TEST_F(Files, AreReplacedWholeAndThroughLinks) {
  fs::create_symlink(write("old"), folder / "link");
  const Tensor mapped = map_file(path);
  write_file_atomically(folder / "link", "new");
  EXPECT_EQ(read_text_file(path), "new");
  EXPECT_EQ(mapped.values<char>()[0], 'o');
  EXPECT_EQ(std::distance(fs::directory_iterator(folder.path()), {}), 2);
}

TEST_F(Files, LeaveNothingBehindWhenWritingFails) {
  fs::create_directory(path);
  EXPECT_REFUSED(write("text"), "cannot write it: Is a directory");
  EXPECT_EQ(std::distance(fs::directory_iterator(folder.path()), {}), 1);
}

TEST_F(Files, ThatCannotBeReadAreNamedForWhatTheyAre) {
  EXPECT_REFUSED(read_text_file(path), "No such file");
  EXPECT_REFUSED(read_text_file(folder.path()), "it is a folder");
  fs::create_symlink("blobs/gone", folder / "link");
  EXPECT_REFUSED(read_safetensors(folder / "link"), "links to blobs/gone, which is missing");
  write("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n");
  EXPECT_REFUSED(read_safetensors(path), "Git LFS pointer");
  EXPECT_REFUSED(read_json_file(path), "Git LFS pointer");
  EXPECT_REFUSED(read_safetensors(write("<!DOCTYPE html>")), "web page");
  fs::resize_file(path, kLargestTextFile + 1);
  EXPECT_REFUSED(read_text_file(path), "larger than the limit");
}

TEST_F(Files, SafetensorsRoundTripAndKnowWhenTheyAreCutOff) {
  const TensorMap tensors{{"a", Tensor::from_values(DType::U8, {3}, std::vector<uint8_t>{1, 2, 3})},
                          {"b \"é\"", Tensor::from_values(DType::I64, {}, std::vector<int64_t>{-7})},
                          {"empty", Tensor(DType::F32, {0, 4})}};
  const Metadata metadata{{"note", "two\nlines"}};
  write_safetensors(path, tensors, metadata, {{"a", "F8_E4M3"}});
  {
    const TensorFile file = read_safetensors(path);
    EXPECT_EQ(file.tensors, tensors);
    EXPECT_EQ(file.metadata, metadata);
    EXPECT_EQ(open_safetensors(path).tensors.at("a").stored_dtype, "F8_E4M3");
  }
  for (uintmax_t size = fs::file_size(path); size-- > 0;) {
    fs::resize_file(path, size);
    EXPECT_REFUSED(read_safetensors(path), "cut off");
  }
}

TEST_F(Files, SafetensorsMayBeAsLooseAsTheFormatsOwnReaderAllows) {
  EXPECT_TRUE(read("{}").tensors.empty());
  EXPECT_TRUE(read(" \n{\"__metadata__\":null}  ").metadata.empty());
  EXPECT_EQ(read(R"({"a":{"dtype":"U8","shape":[],"data_offsets":[0,1],"x":1}})", "x").tensors.at("a").size(),
            1);
  const std::string twice = "{" + entry("a", "U8", "[9]", 0, 9) + "," + entry("a", "U8", "[1]", 0, 1) + "}";
  EXPECT_EQ(read(twice, "x").tensors.at("a").size(), 1);
  EXPECT_EQ(read(one("F4", "[2,8]", 8), "12345678").tensors.at("a").shape(), (Shape{2, 4}));
  EXPECT_EQ(read(one("F4", "[2,3]", 3), "123").tensors.at("a").shape(), Shape{3});
  EXPECT_EQ(read(one("F6_E2M3", "[4]", 3), "123").tensors.at("a").shape(), Shape{3});
}

TEST_F(Files, SafetensorsMayBeUnaligned) {
  for (const std::string padding : {"", " ", "  ", "   "}) {
    const Tensor tensor = read(one("I32", "[1]", 4) + padding, "\x01\x02\0\0"s).tensors.at("a");
    EXPECT_EQ(reinterpret_cast<uintptr_t>(tensor.bytes().data()) % 4, 0U);
    EXPECT_EQ(tensor.values<int32_t>()[0], 0x201);
  }
}

TEST_F(Files, SafetensorsThatBreakTheFormatAreRefused) {
  EXPECT_REFUSED(read_safetensors(write("\x01\xE1\xF5\x05\0\0\0\0{}"s)), "the limit is 100000000");
  EXPECT_REFUSED(read(""), "empty");
  EXPECT_REFUSED(read("{}\0"s), "zero bytes");
  EXPECT_REFUSED(read("[]"), "must be a JSON object");
  EXPECT_REFUSED(read("{}{}"), "not valid JSON");
  EXPECT_REFUSED(read("{\"\xFF\":1}"), "UTF-8");
  EXPECT_REFUSED(read(R"({"__metadata__":{"a":NaN}})"), "not valid JSON");
  EXPECT_REFUSED(read(R"({"__metadata__":{"a":1}})"), "must be a string");
  EXPECT_REFUSED(read(one("F8", "[1]", 1), "x"), "unknown dtype");
  EXPECT_REFUSED(read(one("u8", "[1]", 1), "x"), "spelled 'U8'");
  EXPECT_REFUSED(read(one("U8", "[1.0]", 1), "x"), "not an unsigned integer");
  EXPECT_REFUSED(read(one("U8", "[-1]", 1), "x"), "not an unsigned integer");
  EXPECT_REFUSED(read(one("U8", "[4294967296,4294967296]", 0)), "too large");
  EXPECT_REFUSED(read(one("F4", "[3]", 2), "xx"), "whole bytes");
  EXPECT_REFUSED(read(one("U16", "[1]", 1), "x"), "takes 2 bytes");
  EXPECT_REFUSED(read(one("U8", "[1]", 1), "xx"), "1 bytes after its last tensor");
  EXPECT_REFUSED(read("{" + entry("a", "U8", "[1]", 1, 0) + "}", "x"), "a begin and an end");
  EXPECT_REFUSED(read("{" + entry("a", "U8", "[1]", 1, 2) + "}", "xx"), "a hole");
  EXPECT_REFUSED(read("{" + entry("a", "U8", "[2]", 0, 2) + "," + entry("b", "U8", "[1]", 1, 2) + "}", "xx"),
                 "an overlap");
}

TEST_F(Files, JsonReadsAsPeopleSaveIt) {
  const Params clean{{"a", "é//,]😀"}, {"b", "1,2"}};
  const std::u16string wide = u"{\"a\": \"é//,]😀\", \"b\": [1, 2]}";
  const std::string little(reinterpret_cast<const char*>(wide.data()), 2 * wide.size());
  std::string big = little;
  for (size_t i = 0; i < big.size(); i += 2) std::swap(big[i], big[i + 1]);
  for (const std::string& text :
       {"\xEF\xBB\xBF{\"a\": \"é//,]😀\",\r\n\"b\": [1, 2]}\r\n"s,
        "// one\r\n{\"a\": /* \" */ \"é//,]😀\", // two\n\"b\": [1, 2,], // three\n}"s,
        R"({"a": "é//,]😀", "b": [1, 2], "b": [1, 2], "c": null})"s, "\xFF\xFE" + little, "\xFE\xFF" + big,
        little, big}) {
    EXPECT_EQ(read_params_file(write(text)), clean);
  }
}

TEST(Json, TakesPythonsSpecialFloats) {
  const Params params = params_from_json_text(
      R"({"a": Infinity, "b": -Infinity, "c": NaN, "d": {"__float__": "Infinity"}, "e": "\"NaN"})");
  EXPECT_EQ(params.real("a"), INFINITY);
  EXPECT_EQ(params.real("b"), -INFINITY);
  EXPECT_TRUE(std::isnan(params.real("c")));
  EXPECT_EQ(params.real("d"), INFINITY);
  EXPECT_EQ(params.text("e"), "\"NaN");
}

TEST(Json, ErrorsNameTheSourceTheLineAndTheCause) {
  EXPECT_REFUSED(parse_json("/*\n*/{\r\n\"a\" 1}", "f.json"),
                 "f.json, line 3: this is not valid JSON: Missing a colon");
  EXPECT_REFUSED(parse_json("{\"a\": 1,\n\"a\": 2\n}", "f"),
                 "line 3: the key 'a' is given twice, as 1 and as 2");
  EXPECT_REFUSED(parse_json("[,]", "f"), "not valid JSON");
  EXPECT_REFUSED(parse_json("{} /* open", "f"), "not valid JSON");
  EXPECT_REFUSED(parse_json("// nothing", "f"), "f, line 1: it is empty");
  EXPECT_REFUSED(parse_json("\xFF\xFE\"\0\0\xD8"s, "f"), "not UTF-8");
  EXPECT_REFUSED(parse_json("{\n# why\n}", "f"), "line 2: a comment starts with //");
  EXPECT_REFUSED(parse_json("{}\0{}"s, "f"), "zero bytes");
  EXPECT_REFUSED(parse_json("[NInf]", "f"), "no number");
  EXPECT_REFUSED(parse_json(std::string(100'000, '['), "f"), "nested deeper than the limit");
  EXPECT_REFUSED(parse_json(R"({"a\u0000b": 1})", "f"), "'a?b' holds \\u0000");
  EXPECT_REFUSED(params_from_json_text(R"({"a": "1"})").integer("a"), "not the text '1'");
  EXPECT_REFUSED(params_from_json_text("[1]"), "must be an object");
  EXPECT_REFUSED(params_from_json_text(R"({"a": [[1]]})"), "only names and numbers");
  EXPECT_REFUSED(params_from_json_text(R"({"a.b": 1, "a": {"b": 2}})"), "given twice");
}

TEST(Json, HoldsOnlySoManyValues) {
  std::string text = "[";
  for (size_t i = 0; i < kMostJsonValues; ++i) text += "0,";
  EXPECT_REFUSED(parse_strict_json(text + "0]", "f"), "more than the limit of 4000000 values");
}

TEST(Json, ParamsRoundTrip) {
  const Params params{{"flag", true},     {"whole", int64_t{INT64_MIN}}, {"real", 2.0}, {"tenth", 0.1},
                      {"far", -HUGE_VAL}, {"routing.score", "a\"b\n"}};
  EXPECT_EQ(params_from_json_text(to_json_text(params)), params);
  EXPECT_EQ(params_from_json_text(to_json_text(params, true)), params);
  EXPECT_EQ(params_from_json_text(R"({"a": {"b": {"c": 1}}})").integer("a.b.c"), 1);
}

TEST_F(Files, CasesOfEveryOpRoundTrip) {
  for (const char* line :
       {"scheme=nvfp4 shared=separate ep=2 ep_rank=1 row_padding=8 sample=4", "data=lattice", "op=route",
        "op=quantize scheme=fp8_block", "op=gemm scheme=int8", "op=activation"}) {
    SCOPED_TRACE(line);
    const Case original = generate(parse_case_line(line));
    const TensorMap outputs{{"out", Tensor(DType::F32, {2})}};
    write_case_file(path, original, outputs);
    const Case replayed = read_case_file(path);
    EXPECT_EQ(to_params(replayed.problem), to_params(original.problem));
    EXPECT_EQ(replayed.problem.inputs, original.problem.inputs);
    EXPECT_EQ(all_tensors(replayed.problem), all_tensors(original.problem));
    EXPECT_EQ(replayed.recorded, outputs);
    EXPECT_EQ(std::tie(replayed.lattice, replayed.row_padding, replayed.sampled_rows),
              std::tie(original.lattice, original.row_padding, original.sampled_rows));
  }
}

TEST_F(Files, CasesKeepTheirInputsAndRefuseWhatTheyDoNotKnow) {
  Case original = generate(parse_case_line("tokens=2"));
  write_case_file(path, original, {{"topk_ids", Tensor(DType::I32, {1})}});
  EXPECT_EQ(read_case_file(path).problem.inputs, original.problem.inputs);
  write_case_file(folder / "other", original, {});
  EXPECT_NE(read_case_file(path).weights_id, read_case_file(folder / "other").weights_id);

  write_safetensors(path, all_tensors(original.problem),
                    {{"op", "moe_layer"}, {"params", R"({"scheme": "bf16", "limti": 7})"}});
  EXPECT_REFUSED(read_case_file(path), "did you mean 'limit'");
  write_safetensors(path, {}, {{"op", "moe_layer"}, {"format", "2"}});
  EXPECT_REFUSED(read_case_file(path), "case format '2'");
  write_safetensors(path, {}, {{"op", "sf_swizzle"}});
  EXPECT_REFUSED(read_case_file(path), "'moecheck verify' checks it");
  write_safetensors(path, {}, {});
  EXPECT_REFUSED(read_case_file(path), "holds no case");
}

TEST(Vectors, OpenAsCasesWithoutTheirAnswers) {
  SKIP_WITHOUT_VECTORS();
  for (const char* folder : {"kernels", "pipelines", "routing"}) {
    for (const fs::path& path : find_cases(testing::vectors_dir() / folder)) {
      SCOPED_TRACE(path);
      const Case recorded = read_case_file(path);
      EXPECT_GT(to_params(recorded.problem).integer("experts"), 0);
      EXPECT_FALSE(recorded.recorded.empty());
      for (const auto& [name, tensor] : recorded.recorded) EXPECT_FALSE(recorded.problem.find(name));
      for (const char* key :
           {"round", "combine", "unit", "x_quant", "weight_format", "ordered", "routing.ordered"}) {
        EXPECT_FALSE(to_params(recorded.problem).has(key));
      }
    }
  }
}

}  // namespace
}  // namespace moecheck
