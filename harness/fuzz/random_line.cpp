#include "harness/fuzz/random_line.h"

#include <rapidcheck/Gen.h>
#include <rapidcheck/gen/Arbitrary.h>
#include <rapidcheck/gen/Exec.h>
#include <rapidcheck/gen/Numeric.h>
#include <rapidcheck/gen/Transform.h>

#include <algorithm>

#include "cases/generate/random.h"
#include "reference/core/error.h"
#include "reference/layouts/weight_layout.h"
#include "reference/routing/named_routers.h"

namespace moecheck {
namespace {

constexpr double kMostProducts = 3e8;
constexpr double kMostBytes = 16e6;

// From `least` to `most`. RapidCheck's ranges grow with its size, unless that is fixed.
int64_t any_of(int64_t least, int64_t most) {
  return *rc::gen::resize(rc::kNominalSize, rc::gen::inRange<int64_t>(least, most + 1));
}
int64_t growing(int64_t least, int64_t most) { return *rc::gen::inRange<int64_t>(least, most + 1); }
bool one_in(int64_t count) { return any_of(1, count) == 1; }

std::string one_of(const std::vector<std::string>& choices) {
  return choices[any_of(0, std::ssize(choices) - 1)];
}
std::string one_of(std::string_view choices) { return one_of(split_list(choices, '|')); }

// A few tiles of a power of two, and as often as not a step more or less.
int64_t near_tile_edge(int smallest_power, int largest_power, int64_t step) {
  const int64_t tile = int64_t{1} << any_of(smallest_power, largest_power);
  const int64_t edge = tile * growing(1, 4);
  return std::max(step, one_in(2) ? edge : edge + step * any_of(-1, 1));
}

int64_t random_width() {
  const int64_t step = int64_t{8} << any_of(0, 2);
  return near_tile_edge(5, one_in(8) ? 10 : 7, step);
}

int64_t random_tokens() {
  if (one_in(40)) return 0;
  return one_in(4) ? any_of(1, 12) : near_tile_edge(2, one_in(8) ? 9 : 5, 1);
}

// Most kernels take only standard schemes.
std::vector<std::string> random_schemes() {
  if (!one_in(3)) return standard_scheme_names();
  return one_in(4) ? all_scheme_names() : scheme_names();
}

// Options are kept if they go with those before them, so the rules stay where case lines are checked.
class LineDraw {
 public:
  explicit LineDraw(const FuzzSpace& space) : space_(space) {}

  CaseLine draw() {
    start();
    // Many kernels take few options, so many lines have few.
    rarity_ = one_in(3) ? 40 : any_of(2, 8);
    if (line_.op == Op::Activation || line_.op >= Op::Align) rarity_ = 2;
    if (one_in(2) || space_.ranks > 0) set("scales=static");
    if (space_.ranks > 0) add_ranks();
    if (line_.op == Op::Route || (line_.op == Op::MoeLayer && one_in(3))) add_router();
    if (one_in(2)) set("load=" + one_of("zipf|one|empty|last"));
    for (const std::vector<std::string>& values : options_to_try(line_.op)) maybe(one_of(values));
    add_dependent_options();
    add_data();
    return line_;
  }

 private:
  void set(const std::string& keys) {
    try {
      line_ = with_keys(line_, keys);
    } catch (const InputError&) {
      return;
    }
  }

  void maybe(const std::string& keys) {
    if (one_in(rarity_)) set(keys);
  }

