#include "cases/files/vector_file.h"

#include "cases/files/about_file.h"
#include "cases/files/json.h"
#include "reference/core/error.h"

namespace moecheck {
namespace {

void separate_outputs(VectorFile& file) {
  const auto listed = file.metadata.find("outputs");
  if (listed == file.metadata.end()) return;
  const Json names = parse_json(listed->second, "its metadata 'outputs'");
  for (const Json& item : items(names, "its metadata 'outputs'")) {
    const auto* name = as<std::string>(item);
    if (name == nullptr) refuse("its metadata 'outputs' must list the names of tensors");
    file.outputs.insert(file.inputs.extract(*name));
    file.outputs.insert(file.inputs.extract(*name + "_defined"));
    if (!file.outputs.contains(*name))
      refuse("it lists the output '{}', but holds no such tensor", printable(*name));
  }
}

}  // namespace

Params VectorFile::metadata_params(std::string_view key) const {
  const auto found = metadata.find(key);
  if (found == metadata.end()) return {};
  return params_from_json_text(found->second, fmt::format("its metadata '{}'", key));
}

VectorFile read_vector_file(const std::filesystem::path& path) {
  return about_file(path, [&] {
    TensorFile stored = read_safetensors(path);
    if (!stored.metadata.contains("op")) {
      refuse(
          "its metadata names no 'op', so it holds no case; for a model's weights, give the folder that has "
          "its config.json");
    }
    VectorFile file{
        .op = stored.metadata["op"], .inputs = std::move(stored.tensors), .metadata = stored.metadata};
    file.params = file.metadata_params("params");
    separate_outputs(file);
    return file;
  });
}

}  // namespace moecheck
