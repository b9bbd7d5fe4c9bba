#include "harness/backend/locate.h"

#include <algorithm>
#include <cstdlib>
#include <fstream>

#include "reference/core/error.h"
#include "reference/core/names.h"

namespace moecheck {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kPython = "python:";

BackendLocation plugin_location(std::string_view spec, const fs::path& library) {
  return {std::string(spec), {worker_program().string(), "serve", fs::absolute(library).string()}};
}

// A wheel puts lib/moecheck inside the package; other builds put the package inside lib/moecheck.
fs::path python_launcher() {
  const fs::path runtime = runtime_dir();
  for (const fs::path& package : {runtime / "python" / "moecheck", runtime.parent_path().parent_path()}) {
    if (fs::exists(package / "_launch.py")) return package / "_launch.py";
  }
  refuse("moecheck's Python package is missing from {}: build or install moecheck again", runtime.string());
}

BackendLocation python_location(std::string_view spec) {
  const std::string_view rest = spec.substr(kPython.size());
  const size_t colon = rest.rfind(':');
  if (colon == std::string_view::npos || colon == 0 || colon + 1 == rest.size()) {
    refuse("'{}' must have the form python:FILE_OR_MODULE:FUNCTION, such as python:my_kernel.py:moe", spec);
  }
  std::string source(rest.substr(0, colon));
  const char* chosen = std::getenv("MOECHECK_PYTHON");
  const std::string interpreter = chosen != nullptr && *chosen != '\0' ? chosen : "python3";
  // moecheck.check() in Python is itself the worker, and a relay hands it each connection.
  if (const char* caller = std::getenv("_MOECHECK_CALLER")) {
    return {std::string(spec),
            {interpreter, "-I", "-S", (python_launcher().parent_path() / "_relay.py").string(), caller,
             source, std::string(rest.substr(colon + 1))}};
  }
  if (source.ends_with(".py") || source.find('/') != std::string::npos) {
    if (!fs::is_regular_file(source)) refuse("backend '{}': there is no file {}", spec, source);
    source = fs::absolute(source).string();
  }
  return {std::string(spec),
          {interpreter, "-u", python_launcher().string(), source, std::string(rest.substr(colon + 1))}};
}

}  // namespace

fs::path runtime_dir() {
  const fs::path here = fs::read_symlink("/proc/self/exe").parent_path();
  const fs::path beside = here / "lib" / "moecheck";
  return fs::is_directory(beside) ? beside : here.parent_path() / "lib" / "moecheck";
}

fs::path worker_program() { return runtime_dir() / "moecheck-worker"; }

std::vector<std::string> built_in_backends() {
  std::vector<std::string> names;
  std::error_code missing;
  for (const fs::directory_entry& entry : fs::directory_iterator(runtime_dir(), missing)) {
    if (entry.path().extension() == ".so") names.push_back(entry.path().stem().string());
  }
  std::ranges::sort(names);
  return names;
}

std::vector<std::string> adapter_backends() {
  std::ifstream table(python_launcher().parent_path() / "adapters" / "names.txt");
  std::vector<std::string> names;
  for (std::string line; std::getline(table, line);) names.push_back(line.substr(0, line.find(' ')));
  return names;
}

BackendLocation locate_backend(std::string_view spec) {
  if (spec.starts_with(kPython)) return python_location(spec);
  if (spec.ends_with(".py") || spec.find(".py:") != std::string_view::npos) {
    refuse("a Python backend is named python:FILE:FUNCTION, not '{}'", spec);
  }
  if (spec.ends_with(".c") || spec.ends_with(".cpp") || spec.ends_with(".cu") || spec.ends_with(".hip")) {
    refuse("'{}' is source code; compile it with -shared -fPIC, and name the .so file", spec);
  }
  if (spec.ends_with(".so") || spec.find('/') != std::string_view::npos) {
    if (!fs::is_regular_file(spec)) refuse("there is no backend library {}", spec);
    return plugin_location(spec, spec);
  }
  std::vector<std::string> names = built_in_backends();
  for (const std::string& name : names) {
    if (same_name(name, spec)) return plugin_location(name, runtime_dir() / (name + ".so"));
  }
  for (const std::string& name : adapter_backends()) {
    if (same_name(name, spec))
      return {name, python_location("python:moecheck.adapters._by_name:" + name).command};
    names.push_back(name);
  }
  refuse_unknown("backend", spec, names);
}

}  // namespace moecheck
