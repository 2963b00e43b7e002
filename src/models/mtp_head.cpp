#include "models/mtp_head.h"

#include "core/error.h"

namespace farspan {

void require_draft_head(const Config& config) {
  if (const Json dspark = config["dspark_block_size"]; !dspark.is_off())
    dspark.refuse_because("speculative 'mtp' does not run a DSpark drafter; use 'ngram'");
  const Json layers = config.any_of({"num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers"});
  if (layers && layers.integer(0, Config::kMaxSize) == 0)
    layers.refuse_because("speculative 'mtp' needs a head for multi-token prediction; use 'ngram'");
  if (const Json dedicated = config["mtp_use_dedicated_embeddings"]; dedicated.boolean_or(false))
    dedicated.refuse_because("speculative 'mtp' needs a head that shares the model's embedding; use 'ngram'");
}

void require_draft_head(const Weights& weights, const std::string& tensor) {
  require(weights.is_config_only() || weights.contains(tensor),
          "speculative 'mtp' needs the model's head for multi-token prediction, but this checkpoint has none "
          "(no tensor {}); use 'ngram'",
          tensor);
}

MtpInput::MtpInput(const DecoderConfig& c, Weights& weights, const Names& names) {
  require_draft_head(weights, names.projection + ".weight");
  embedding_norm_ = RmsNorm::load(c, weights, names.embedding_norm, c.width);
  hidden_norm_ = RmsNorm::load(c, weights, names.hidden_norm, c.width);
  projection_ = weights.matrix({weights.plain_linear(names.projection, {c.width, 2 * c.width})});
}

}  // namespace farspan
