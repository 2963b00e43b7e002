#include "checkpoint/checkpoint.h"

#include "checkpoint/gguf/parts.h"
#include "checkpoint/reader.h"

namespace farspan {

Checkpoint::Checkpoint(const std::filesystem::path& model)
    : gguf_file_(find_gguf(model)),
      reader_(gguf_file_.empty() ? safetensors_reader(model) : gguf_reader(gguf_file_)) {}

Checkpoint::~Checkpoint() = default;

const std::filesystem::path& Checkpoint::folder() const { return reader_->shards().folder(); }

int64_t Checkpoint::parameters() const { return reader_->parameters(); }

std::string Checkpoint::weight_types() const { return reader_->weight_types(); }

bool Checkpoint::contains(std::string_view name) const { return reader_->contains(name); }

Tensor Checkpoint::tensor(std::string_view name) const { return reader_->tensor(name); }

std::optional<Weight> Checkpoint::matrix(std::string_view name) const { return reader_->matrix(name); }

void Checkpoint::release(const Tensor& part) const { reader_->shards().release(part); }

std::string Checkpoint::identity() const { return reader_->shards().identity(); }

std::map<std::string, std::string_view> Checkpoint::headers() const { return reader_->shards().headers(); }

std::map<std::string, Digest> Checkpoint::samples() const { return reader_->shards().samples(); }

void Checkpoint::read_unchanged(FunctionRef<void()> body) const { reader_->shards().read_unchanged(body); }

}  // namespace farspan
