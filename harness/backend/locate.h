// From what the user typed after --backend to the process that serves it.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

namespace moecheck {

struct BackendLocation {
  std::string spec;                  // as --backend takes it
  std::vector<std::string> command;  // starts its worker
};

// lib/moecheck, beside this program or one folder up: the worker and the built-in backends.
std::filesystem::path runtime_dir();
std::filesystem::path worker_program();

// The plug-ins in runtime_dir(), sorted by name.
std::vector<std::string> built_in_backends();

// The Python adapters to other libraries. They run only when asked for by name.
std::vector<std::string> adapter_backends();

// Takes a built-in or adapter name, the path of a shared library, or python:FILE_OR_MODULE:FUNCTION. Refuses
// an unknown name and a missing file.
BackendLocation locate_backend(std::string_view spec);

}  // namespace moecheck
