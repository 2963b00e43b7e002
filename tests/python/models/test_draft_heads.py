"""The heads for multi-token prediction against transformers, and the checkpoints that have none."""

import numpy as np
import pytest
import torch
from checkpoints import (
    DEEPSEEK,
    HYBRID,
    TOLERANCES,
    edit_json,
    edit_tensors,
    random_checkpoint,
    random_tokens,
    relative_errors,
)
from draft_heads import ModelWithHead
from published import E8M0, SHAPES, quantise, use_published_config
from transformers import AutoModelForCausalLM
from transformers.modeling_layers import MtpModel

from farspan import LLM, SamplingParams

# The second guess needs a row in the same page as the first, and V4's small window has two rows in a page.
PROMPT = random_tokens(75)


def two_guesses(folder, **options):
    """Returns the tokens that the head reads after the prompt, and its logits for each."""
    logits = []

    def keep(_, array, positions):
        assert positions.tolist() == [len(PROMPT) + len(logits)]
        logits.extend(array)

    options |= {"speculative": "mtp", "max_num_batched_tokens": 32, "threads": 1}
    with LLM(folder, **options) as llm, llm.hook("draft_logits", keep):
        (output,) = llm.generate([PROMPT], SamplingParams(temperature=0, max_tokens=1), use_tqdm=False)
    tokens = [*output["token_ids"], int(logits[0].argmax())]
    return tokens, np.stack(logits)


def expected_guesses(hidden, guess, tokens):
    own, first = guess(hidden, [*PROMPT[1:], tokens[0]])
    _, second = guess(torch.cat([hidden, own[:, -1:]], 1), [*PROMPT[1:], *tokens])
    return torch.stack([first, second]).detach().numpy()


@pytest.mark.parametrize("family", [*HYBRID, *DEEPSEEK])
def test_a_guess_and_the_one_that_it_feeds_match_transformers_layers(family, tmp_path):
    pair = ModelWithHead(family)
    tokens, logits = two_guesses(pair.save(tmp_path), dtype="float32")
    expected = expected_guesses(pair.hidden_states(PROMPT), pair.guess, tokens)
    assert relative_errors(logits, expected).max() < TOLERANCES["float32"]


def test_deepseeks_head_matches_transformers_own(tmp_path):
    model = AutoModelForCausalLM.from_pretrained(ModelWithHead("deepseek_v3").save(tmp_path))
    model._keys_to_ignore_on_load_unexpected = [r"model\.layers\.3.*"]  # it looks for layer 61
    head = MtpModel.from_pretrained(model)

    def guess(hidden, tokens):
        positions = 1 + torch.arange(len(tokens))[None]
        own = head.forward_layer(0, hidden, positions, None, input_ids=torch.tensor([tokens]))
        return own, head.shared_head(own[0, -1])

    tokens, logits = two_guesses(tmp_path, dtype="float32")
    expected = expected_guesses(model.model(torch.tensor([PROMPT])).last_hidden_state, guess, tokens)
    assert relative_errors(logits, expected).max() < TOLERANCES["float32"]


def test_v4s_head_runs_in_its_published_formats(tmp_path):
    twin = ModelWithHead("deepseek_v4", **SHAPES["deepseek_v4"], n_routed_experts=4).save(tmp_path / "twin")
    use_published_config(twin)
    tokens, logits = two_guesses(quantise(twin, tmp_path / "quantised", scales=E8M0, experts="fp4"))
    expected_tokens, expected = two_guesses(twin, dtype="float32")
    assert tokens == expected_tokens
    assert relative_errors(logits, expected).max() < TOLERANCES["auto"]


@pytest.mark.parametrize(
    ("family", "cause"),
    [
        ("qwen3", "head for multi-token prediction, which qwen3 has not"),
        ("qwen3_5_text", r"has none \(no tensor mtp.fc.weight\)"),
        ("deepseek_v3", r"has none \(no tensor model.layers.3.eh_proj.weight\)"),
        ("deepseek_v4", r"has none \(no tensor mtp.0.e_proj.weight\)"),
    ],
)
def test_a_checkpoint_without_a_head_is_refused(family, cause, tmp_path):
    with pytest.raises(ValueError, match=f"speculative 'mtp' needs .*{cause}"):
        LLM(random_checkpoint(family, tmp_path), speculative="mtp")


def test_a_head_that_is_disowned_or_of_another_kind_is_refused_but_only_if_asked_for(tmp_path):
    folder = ModelWithHead("deepseek_v4").save(tmp_path)
    path = folder / "config.json"
    with edit_json(path) as config:
        del config["num_nextn_predict_layers"]
    for key, value in [
        ("num_nextn_predict_layers", 0),
        ("mtp_num_hidden_layers", 0),
        ("mtp_use_dedicated_embeddings", True),
        ("dspark_block_size", 5),
    ]:
        with edit_json(path) as config:
            config[key] = value
        with pytest.raises(ValueError, match=f"{key} is .*, but speculative 'mtp'"):
            LLM(folder, speculative="mtp")
        LLM(folder, speculative="ngram").close()
        with edit_json(path) as config:
            del config[key]

    with edit_tensors(folder) as tensors:
        del tensors["mtp.0.hc_head_fn"]
    with pytest.raises(ValueError, match=r"mtp\.0\.hc_head_fn"):
        LLM(folder, speculative="mtp")
    with pytest.raises(ValueError, match="speculative 'mtp' does not run with device 'cuda'"):
        LLM(folder, speculative="mtp", device="cuda")
