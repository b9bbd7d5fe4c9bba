#include "confirm/command.h"

#include <charconv>
#include <ostream>

#include "confirm/functions.h"
#include "confirm/instructions.h"
#include "reference/core/error.h"
#include "reference/core/names.h"
#include "reference/core/parallel.h"

namespace moecheck::confirm {
namespace {

constexpr std::string_view kHelp = R"(Usage: moecheck confirm [--device N] [--threads N] [--quick]

Compares the reference's models of NVIDIA's approximate functions and matrix units with a GPU, bit for bit.

  --device N    the CUDA device (default 0)
  --threads N   CPU threads for the models (default: all)
  --quick       a sample of the inputs, in a few seconds
  --help        this text

Exit status: 0 all that ran agrees, 1 a difference, 2 bad arguments, 3 no device that it can use.
)";

struct Options {
  int device = 0;
  int threads = thread_count();
  bool quick = false;
  bool help = false;
};

int read_count(std::string_view flag, std::string_view text, int lowest) {
  constexpr int kHighest = 1024;
  int number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc() || end != text.data() + text.size() || number < lowest || number > kHighest) {
    refuse("{} needs a whole number from {} to {}, not '{}'", flag, lowest, kHighest, printable(text));
  }
  return number;
}

Options read_options(std::span<const std::string> arguments) {
  Options options;
  for (size_t i = 0; i < arguments.size(); ++i) {
    const std::string_view argument = arguments[i];
    const std::string_view flag = argument.substr(0, argument.find('='));
    const auto value = [&]() -> std::string_view {
      if (flag != argument) return argument.substr(flag.size() + 1);
      return i + 1 < arguments.size() ? arguments[++i].c_str() : "";
    };
    if (flag == "--device") {
      options.device = read_count(flag, value(), 0);
    } else if (flag == "--threads") {
      options.threads = read_count(flag, value(), 1);
    } else if (argument == "--quick") {
      options.quick = true;
    } else if (argument == "--help" || argument == "-h") {
      options.help = true;
    } else {
      refuse_unknown("option", printable(argument), {"--device", "--threads", "--quick", "--help"});
    }
  }
  return options;
}

class FindingTable {
 public:
  explicit FindingTable(std::ostream& out) : out_(out) { print("", "result", "inputs", "differ", ""); }

  void add(const Finding& finding) {
    const Tally& tally = finding.tally;
    if (tally.tried == 0) {
      ++not_run_;
      print(finding.subject, "not run", "", "", finding.note);
      return;
    }
    ++(tally.differing == 0 ? agreed_ : differed_);
    print(finding.subject, tally.differing == 0 ? "agrees" : "DIFFERS", std::to_string(tally.tried),
          std::to_string(tally.differing), finding.note);
    if (tally.differing > 0) out_ << "  first at " << tally.first_difference << '\n' << std::flush;
  }

  Exit finish() {
    out_ << fmt::format("\n{} agree, {} differ, {} not run\n", agreed_, differed_, not_run_);
    if (differed_ > 0) return Exit::Differed;
    return agreed_ > 0 ? Exit::Agreed : Exit::NoDevice;
  }

 private:
  void print(std::string_view subject, std::string_view result, std::string_view tried,
             std::string_view differing, std::string_view note) {
    std::string line = fmt::format("{:<24} {:<7} {:>10} {:>10}  {}", subject, result, tried, differing, note);
    line.erase(line.find_last_not_of(' ') + 1);
    out_ << line << '\n' << std::flush;
  }

  std::ostream& out_;
  int agreed_ = 0;
  int differed_ = 0;
  int not_run_ = 0;
};

}  // namespace

Exit compare_all(Device& device, const Effort& effort, std::ostream& out) {
  out << fmt::format("{} (sm_{})\n\n", device.name(), device.capability());
  FindingTable table(out);
  for (const FunctionModel& model : function_models()) table.add(compare_function(device, model, effort));
  for (const InstructionModel& model : instruction_models())
    table.add(compare_instruction(device, model, effort));
  // These are listed so that nobody takes a clean run on Blackwell as confirming them.
  if (device.capability() >= 100) {
    for (const char* subject : {"tcgen05.mma", "e2m1 and block scales"})
      table.add({subject, {}, "this program cannot issue it"});
  }
  return table.finish();
}

Exit run_command(std::span<const std::string> arguments,
                 const std::function<std::unique_ptr<Device>(int)>& open_device, std::ostream& out,
                 std::ostream& errors) {
  try {
    const Options options = read_options(arguments);
    if (options.help) {
      out << kHelp;
      return Exit::Agreed;
    }
    set_thread_count(options.threads);
    return compare_all(*open_device(options.device), options.quick ? kQuickEffort : kFullEffort, out);
  } catch (const std::runtime_error& error) {
    errors << "moecheck confirm: " << error.what() << '\n';
    return dynamic_cast<const InputError*>(&error) != nullptr ? Exit::BadArguments : Exit::NoDevice;
  }
}

}  // namespace moecheck::confirm
