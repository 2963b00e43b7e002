#include "farspan/engine.h"

#include <algorithm>
#include <iterator>
#include <tuple>
#include <utility>

#include "core/error.h"
#include "engine/engine_access.h"
#include "engine/hooks/tap_names.h"
#include "plan/machine.h"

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
  Impl(const std::filesystem::path& folder, const EngineOptions& options, const ModelSlice& model_slice,
       const Interrupt& interrupt) {
    check_options(options);
    service = open_service(folder, options, model_slice, interrupt);
  }

  std::unique_ptr<Service> service;
};

Engine::Engine(std::unique_ptr<Impl> impl) : impl_(std::move(impl)) {}

Engine::Engine(const std::filesystem::path& model, const EngineOptions& options, const Interrupt& interrupt)
    : Engine(std::make_unique<Impl>(model, options, ModelSlice{}, interrupt)) {}

std::unique_ptr<Engine> EngineAccess::open(const std::filesystem::path& folder, const EngineOptions& options,
                                           const ModelSlice& model_slice, const Interrupt& interrupt) {
  auto impl = std::make_unique<Engine::Impl>(folder, options, model_slice, interrupt);
  return std::unique_ptr<Engine>(new Engine(std::move(impl)));
}

Service& EngineAccess::service_of(Engine& engine) { return *engine.impl_->service; }

Engine::~Engine() {
  if (impl_->service->is_inherited()) std::ignore = impl_.release();
}

RequestId Engine::submit(std::span<const Token> prompt, const SamplingParams& params) {
  return impl_->service->submit(prompt, params);
}

std::vector<Update> Engine::step(const Interrupt& interrupt) { return impl_->service->step(interrupt); }

void Engine::cancel(RequestId request) { impl_->service->cancel(request); }

bool Engine::idle() const { return impl_->service->idle(); }

Completion Engine::generate(std::span<const Token> prompt, const SamplingParams& params,
                            const std::function<bool(const Update&)>& on_update) {
  Completion completion;
  completion.finish_reason = impl_->service->generate(prompt, params, [&](Update& update) {
    const bool go_on = !on_update || on_update(update);
    add_to(completion, update);
    return go_on;
  });
  return completion;
}

std::vector<float> Engine::logits(std::span<const Token> tokens, std::optional<int64_t> last,
                                  const Interrupt& interrupt) {
  return impl_->service->logits(tokens, last, interrupt);
}

std::vector<float> Engine::attention_mass(std::span<const Token> tokens, std::span<const int32_t> starts,
                                          int64_t last, const Interrupt& interrupt) {
  return impl_->service->attention_mass(tokens, starts, last, interrupt);
}

std::vector<std::string> Engine::taps(std::string_view pattern) const {
  return match_taps(impl_->service->spec(), pattern);
}

HookId Engine::add_hook(std::string_view pattern, Hook hook) {
  require(hook != nullptr, "the hook is empty");
  return impl_->service->add_hook(taps(pattern), std::move(hook));
}

void Engine::remove_hook(HookId hook) { impl_->service->remove_hook(hook); }

const ModelInfo& Engine::info() const { return impl_->service->info(); }

Stats Engine::stats() const { return impl_->service->stats(); }

std::vector<std::string> Engine::take_warnings() { return impl_->service->take_warnings(); }

}  // namespace farspan