  void start() {
    const bool any_scheme = space_.schemes.empty();
    const std::string parts =
        any_scheme ? "quantize|gemm|layout|activation_quantize|route|route|activation|align|combine"
                   : "quantize|gemm|layout|activation_quantize";
    line_ = parse_case_line(one_of(any_scheme ? random_schemes() : space_.schemes));
    const Scheme scheme = line_.scheme;
    if (one_in(3) && space_.ranks == 0) {
      const std::string op = one_of(parts);
      line_ = parse_case_line(fmt::format(
          "op={} {}", op, has_scheme(kOpNames.parse(op)) ? scheme_label(scheme) : one_of("bf16|fp16")));
    }
    if (any_scheme && one_in(6)) set("fnuz=true");
    if (one_in(6)) set("dtype=fp16");
    if (line_.scheme.weights.block_rows == 1 || one_in(6)) set("group_size=" + one_of("32|64|128"));
    line_.hidden = random_width();
    line_.intermediate = random_width();
    line_.tokens = random_tokens();
    line_.experts = one_in(4) ? near_tile_edge(3, line_.op == Op::Route ? 8 : 6, 1) : any_of(1, 16);
    line_.router.top_k = any_of(1, std::min<int64_t>(line_.experts, 10));
    line_.seed = any_of(0, 999'999);
    line_ = parse_case_line(to_string(round_up_sizes(line_, {})));
  }

  // Options that do not go with ranks are then refused as they come.
  void add_ranks() {
    line_ = with_keys(
        line_, fmt::format("ranks={} experts={}", space_.ranks, std::max(line_.experts, space_.ranks)));
    if (one_in(4)) set(fmt::format("tokens={}", line_.tokens * space_.ranks));
    set("spread=" + one_of("even|ramp|gap|last"));
    if (one_in(2)) set("scales=dynamic rank_scales=" + one_of("common|own"));
    if (one_in(6)) set("load=one_rank");
  }

  void add_layout() {
    const std::vector<WeightLayoutInfo> layouts = weight_layouts();
    for (int tries = 0; tries < 8 && line_.layout == "canonical"; ++tries)
      set("layout=" + layouts[any_of(0, std::ssize(layouts) - 1)].name);
  }

  void add_router() {
    const NamedRouter& named = named_routers()[any_of(0, std::ssize(named_routers()) - 1)];
    const int64_t groups = named.router.n_group > 1 ? int64_t{1} << any_of(0, 3) : 1;
    const int64_t kept = any_of(1, groups);
    const int64_t experts = round_up(std::max(line_.experts, 2 * groups), groups);
    set(fmt::format("routing={} experts={} top_k={} routing.n_group={} routing.topk_group={}", named.name,
                    experts, std::min(line_.top_k(), experts / groups * kept), groups, kept));
    maybe(fmt::format("routing.valid_tokens={}", any_of(0, line_.tokens)));
  }

  // Draws the options whose values the table of keys cannot list.
  void add_dependent_options() {
    if (line_.op == Op::Layout) add_layout();
    if (const int64_t ranks = any_of(2, 4); one_in(rarity_))
      set(fmt::format("intermediate={} tp={} tp_rank={}", line_.intermediate * ranks, ranks,
                      any_of(0, ranks - 1)));
    if (line_.tp.size > 1) maybe("partial_blocks=pad");
    maybe(fmt::format("capacity={}", line_.tokens + any_of(-1, 2)));

    // Only then is it defined what a router does with them.
    if (line_.route == RouteFrom::Given || line_.router.zero_nonfinite_scores)
      maybe(fmt::format("nan_rows={}", any_of(1, 1 + line_.tokens / 4)));
  }

  // Most ops take only some of the kinds.
  void set_data(Data first, Data last) {
    for (int tries = 0; tries < 3 && line_.data == Data::Dense; ++tries) {
      const int64_t kind = any_of(static_cast<int64_t>(first), static_cast<int64_t>(last));
      set("data=" + kDataNames.name(static_cast<Data>(kind)));
    }
  }

  void add_data() {
    if (one_in(3)) set_data(Data::Lattice, Data::LatticeRounding);
    if (one_in(4)) set_data(Data::ProbePlain, Data::ProbeSum);
    if (line_.op == Op::Activation && one_in(4)) set("data=exhaustive tokens=128 intermediate=512");
    if (line_.data != Data::Dense || one_in(3)) return;
    set_data(Data::Normal, Data::Exhaustive);
  }

  const FuzzSpace& space_;
  CaseLine line_;
  int64_t rarity_ = 1;  // an option is tried on one line in so many
};

}  // namespace

std::optional<CaseLine> random_line(const FuzzSpace& space, uint64_t seed, int64_t index) {
  const rc::Gen<std::optional<CaseLine>> lines = rc::gen::exec([&space]() -> std::optional<CaseLine> {
    try {
      const CaseLine line = LineDraw(space).draw();
      return with_keys(line.op == Op::MoeLayer ? round_up_sizes(line, space.multiples) : line, space.keys);
    } catch (const InputError&) {
      return std::nullopt;
    }
  });
  const int size = static_cast<int>(index % (rc::kNominalSize + 1));
  std::optional<CaseLine> line = lines(rc::Random(Random(seed).bits(index)), size).value();
  if (!line || !space.keys.empty()) return line;
  const CaseCost cost = estimate_cost(*line);
  return cost.products <= kMostProducts && cost.weight_bytes + cost.token_bytes <= kMostBytes ? line
                                                                                              : std::nullopt;
}

}  // namespace moecheck
