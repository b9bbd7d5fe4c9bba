// The moecheck-confirm command, for any kind of device.
#pragma once

#include <functional>
#include <iosfwd>
#include <memory>
#include <span>
#include <string>

#include "confirm/device.h"
#include "confirm/effort.h"

namespace moecheck::confirm {

enum class Exit : uint8_t { Agreed, Differed, BadArguments, NoDevice };

// Prints a row for each function and instruction as soon as it is compared, and then a summary.
Exit compare_all(Device& device, const Effort& effort, std::ostream& out);

// `open_device` takes the number that --device gives, and throws std::runtime_error if there is none.
Exit run_command(std::span<const std::string> arguments,
                 const std::function<std::unique_ptr<Device>(int)>& open_device, std::ostream& out,
                 std::ostream& errors);

}  // namespace moecheck::confirm
