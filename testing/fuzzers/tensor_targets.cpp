// Safetensors files, and the cases that they hold.
#include <algorithm>
#include <bit>
#include <cstring>

#include "cases/files/json.h"
#include "cases/files/safetensors.h"
#include "cases/generate/case_line.h"
#include "cases/recorded_case.h"
#include "reference/ops/ops.h"
#include "testing/fuzzers/target.h"

namespace moecheck {
namespace {

constexpr int64_t kMostData = 1 << 16;

std::string with_length(std::string_view header) {
  const auto length = std::bit_cast<std::array<char, 8>>(uint64_t{header.size()});
  return std::string(length.data(), length.size()).append(header);
}

// Gives each tensor the offsets that its shape calls for, and returns the size of the data.
int64_t place_tensors(Json& header) {
  int64_t end = 0;
  auto* members = header.get_ptr<Json::object_t*>();
  if (members == nullptr) return end;
  for (auto& [name, entry] : *members) {
    const auto* dtype = as<std::string>(member(entry, "dtype"));
    if (dtype == nullptr) continue;
    Shape shape;
    for (const Json& extent : items(member(entry, "shape"), "shape")) {
      shape.push_back(as<int64_t>(extent) != nullptr ? *as<int64_t>(extent) : -1);
    }
    const int64_t begin = end;
    end += element_count(shape) * static_cast<int64_t>(byte_width(parse_dtype(*dtype)));
    if (end > kMostData) refuse("too large to be quick");
    entry.emplace("data_offsets", Json::array({begin, end}));
  }
  return end;
}

// Chance seldom changes a shape, its offsets and the file's length together. So the input is a header without
// offsets, a line end, and bytes that are repeated to fill the tensors.
std::string well_formed_file(std::string_view input) {
  const size_t line_end = std::min(input.find('\n'), input.size());
  Json header = parse_strict_json(input.substr(0, line_end), "header");
  const int64_t size = place_tensors(header);
  std::string data(input.substr(std::min(line_end + 1, input.size())));
  if (data.empty()) data = "<";
  while (std::ssize(data) < size) data += data;
  return with_length(to_json_text(header)) + data.substr(0, size);
}

void touch_tensors(std::string_view file) {
  // A copy on the heap, unlike a mapped file, has an end that ASan guards.
  const Tensor bytes = Tensor::from_bytes(DType::U8, {std::ssize(file)}, std::as_bytes(std::span(file)));
  const std::optional<StoredTensors> stored = unless_refused([&] { return index_safetensors(bytes); });
  if (!stored) return;
  for (const auto& [name, tensor] : stored->tensors) {
    require(tensor.read().clone() == tensor.read(), "a tensor can be read");
    const Shape& shape = tensor.type.shape;
    if (!shape.empty() && shape[0] > 0) tensor[shape[0] - 1].read().clone();
  }
}

void fuzz_safetensors(std::string_view input) {
  if (!input.starts_with('{')) return touch_tensors(input);
  const size_t line_end = std::min(input.find('\n'), input.size());
  touch_tensors(
      with_length(input.substr(0, line_end)).append(input.substr(std::min(line_end + 1, input.size()))));
}

Seeds safetensors_seeds() {
  Seeds seeds{"PK\x03\x04....", "<!DOCTYPE html>"};
  for (const auto& [dtype, bytes] : std::map<std::string, int>{
           {"BOOL", 8}, {"F4", 4}, {"F6_E2M3", 6}, {"F8_E4M3", 8}, {"BF16", 16}, {"F32", 32}, {"C64", 64}}) {
    const std::string header =
        fmt::format(R"({{"__metadata__":{{"k":"v"}},"a":{{"dtype":"U8","shape":[],"data_offsets":[0,1]}},)"
                    R"("b":{{"dtype":"{}","shape":[2,4],"data_offsets":[1,{}]}},)"
                    R"("c":{{"dtype":"I64","shape":[72057594037927936,0],"data_offsets":[1,1]}}}})",
                    dtype, 1 + bytes);
    const std::string data(1 + bytes, 'x');
    seeds.insert(seeds.end(), {with_length(header) + data, fmt::format("{}\n{}", header, data)});
  }
  return seeds;
}

// A case that is accepted also runs, since its ids and maps index memory.
void fuzz_case_file(std::string_view input) {
  unless_refused([&] {
    const Problem problem = read_case_file(as_file(well_formed_file(input))).problem;
    TensorTypes sizes = output_types(problem);
    sizes.merge(stage_types(problem));
    for (auto& [name, type] : sizes)
      std::ranges::replace(type.shape, 0, 1);  // empty rows are still looped over
    return byte_size(sizes) <= kMostData ? run_op(problem, {}) : TensorMap();
  });
}

std::string case_file_seed(std::string_view line) {
  const Problem problem = generate(parse_case_line(line)).problem;
  Json header{{"__metadata__", json_of(Params{{"format", "1"},
                                              {"op", to_params(problem).text("op")},
                                              {"params", to_json_text(to_params(problem))},
                                              {"outputs", "[]"},
                                              {"options", R"({"row_padding":0})"}})}};
  std::string data;
  // Small tensors first: those that index others.
  const TensorMap all = all_tensors(problem);
  std::vector<std::pair<std::string, Tensor>> tensors(all.begin(), all.end());
  std::ranges::sort(tensors, {}, [](const auto& entry) { return entry.second.bytes().size(); });
  for (const auto& [name, tensor] : tensors) {
    header[name] = {{"dtype", to_string(tensor.dtype())}, {"shape", tensor.shape()}};
    if (data.size() < 256)
      data.append(reinterpret_cast<const char*>(tensor.bytes().data()), tensor.bytes().size());
  }
  return to_json_text(header) + "\n" + data.substr(0, 256);
}

Seeds case_file_seeds() {
  Seeds seeds;
  for (const char* words :
       {"bf16", "fp16 route=logits expert_bias=true", "fp8_tensor scales=static split_scales=true",
        "fp8_channel ep=2 ids=int64", "mxfp4 shared=gated", "nvfp4 unsummed=true", "int8 route=router",
        "int4_a16 group_size=32 zero_points=true", "mxfp8 shared=fused", "bf16 route=logits vocabulary=4"}) {
    seeds.push_back(case_file_seed(fmt::format("{} experts=2 hidden=32 intermediate=32 tokens=2", words)));
  }
  for (const char* line :
       {"op=route experts=8 tokens=2 bias=small routing.n_group=2 routing.topk_group=1",
        "op=quantize fp8_block hidden=8 tokens=2", "op=gemm nvfp4 hidden=32 intermediate=2 tokens=2",
        "op=gemm fp8_block hidden=16 intermediate=2 tokens=2", "op=activation intermediate=4 tokens=2",
        "op=layout bf16 experts=2 hidden=32 intermediate=32"}) {
    seeds.push_back(case_file_seed(line));
  }
  return seeds;
}

}  // namespace

std::vector<FuzzTarget> tensor_targets() {
  return {{"safetensors", fuzz_safetensors, safetensors_seeds},
          {"case_file", fuzz_case_file, case_file_seeds}};
}

}  // namespace moecheck
