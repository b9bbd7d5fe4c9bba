#pragma once

#include <span>

namespace moecheck {

// Becomes the program that compares the NVIDIA models with the GPU, which is apart because it links CUDA.
// `arguments` ends with a null.
[[noreturn]] void run_confirm(std::span<char*> arguments);

}  // namespace moecheck
