#include <iostream>
#include <vector>

#include "confirm/command.h"
#include "confirm/cuda/cuda_device.h"

int main(int argc, char** argv) {
  using namespace moecheck::confirm;
  const std::vector<std::string> arguments(argv + 1, argv + argc);
  return static_cast<int>(run_command(arguments, open_cuda_device, std::cout, std::cerr));
}
