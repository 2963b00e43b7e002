"""Small models with a head for multi-token prediction, which is built from transformers' own layers."""

import copy
import tempfile
from pathlib import Path

import torch
from checkpoints import FULL, HYBRID, WINDOW, edit_tensors, random_model
from safetensors.torch import load_file

# What a model of one layer needs to be like its family's head.
_ONE_LAYER = {
    **{family: {"layer_types": [FULL]} for family in HYBRID},
    "deepseek_v3": {"first_k_dense_replace": 0},
    "deepseek_v32": {"first_k_dense_replace": 0},
    "deepseek_v4": {"layer_types": [WINDOW], "mlp_layer_types": ["moe"]},
}
_WRITE_TO_THE_RESIDUAL = (
    "o_proj.weight",
    "out_proj.weight",
    "o_b_proj.weight",
    "down_proj",
    "down_proj.weight",
)


def _run(decoder, streams=None, **inputs):
    """Returns what a head reads of a decoder's output, and that output. V4's head reads the four streams."""
    seen = []
    with (
        decoder.layers[0].register_forward_pre_hook(lambda *_: None if streams is None else (streams,)),
        decoder.layers[-1].register_forward_hook(lambda _, __, output: seen.append(output)),
    ):
        normed = decoder(**inputs, use_cache=False).last_hidden_state
    return seen[0] if seen[0].dim() == 4 else normed, normed


class ModelWithHead:
    """The head's layer and last norm are those of a second model, `block`, which has one layer."""

    def __init__(self, family, **config):
        self.family = family
        self.model = random_model(family, **config).requires_grad_(False)
        one_layer = config | _ONE_LAYER[family] | {"num_hidden_layers": 1}
        self.block = random_model(family, seed=1, **one_layer).requires_grad_(False)
        self.embedding_norm, self.hidden_norm = (copy.deepcopy(self.block.model.norm) for _ in range(2))
        self.embedding_norm.weight.copy_(self.embedding_norm.weight.roll(1))
        self.hidden_norm.weight.copy_(self.hidden_norm.weight.roll(2))
        width = self.model.config.hidden_size
        self.generator = torch.Generator().manual_seed(2)
        self.projection = torch.randn(width, 2 * width, generator=self.generator) * (2 * width) ** -0.5

    def hidden_states(self, tokens):
        return _run(self.model.model, input_ids=torch.tensor([tokens]))[0]

    def guess(self, hidden, next_tokens):
        """Returns the head's own hidden states, and its logits for the last of them."""
        embedding = self.embedding_norm(self.model.model.embed_tokens(torch.tensor([next_tokens])))
        of_embedding, of_hidden = self.projection.chunk(2, dim=1)
        first, second = embedding @ of_embedding.T, self.hidden_norm(hidden) @ of_hidden.T
        if hidden.dim() == 4:
            hidden, normed = _run(self.block.model, first[:, :, None] + second, inputs_embeds=first)
        else:
            hidden, normed = _run(self.block.model, inputs_embeds=first + second)
        return hidden, self.model.lm_head(normed[0, -1])

    def make_predictable(self, acceptance, sharpness=0.35):
        """Makes the model run through its vocabulary in one cycle, and the head right for a share of it.

        Each half of a token's embedding is a code of random signs. The output head knows the next token by
        the first, and the draft head puts the second in its place. The layers add little, but they still
        move every logit. Returns the tokens in their order.
        """
        count, width = self.model.lm_head.weight.shape
        half = width // 2
        cycle = torch.randperm(count, generator=self.generator)
        codes = torch.randint(2, (count, half), generator=self.generator) * 2.0 - 1
        right = torch.rand(count, 1, generator=self.generator) < acceptance
        self.model.model.embed_tokens.weight.copy_(
            torch.cat([codes, codes.where(right, codes.roll(1, 0))], 1)
        )
        self.model.lm_head.weight.zero_()[cycle.roll(-1), :half] = sharpness * codes[cycle]
        self.projection *= 0.05
        self.projection[:, half:width] += torch.eye(half).repeat(2, 1)
        for norm in (self.model.model.norm, self.block.model.norm, self.embedding_norm):
            norm.weight.fill_(0 if self.family in HYBRID else 1)
        for name, weight in (*self.model.named_parameters(), *self.block.named_parameters()):
            if name.endswith(_WRITE_TO_THE_RESIDUAL):
                weight *= 0.05
        return cycle.tolist()

    def save(self, folder):
        """Gives the head's tensors the names that their authors publish."""
        self.model.save_pretrained(folder)
        with tempfile.TemporaryDirectory() as other:
            self.block.save_pretrained(other)
            block = {name: x.clone() for name, x in load_file(Path(other) / "model.safetensors").items()}
        if self.family in HYBRID:
            prefix, layer = "mtp.", "mtp.layers.0."
            names = ["pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm", "fc"]
        elif self.family == "deepseek_v4":
            prefix = layer = "mtp.0."
            names = ["enorm", "hnorm", "norm", "e_proj", "h_proj"]
        else:
            prefix = layer = f"model.layers.{self.model.config.num_hidden_layers}."
            names = ["enorm", "hnorm", "shared_head.norm", "eh_proj"]
        norms = [norm.weight for norm in (self.embedding_norm, self.hidden_norm, self.block.model.norm)]
        own = [*norms, *self.projection.chunk(len(names) - len(norms), dim=1)]
        with edit_tensors(folder) as tensors:
            tensors |= {f"{prefix}{name}.weight": x.clone() for name, x in zip(names, own, strict=True)}
            for saved, x in block.items():
                name = saved.replace("model.layers.0.", layer).replace(
                    "model.hc_head.hc_", f"{layer}hc_head_"
                )
                if name != saved:
                    tensors[name.replace(".attn.norm.", ".attn.kv_norm.")] = x
        return folder
