#include "models/mtp_head.h"

#include "core/error.h"

namespace farspan {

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
