#include "core/error.h"
#include "formats/block_type.h"

namespace farspan {

void decode_blocks(BlockType type, const std::byte* /*blocks*/, int64_t /*columns*/, DecodedSlice& /*out*/) {
  refuse("weights of type {} are not supported", block_info(type).name);
}

}  // namespace farspan
