#include <algorithm>
#include <stdexcept>

#include "core/error.h"
#include "core/text.h"
#include "engine/service.h"
#include "farspan/cache_folder.h"
#include "plan/machine.h"

namespace farspan {
namespace {

// Has the engine compute each prefix as a request, which stores it as any request does.
class Refresh {
 public:
  Refresh(Service& service, const RefreshProgress& progress, const Interrupt& interrupt)
      : service_(service), progress_(progress), interrupt_(interrupt) {}

  RefreshState run(RefreshedCache& result) {
    RefreshState state = service_.advance_refresh();
    if (progress_ && !state.tokens.empty()) progress_(0, state.total_tokens);
    while (!state.tokens.empty()) {
      std::string failure;
      result.interrupted = !compute(state, failure);
      if (result.interrupted) break;
      const int64_t length = std::ssize(state.tokens);
      done_ += length - state.start;
      state = service_.advance_refresh();
      if (!state.stored) {
        result.failures.push_back(
            text("a prefix of {} tokens is left, since {}", length,
                 failure.empty() ? "another process removed or holds its new entries" : failure));
      }
    }
    return state;
  }

 private:
  // Returns false if interrupted.
  bool compute(const RefreshState& state, std::string& failure) {
    bool stopped = false;
    const Interrupt stop = [&] { return stopped = stopped || (interrupt_ && interrupt_()); };
    try {
      if (std::ssize(state.tokens) < service_.info().max_model_len) {
        failure = generate(state, stop);
      } else {
        service_.logits(state.tokens, 1, stop);  // it leaves no room to generate
      }
    } catch (const std::invalid_argument& refusal) {
      failure = refusal.what();
    }
    require_writes_succeed();
    return !stopped;
  }

  // Returns the request's error, if it has one.
  std::string generate(const RefreshState& state, const Interrupt& stop) {
    const int64_t length = std::ssize(state.tokens);
    // A request computes its last token in any case. With one more, all that is stored already is a hit.
    std::vector<Token> prompt = state.tokens;
    if (length + 1 < service_.info().max_model_len) prompt.push_back(0);
    const RequestId request = service_.submit(prompt, {.temperature = 0, .max_tokens = 1});
    std::string error;
    while (!service_.idle() && !stop()) {
      for (const Update& update : service_.step(stop)) {
        error = update.error;
        const int64_t computed = std::clamp(update.prompt_tokens_done, state.start, length) - state.start;
        if (progress_) progress_(done_ + computed, state.total_tokens);
      }
      require_writes_succeed();
    }
    service_.cancel(request);
    return error;
  }

  // What is computed from here on would be lost.
  void require_writes_succeed() {
    if (service_.stats().disk_failed_writes == 0) return;
    refuse_file(
        "{}. No entry was lost. A prefix needs room for its new entries before its old ones go, so make room "
        "on that disk, or raise kv_disk or leave it out, and run the refresh again",
        joined(service_.take_warnings()));
  }

  Service& service_;
  const RefreshProgress& progress_;
  const Interrupt& interrupt_;
  int64_t done_ = 0;  // tokens
};

}  // namespace

RefreshedCache refresh_cache(const std::filesystem::path& folder, EngineOptions options,
                             const RefreshProgress& progress, const Interrupt& interrupt) {
  check_options(options);
  require(options.kv_dir.has_value(), "kv_dir must name the folder to refresh");
  require(options.enable_prefix_caching, "a refresh stores prefixes, so enable_prefix_caching must be on");
  list_cache(*options.kv_dir);  // a wrong folder is refused before the model is loaded
  // The length is in no key, and a stored prefix may be as long as the model allows.
  options.max_model_len.reset();

  const std::unique_ptr<Service> service =
      open_service(folder, options, {.refreshes_cache = true}, interrupt);
  RefreshedCache result;
  const RefreshState state = Refresh(*service, progress, interrupt).run(result);
  result.tokens = state.replaced_tokens;
  result.files_removed = state.files_removed;
  result.bytes_removed = state.bytes_removed;
  result.others = list_cache(*options.kv_dir);
  std::erase_if(result.others, [&](const CachedModel& model) {
    return std::ranges::count(state.keys, model.key, &Digest::hex) > 0;
  });
  return result;
}

}  // namespace farspan
