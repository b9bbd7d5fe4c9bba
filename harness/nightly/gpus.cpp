#include "harness/nightly/gpus.h"

#include <algorithm>
#include <cstdlib>
#include <fstream>

#include "harness/nightly/child.h"
#include "reference/core/names.h"

namespace moecheck {
namespace {

Words listed_in(const char* variable) {
  const char* value = std::getenv(variable);
  Words ids = split_list(value != nullptr ? value : "");
  std::erase(ids, "");
  return ids;
}

// AMD's driver lists processors too, with no SIMD units.
int64_t count_amd_gpus() {
  int64_t count = 0;
  std::error_code absent;
  for (const auto& node : std::filesystem::directory_iterator("/sys/class/kfd/kfd/topology/nodes", absent)) {
    std::ifstream properties(node.path() / "properties");
    for (std::string name, value; properties >> name >> value;)
      count += name == "simd_count" && value != "0" ? 1 : 0;
  }
  return count;
}

}  // namespace

int64_t count_gpus() {
  for (const char* variable : {"CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"}) {
    if (const Words visible = listed_in(variable); !visible.empty()) return std::ssize(visible);
  }
  const std::optional<Words> listed = lines_printed_by({"nvidia-smi", "-L"});
  const auto is_gpu = [](const std::string& line) { return line.starts_with("GPU "); };
  return std::max<int64_t>(listed ? std::ranges::count_if(*listed, is_gpu) : count_amd_gpus(), 1);
}

Words processes_on_gpus(int64_t count) {
  Words ids = listed_in("CUDA_VISIBLE_DEVICES");
  if (ids.empty()) {
    for (int64_t i = 0; i < count; ++i) ids.push_back(std::to_string(i));
  }
  ids.resize(std::min(count, std::ssize(ids)));
  Words processes = lines_printed_by({"nvidia-smi", "--query-compute-apps=pid", "--format=csv,noheader",
                                      "--id=" + join(ids)})
                        .value_or(Words());
  std::erase_if(processes, [](const std::string& line) {
    return line.find_first_not_of("0123456789") != std::string::npos;
  });
  return processes;
}

}  // namespace moecheck
