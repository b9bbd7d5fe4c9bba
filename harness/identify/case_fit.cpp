#include "harness/identify/case_fit.h"

#include <map>
#include <mutex>

namespace moecheck {
namespace {

constexpr int kMostRounds = 10;
constexpr size_t kRowsInARound = 3;
// The first rounds look at so many tokens, since a profile that is far off shows in any of them.
constexpr size_t kFirstTokens = 16;

// A search reads the same few experts hundreds of times, and a generated one is made anew for each reader.
class KeptExperts : public ExpertStore {
 public:
  explicit KeptExperts(std::shared_ptr<const ExpertStore> store) : store_(std::move(store)) {}

  int64_t count() const override { return store_->count(); }
  TensorTypes types() const override { return store_->types(); }
  TensorMap expert(int64_t local_index) const override {
    const std::scoped_lock lock(mutex_);
    const auto [entry, fresh] = kept_.try_emplace(local_index);
    if (fresh) entry->second = store_->expert(local_index);
    return entry->second;
  }

 private:
  std::shared_ptr<const ExpertStore> store_;
  mutable std::mutex mutex_;
  mutable std::map<int64_t, TensorMap> kept_;
};

Observation rows_of(const Observation& whole, std::span<const size_t> rows) {
  const std::vector<int64_t>& tokens = whole.tokens.value();
  const size_t width = whole.out.size() / tokens.size();
  Observation part{whole.kind, whole.problem, std::vector<int64_t>(), {}, whole.routing};
  for (const size_t row : rows) {
    part.tokens.value().push_back(tokens[row]);
    std::ranges::copy(std::span(whole.out).subspan(row * width, width), std::back_inserter(part.out));
  }
  return part;
}

// The tokens that the profile misses by the most outputs, each alone.
std::vector<Observation> worst_rows(const Observation& observation, const Profile& profile) {
  const size_t width = observation.out.size() / observation.tokens.value().size();
  std::map<size_t, int64_t> misses;
  for (const int64_t output : differing_outputs(observation, profile)) ++misses[output / width];
  std::vector<Observation> rows;
  while (!misses.empty() && rows.size() < kRowsInARound) {
    const auto worst = std::ranges::max_element(misses, {}, [](const auto& entry) { return entry.second; });
    rows.push_back(rows_of(observation, std::array{worst->first}));
    rows.back().problem.experts = std::make_shared<KeptExperts>(observation.problem.experts);
    misses.erase(worst);
  }
  return rows;
}

}  // namespace

std::optional<Profile> fit_to_case(const Observation& whole, const SearchSpace& space, const Profile& start,
                                   Breadth widest) {
  const size_t count = whole.tokens.value().size();
  std::vector<size_t> spread(std::min(count, kFirstTokens));
  for (size_t i = 0; i < spread.size(); ++i) spread[i] = i * count / spread.size();
  const Observation scouted = rows_of(whole, spread);
  Search search(choices_for(space), start);
  for (int round = 0; round < kMostRounds; ++round) {
    std::vector<Observation> missed = worst_rows(scouted, search.best());
    if (missed.empty() && count > spread.size()) missed = worst_rows(whole, search.best());
    if (missed.empty()) return search.best();
    for (Observation& row : missed) search.add(std::move(row));
    if (search.descend(Breadth::Near)) continue;
    // What fitted the earlier rows may have done so by chance.
    search.adopt(start);
    if (!search.descend(widest)) break;
  }
  return std::nullopt;
}

}  // namespace moecheck
