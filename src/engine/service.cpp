#include "engine/service.h"

#include <utility>

#include "core/error.h"
#include "engine/own_request.h"
#include "engine/request.h"
#include "engine/step_loop.h"
#include "parallel/ranks/remote_service.h"

namespace farspan {
namespace {

class LocalService final : public Service {
 public:
  explicit LocalService(std::shared_ptr<Runner> runner) : runner_(std::move(runner)), loop_(*runner_) {}

  RequestId submit(std::span<const Token> prompt, const SamplingParams& params, MailboxId mailbox) override {
    return loop_.add(prompt, generation(prompt, params), mailbox);
  }
  bool advance(MailboxId mailbox, Until until, const Interrupt& interrupt) override {
    return loop_.advance(mailbox, until, interrupt);
  }
  std::vector<Update> take(MailboxId mailbox) override { return loop_.take(mailbox); }
  void cancel_all(MailboxId mailbox) override {
    if (!is_inherited()) loop_.cancel_all(mailbox);
  }
  void cancel(RequestId request) override {
    if (!is_inherited()) loop_.cancel(request);
  }
  bool idle() override { return loop_.idle(); }

  FinishReason generate(std::span<const Token> prompt, const SamplingParams& params,
                        const OnUpdate& on_update) override {
    return OwnRequest(loop_, prompt, generation(prompt, params)).follow(on_update, {});
  }

  std::vector<float> logits(std::span<const Token> tokens, std::optional<int64_t> last,
                            const Interrupt& interrupt) override {
    const int64_t rows = runner_->limits().check_rows(tokens, last, "logits", info().vocab_size * copies());
    const auto request = std::make_shared<LogitsRequest>(std::ssize(tokens), rows, info().vocab_size);
    return OwnRequest(loop_, tokens, request).finish(interrupt) ? request->take() : std::vector<float>();
  }

  std::vector<float> attention_mass(std::span<const Token> tokens, std::span<const int32_t> starts,
                                    int64_t last, const Interrupt& interrupt) override {
    runner_->limits().check_rows(tokens, last, "attention", info().layers * std::ssize(starts));
    const auto request = std::make_shared<AttentionMass>(std::ssize(tokens), last, info().layers, starts);
    return OwnRequest(loop_, tokens, request).finish(interrupt) ? request->take() : std::vector<float>();
  }

  void check_tokens(std::span<const Token> tokens) override {
    runner_->limits().check_rows(tokens, 1, "logits", 0);
  }
  FinishReason replay(std::span<const Token> tokens, int64_t prompt, const OnUpdate& on_update,
                      const Interrupt& interrupt) override {
    return OwnRequest(loop_, tokens.first(prompt), std::make_shared<Replay>(tokens, prompt))
        .follow(on_update, interrupt);
  }

  RefreshState advance_refresh() override { return runner_->advance_refresh(); }
  bool keep(KeepOrder order, const std::string& cache_salt) override {
    require(runner_->disk() != nullptr, "a document is kept in a kv_dir, and this engine has none");
    require(runner_->scheduler_options().cache.reuse_prefixes,
            "a kept document is a stored prefix, so enable_prefix_caching must be on");
    order.salt = generation(order.tokens, {.max_tokens = 1, .cache_salt = cache_salt})->salt();
    bool is_stored = false;
    loop_.between_steps([&] {
      runner_->write_pages(true);
      is_stored = runner_->keep(order);
    });
    return is_stored;
  }

  HookId add_hook(std::span<const std::string> taps, Hook hook) override {
    return loop_.hooks().add(taps, std::move(hook));
  }
  void remove_hook(HookId hook) override { loop_.hooks().remove(hook); }

  const ModelSpec& spec() const override { return runner_->model().spec(); }
  const ModelInfo& info() const override { return runner_->info(); }
  const std::string& precision() const override { return runner_->precision(); }
  Stats stats() override { return loop_.stats(); }
  std::vector<std::string> take_warnings() override { return runner_->take_warnings(); }

 private:
  // How many copies of a result exist at once. With ranks, a process holds it as values and as a message.
  int64_t copies() const { return info().tensor_parallel_size > 1 ? 2 : 1; }
  std::shared_ptr<Request> generation(std::span<const Token> prompt, const SamplingParams& params) const {
    const int64_t max_tokens = runner_->limits().check_generation(prompt, params);
    return std::make_shared<Generation>(
        SamplingState(prompt, params, max_tokens, info().eos_tokens, info().vocab_size));
  }

  std::shared_ptr<Runner> runner_;
  StepLoop loop_;
};

}  // namespace

std::unique_ptr<Service> open_service(const std::filesystem::path& folder, const EngineOptions& options,
                                      const ModelSlice& model_slice, const Interrupt& interrupt) {
  if (options.tensor_parallel_size > 1) return start_ranks({folder, options, model_slice}, interrupt);
  return service_of(std::make_shared<Runner>(folder, options, model_slice));
}

std::unique_ptr<Service> service_of(std::shared_ptr<Runner> runner) {
  return std::make_unique<LocalService>(std::move(runner));
}

}  // namespace farspan
