// The particulars of each kind of failure. They tell a reader what happened, and no rule compares them.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "reports/error_place.h"
#include "reports/status.h"

namespace moecheck::cause {

// A verdict's test that found wrong values.
struct FailedTest {
  enum class Test : uint8_t {
    Bits,
    Elements,
    Finite,
    RowRms,
    Gain,
    Interval,
    Values,
    Layout,
    Quantizer,
    Sorting
  };
  // Whether arithmetic other than the declared profile's could give the result.
  enum class OtherArithmetic : uint8_t { Unknown, Fits, DoesNotFit };

  Test test = Test::Bits;
  Verdict verdict = Verdict::BitExact;
  std::optional<int64_t> token;  // absent: all of them
  std::optional<int64_t> expert;
  double gain = 1;
  double gain_limit = 0;
  std::string nearest_quantizer;
  std::string profile;
  OtherArithmetic other_arithmetic = OtherArithmetic::Unknown;
  std::optional<double> other_bound_width;

  bool operator==(const FailedTest&) const = default;
};

// The first token that is routed wrongly.
struct WrongRouting {
  enum class Flaw : uint8_t { Logit, Weight, Padding, SharedSlots, Hashed, OutOfRange, Repeated, NoTie };

  Flaw flaw = Flaw::NoTie;
  int64_t token = 0;
  int64_t expert = 0;  // whose logit or weight it is, or the last valid id
  float value = 0;
  double low = 0;  // of the legal values
  double high = 0;
  std::vector<int64_t> chosen;  // in place of
  std::vector<int64_t> missing;
  bool fits_bf16_bias = false;

  bool operator==(const WrongRouting&) const = default;
};

struct MixedQuantizers {
  std::vector<std::string> here;  // both are empty where the ranks of one call disagree
  std::vector<std::string> before;

  bool operator==(const MixedQuantizers&) const = default;
};

struct BadProfile {
  bool illegal = false;  // otherwise it cannot take the case
  std::string objection;

  bool operator==(const BadProfile&) const = default;
};

struct Unwritten {
  int64_t count = 0;
  int64_t elements = 0;
  std::vector<int64_t> first;
  std::vector<int64_t> last;

  bool operator==(const Unwritten&) const = default;
};

// A byte that the call had no right to change.
struct DamagedBuffer {
  enum class Role : uint8_t { Input, Weight, Output, Workspace, Allocation, FreedMemory };
  enum class Side : uint8_t { Before, Past, RowPadding, Inside };

  Role role = Role::Output;
  std::string name;
  std::string type;
  Side side = Side::Inside;
  int64_t offset = 0;          // in bytes from the start or the end, or the row that the padding follows
  std::vector<int64_t> index;  // of the element, if it is inside

  bool operator==(const DamagedBuffer&) const = default;
};

struct TooFast {
  double median_us = 0;
  double floor_us = 0;

  bool operator==(const TooFast&) const = default;
};

struct ProcessEnding {
  enum class How : uint8_t { Exited, Killed, ClosedSocket, WithSupervisor, WithLauncher, ByHarness };

  How how = How::Exited;
  int number = 0;  // the exit code or the signal

  bool operator==(const ProcessEnding&) const = default;
};

struct Death {
  ProcessEnding ending;
  std::string request;

  bool operator==(const Death&) const = default;
};

struct BrokenWorker {
  enum class Trouble : uint8_t { Start, Description, Reply, Protocol, Flood, OutOfStep };

  Trouble trouble = Trouble::Start;
  std::string request;

  bool operator==(const BrokenWorker&) const = default;
};

struct Hang {
  std::string request;
  double seconds = 0;
  bool suspended = false;
  // Of a collective call. One rank that hangs makes all wait, and so does one that returns too early.
  IndexSet hung;
  IndexSet answered;
  IndexSet without_tokens;

  bool operator==(const Hang&) const = default;
};

using Any = std::variant<std::monostate, FailedTest, WrongRouting, MixedQuantizers, BadProfile, Unwritten,
                         std::vector<DamagedBuffer>, TooFast, Death, BrokenWorker, Hang>;

}  // namespace moecheck::cause
