// Finds the profile that reproduces a black box's bits.
//
// Each probe (designs.h) depends on few choices. The search runs the reference under every value of one
// choice, drops those that fall behind, and aims later probes with what it has found. A profile that fits all
// probes must then hold at the layer's full size, on inputs that tell it from its rivals (rival_search.h),
// and on fresh data. After a miss the search learns from it and tries again, up to eight times.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "cases/generate/case_line.h"
#include "reference/layer/profile.h"

namespace moecheck {

// The weights of a layer that is probed at its own size.
inline constexpr double kMostFullSizeBytes = 2e9;

// `out` of a `moe_layer` with given routing. What it throws passes through identify().
using BlackBox = std::function<Tensor(const Case&)>;

struct IdentifyOptions {
  SizeMultiples multiples;  // that smaller probes must keep
  std::string arch;         // of equivalent units, this architecture's are preferred
  // If given, the search keeps to what is legal under this declaration, and ends without confirming its
  // finding.
  std::optional<Profile> declared;
};

enum class Finding : uint8_t { Identified, NothingFits, NotDeterministic };

// Other values of one choice that give the same bits on everything that was run.
struct Undecided {
  std::string choice;
  std::vector<std::string> alternatives;  // each as "key=value ..."
};

// How the profile fares on one kind of probe.
struct ProbeTally {
  std::string name;
  int64_t outputs = 0;
  int64_t differing = 0;
};

struct Identification {
  Finding finding = Finding::NothingFits;
  Profile profile;               // the nearest one when nothing fits
  std::optional<Profile> shown;  // then also its fields whose own probes all agree, if any
  CaseLine probed;               // the shape of the designed probes
  CaseLine confirmed;            // the shape that the finding holds for
  std::vector<Undecided> undecided;
  std::vector<std::string> named;  // the named profiles that fit as well
  std::vector<ProbeTally> tallies;
  std::vector<float> odd_gates;  // 16-bit g at which the activation is not the profile's
  int64_t confirmed_outputs = 0;
  int64_t calls = 0;
};

// One rank's layer with given routing and plain data: what identify() keeps of a line.
CaseLine shape_to_identify(const CaseLine& line);

// The line's seed draws the probes.
Identification identify(const BlackBox& box, const CaseLine& line, const IdentifyOptions& options = {});

}  // namespace moecheck
