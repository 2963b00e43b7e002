#include "backends/cpu/linear/matrix.h"

#include <algorithm>

#include "backends/cpu/linear/block_matrix.h"
#include "backends/cpu/linear/panel_matrix.h"

namespace farspan::cpu {

bool stays_in_blocks(const Weight& part, const MatrixSource& source, const Context& context) {
  return part.blocks && context.rounds && source.format != WeightFormat::float32 && !source.transposed;
}

// Each part of blocks stands alone, and the parts between those stay together.
StackedMatrix::StackedMatrix(const MatrixSource& source, Context& context, Packing packing) {
  const auto is_blocks = [&](const Weight& part) { return stays_in_blocks(part, source, context); };
  MatrixSource own = source;
  for (auto first = source.parts.begin(); first != source.parts.end();) {
    const bool in_blocks = is_blocks(*first);
    const auto end = in_blocks ? first + 1 : std::find_if(first, source.parts.end(), is_blocks);
    own.parts.assign(first, end);
    if (source.bias) own.bias = source.bias.slice(0, outputs, source.bias.shape[0]);
    if (in_blocks) {
      parts.push_back(std::make_unique<BlockMatrix>(own, context, packing));
    } else {
      parts.push_back(std::make_unique<PanelMatrix>(own, context, packing));
    }
    if (packing == Packing::at_load) parts.back()->settle(context);
    outputs += parts.back()->outputs;
    bytes += parts.back()->product_bytes();
    first = end;
  }
  inputs = parts[0]->inputs;
}

}  // namespace farspan::cpu
