#include <algorithm>
#include <cctype>
#include <cstdio>

#include "cases/files/atomic_file.h"
#include "cases/files/json.h"
#include "harness/backend/limits.h"
#include "harness/cli/run_commands.h"
#include "harness/identify/black_box.h"
#include "harness/identify/describe.h"
#include "harness/store/set_aside.h"
#include "harness/verdicts/legal/profiles.h"
#include "reference/core/error.h"
#include "reference/core/parallel.h"
#include "reports/text.h"

namespace moecheck {
namespace {

namespace fs = std::filesystem;

struct IdentifyJob {
  BackendUnderTest* tested;
  const SelectedCase* shape;
  std::string tactic;
  CaseLine line;
};

std::vector<SelectedCase> shapes_to_identify(Selection selection) {
  const bool shape_given = !selection.cases.empty() || !selection.models.empty();
  if (!shape_given) selection.cases = {"scheme=bf16"};  // a bare "bf16" could be a folder
  if (!shape_given && selection.schemes.empty()) selection.schemes = standard_scheme_names();
  if (!selection.models.empty() && selection.tokens.empty()) selection.tokens = {CaseLine().tokens};
  std::vector<SelectedCase> shapes;
  for (const SelectedCase& selected : select_cases(selection, Purpose::Time).cases) {
    if (!selected.line)
      refuse("identify makes its own data: give a case line or --model, not {}", selected.arguments.front());
    const CaseLine line = shape_to_identify(*selected.line);
    if (std::ranges::count(shapes, line, &SelectedCase::line) == 0)
      shapes.push_back({.line = line, .resizable = !shape_given});
  }
  return shapes;
}

// "profile.json" for the only job. Else the name goes on with the scheme, and whatever else varies.
std::string profile_file_name(const std::vector<IdentifyJob>& jobs, const IdentifyJob& job) {
  if (jobs.size() == 1) return "profile.json";
  const auto parts = [](const IdentifyJob& of) {
    return std::array{scheme_label(of.line.scheme), of.tested->backend->description().name, of.tactic,
                      fmt::format("tokens{}", of.line.tokens)};
  };
  const auto own = parts(job);
  std::string name = "profile-" + own[0];
  for (size_t i = 1; i < own.size(); ++i) {
    if (std::ranges::any_of(jobs, [&](const IdentifyJob& other) { return parts(other)[i] != own[i]; }))
      name += "-" + own[i];
  }
  std::ranges::replace_if(
      name, [](unsigned char letter) { return std::isalnum(letter) == 0 && letter != '-'; }, '_');
  return name + ".json";
}

fs::path with_kind(fs::path path, std::string_view kind) {
  return path.replace_extension(fmt::format(".{}.json", kind));
}

// One for each job, or empty ones without a folder.
std::vector<fs::path> make_room_for_profiles(const fs::path& out, const std::vector<IdentifyJob>& jobs) {
  std::vector<fs::path> paths(jobs.size());
  try {
    for (size_t i = 0; i < jobs.size() && !out.empty(); ++i) {
      fs::create_directories(out);
      paths[i] = out / profile_file_name(jobs, jobs[i]);
      if (std::ranges::count(paths, paths[i]) > 1)
        paths[i].replace_filename(fmt::format("{}-{}.json", paths[i].stem().string(), i + 1));
      set_aside(paths[i]);
      for (const char* kind : {"partial", "nearest"}) set_aside(with_kind(paths[i], kind));
    }
  } catch (const fs::filesystem_error& error) {
    refuse("cannot write to {}: {}", out.string(), error.code().message());
  }
  return paths;
}

// What the profile's matrix units alone would have to declare.
std::vector<std::string> unit_extras(const Profile& profile, const Problem& problem,
                                     const std::string& arch) {
  return check_legal({.gemm1 = {profile.gemm1.unit}, .gemm2 = {profile.gemm2.unit}}, problem, arch).extras;
}

// Why a correct kernel that declares only what this one does cannot have the profile.
std::vector<std::string> objections_to(const Profile& profile, const Problem& problem,
                                       const Params& declaration, const std::string& arch) {
  const Legality found = check_legal(profile, problem, arch);
  std::vector<std::string> objections;
  if (found.objection) objections.push_back(*found.objection);
  if (found.extras.empty()) return objections;
  std::vector<std::string> declared;
  if (const auto claimed = ProfileChoice().resolve(declaration, problem))
    declared = check_legal(*claimed, problem, arch).extras;
  // The vendor of an unknown device runs this to learn its unit, so that unit counts as declared.
  if (!is_known_architecture(arch))
    std::ranges::copy(unit_extras(profile, problem, arch), std::back_inserter(declared));
  for (const std::string& extra : found.extras) {
    if (std::ranges::count(declared, extra) == 0) objections.push_back("legal only once declared: " + extra);
  }
  return objections;
}

std::string write_profile(const fs::path& path, const Profile& profile) {
  const std::string text = to_json_text(to_params(profile), true) + "\n";
  write_file_atomically(path, text);
  return labelled_line("written to", path.string());
}

void print_job(const IdentifyJob& job, std::string_view heading, const std::string& details) {
  const BackendDescription& backend = job.tested->backend->description();
  const std::string tactic = has_tactics(backend) ? " [" + job.tactic + "]" : "";
  fmt::print("{}  {}  {}\n{}", heading, plain_text(backend.name + tactic), describe_shape(job.line), details);
  std::fflush(stdout);
}

// Probes show each field alone, so only a check tells whether they hold together. Nothing if they do not.
std::optional<std::string> gain_of_partial_profile(const IdentifyJob& job, const Case& whole,
                                                   const Profile& profile) {
  const auto examine = [&](ProfileChoice choice) {
    Examiner examiner(std::make_shared<WeightCache>(), std::move(choice));
    return examiner.examine(*job.tested->backend, whole, job.tactic).result;
  };
  const Result with = examine(ProfileChoice(profile));
  if (with.failed()) return std::nullopt;
  const auto width = [](const Result& result) {
    const std::optional<double> bound = result.outcome.evidence().bound_width;
    return result.failed() ? "a failure" : bound ? fmt::format("{:.2g}%", 100 * *bound) : std::string("none");
  };
  return fmt::format("a bound of {}, in place of {}", width(with), width(examine(ProfileChoice())));
}

void report_misfit(const IdentifyJob& job, const Case& whole, const Identification& found,
                   const fs::path& path) {
  if (found.finding == Finding::NotDeterministic)
    return print_job(job, "NOT DETERMINISTIC", describe(found, job.line));
  const auto gain = found.shown ? gain_of_partial_profile(job, whole, *found.shown) : std::nullopt;
  std::string details = gain ? describe_partial_fit(*found.shown) + labelled_line("gained", *gain) : "";
  details += describe(found, job.line);
  if (!path.empty()) {
    if (gain) details += write_profile(with_kind(path, "partial"), *found.shown);
    details += write_profile(with_kind(path, "nearest"), found.profile);
  }
  print_job(job, gain ? "PARTLY IDENTIFIED" : "NOTHING FITS", details);
}

// Whether each backend and each shape that the user named was identified at least once.
bool covers_what_was_named(const RunRequest& options, const std::vector<IdentifyJob>& jobs,
                           const std::vector<ExitCode>& codes) {
  std::map<const BackendUnderTest*, bool> backends;
  std::map<const SelectedCase*, bool> shapes;
  const Selection& selection = options.selection;
  const bool names_shapes =
      !selection.cases.empty() || !selection.schemes.empty() || !selection.models.empty();
  for (size_t i = 0; i < jobs.size(); ++i) {
    if (!options.backends.backends.empty()) backends[jobs[i].tested] |= codes[i] == ExitCode::Passed;
    if (names_shapes) shapes[jobs[i].shape] |= codes[i] == ExitCode::Passed;
  }
  const auto is_covered = [](const auto& entry) { return entry.second; };
  return std::ranges::all_of(backends, is_covered) && std::ranges::all_of(shapes, is_covered);
}

ExitCode identify_job(const IdentifyJob& job, const fs::path& path) {
  Backend& backend = *job.tested->backend;
  const Case whole = generate(job.line);
  const Acceptance acceptance = backend.accept(whole, job.tactic);
  if (!acceptance.ok()) throw ProbeFailed(acceptance);
  const std::string arch = backend.description().device.arch;
  const Identification found = identify_backend(backend, job.tactic, job.line);
  if (found.finding != Finding::Identified) {
    report_misfit(job, whole, found, path);
    return ExitCode::Failed;
  }
  std::string details = describe(found, job.line);
  const std::vector<std::string> objections =
      objections_to(found.profile, whole.problem, acceptance.profile, arch);
  for (const std::string& objection : objections) details += labelled_line("not legal", objection);
  if (objections.empty() && !unit_extras(found.profile, whole.problem, arch).empty())
    details += labelled_line(
        "note", "check allows this matrix unit only if the backend declares it, or with --profile");
  if (!path.empty()) details += write_profile(path, found.profile);
  print_job(job, objections.empty() ? "IDENTIFIED" : "IDENTIFIED, BUT NOT LEGAL", details);
  return objections.empty() ? ExitCode::Passed : ExitCode::Failed;
}

ExitCode try_job(const IdentifyJob& job, const fs::path& path) {
  try {
    return identify_job(job, path);
  } catch (const ProbeFailed& failure) {
    const bool failed = is_failure(failure.status);
    print_job(job, failed ? "FAILED" : "NOT RUN", labelled_line("reason", failure.what()));
    return failed ? ExitCode::Failed : ExitCode::NothingChecked;
  }
}

}  // namespace

ExitCode run_identify(const RunRequest& options) {
  if (options.backends.threads) set_thread_count(*options.backends.threads);
  check_backend_names(options.backends);
  const std::vector<SelectedCase> shapes = shapes_to_identify(options.selection);
  RunLog log({});
  std::vector<BackendUnderTest> backends =
      start_backends(options.backends, false, std::make_shared<WeightCache>(), log);
  for (const BackendRecord& backend : log.run().backends) {
    if (!backend.problem.empty())
      fmt::print("NOT RUN  {}\n{}", plain_text(backend.name), labelled_line("reason", backend.problem));
  }

  std::vector<IdentifyJob> jobs;
  for (BackendUnderTest& tested : backends) {
    for (const SelectedCase& shape : shapes) {
      const CaseLine& line = shape.line.value();
      for (const std::string& tactic : tested.tactics_for(shape))
        jobs.push_back(
            {&tested, &shape, tactic,
             shape.resizable ? round_up_sizes(line, multiples_of(tested.backend->description())) : line});
    }
  }
  const std::vector<fs::path> paths = make_room_for_profiles(options.log.out, jobs);
  std::vector<ExitCode> codes(jobs.size());
  for (size_t i = 0; i < jobs.size(); ++i) codes[i] = try_job(jobs[i], paths[i]);
  if (std::ranges::count(codes, ExitCode::Failed) > 0) return ExitCode::Failed;
  const bool identified =
      std::ranges::count(codes, ExitCode::Passed) > 0 && covers_what_was_named(options, jobs, codes);
  return identified && log.run().unmet.empty() ? ExitCode::Passed : ExitCode::NothingChecked;
}

}  // namespace moecheck
