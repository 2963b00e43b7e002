#include "farspan/engine.h"

#include <unistd.h>

#include <algorithm>
#include <iterator>
#include <tuple>
#include <utility>

#include "engine/attention_mass.h"
#include "engine/own_request.h"
#include "engine/request.h"
#include "engine/runner.h"
#include "engine/setup.h"
#include "engine/step_loop.h"
#include "engine/tap_names.h"

namespace farspan {
namespace {

void add_to(Completion& completion, Update& update) {
  completion.cached_tokens = update.cached_tokens;
  if (update.token) completion.tokens.push_back(*update.token);
  if (!update.logprobs.empty()) completion.logprobs.push_back(std::move(update.logprobs));
  std::ranges::move(update.prompt_logprobs, std::back_inserter(completion.prompt_logprobs));
}

}  // namespace

class Engine::Impl {
 public:
  Impl(const std::filesystem::path& folder, const EngineOptions& options)
      : runner(folder, options), loop(runner) {}

  std::shared_ptr<Request> generation(std::span<const Token> prompt, const SamplingParams& params) const {
    const int64_t max_tokens = runner.limits().check_generation(prompt, params);
    return std::make_shared<Generation>(prompt, params, max_tokens, runner.info().eos_tokens);
  }

  // A forked child has none of the threads, and shares its parent's locks on the disk.
  bool is_inherited() const { return getpid() != process; }

  pid_t process = getpid();
  Runner runner;
  Mailbox submitted;  // for the requests of submit()
  StepLoop loop;
};

Engine::Engine(const std::filesystem::path& folder, const EngineOptions& options) {
  check_options(options);
  impl_ = std::make_unique<Impl>(folder, options);
}

Engine::~Engine() {
  if (impl_->is_inherited()) std::ignore = impl_.release();
}

RequestId Engine::submit(std::span<const Token> prompt, const SamplingParams& params) {
  return impl_->loop.add(prompt, impl_->generation(prompt, params), impl_->submitted);
}

std::vector<Update> Engine::step(const Interrupt& interrupt) {
  return impl_->loop.collect(impl_->submitted, interrupt).value_or(std::vector<Update>());
}

void Engine::cancel(RequestId request) {
  if (!impl_->is_inherited()) impl_->loop.cancel(request, impl_->submitted);
}

bool Engine::idle() const { return impl_->loop.idle(impl_->submitted); }

Completion Engine::generate(std::span<const Token> prompt, const SamplingParams& params,
                            const std::function<bool(const Update&)>& on_update) {
  Completion completion;
  const auto take = [&](Update& update) {
    const bool go_on = !on_update || on_update(update);
    add_to(completion, update);
    return go_on;
  };
  completion.finish_reason =
      OwnRequest(impl_->loop, prompt, impl_->generation(prompt, params)).follow(take, {});
  return completion;
}

std::vector<float> Engine::logits(std::span<const Token> tokens, std::optional<int64_t> last,
                                  const Interrupt& interrupt) {
  const int64_t rows = impl_->runner.limits().check_rows(tokens, last, "logits", info().vocab_size);
  const auto request = std::make_shared<LogitsRequest>(std::ssize(tokens), rows, info().vocab_size);
  return OwnRequest(impl_->loop, tokens, request).finish(interrupt) ? request->take() : std::vector<float>();
}

std::vector<float> Engine::attention_mass(std::span<const Token> tokens, std::span<const int32_t> starts,
                                          int64_t last, const Interrupt& interrupt) {
  impl_->runner.limits().check_rows(tokens, last, "attention", info().layers * std::ssize(starts));
  const auto request = std::make_shared<AttentionMass>(std::ssize(tokens), last, info().layers, starts);
  return OwnRequest(impl_->loop, tokens, request).finish(interrupt) ? request->take() : std::vector<float>();
}

std::vector<std::string> Engine::taps(std::string_view pattern) const {
  return match_taps(impl_->runner.model().spec(), pattern);
}

HookId Engine::add_hook(std::string_view pattern, Hook hook) {
  return impl_->loop.hooks().add(taps(pattern), std::move(hook));
}

void Engine::remove_hook(HookId hook) { impl_->loop.hooks().remove(hook); }

const ModelInfo& Engine::info() const { return impl_->runner.info(); }

Stats Engine::stats() const { return impl_->loop.stats(); }

std::vector<std::string> Engine::take_warnings() {
  DiskTier* disk = impl_->runner.disk();
  return disk != nullptr ? disk->take_warnings() : std::vector<std::string>();
}

}  // namespace farspan
