"""PyTorch's ways to attend over rows that are already in one piece. Heads are the rows of each product."""

import torch

PRODUCTS = ["queries by keys", "keys by queries", "fused"]

# The kernel behind scaled_dot_product_attention, which also gives the log-sum-exp.
_fused = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu


def attend(
    q: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    products: str,
    *,
    mask: torch.Tensor | None = None,
    with_lse: bool = False,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """q [T, H, D], already scaled, over keys [T, K, D] or [K, D] -> out [T, H, Dv] and f32 lse [T, H].

    Values that are narrower than the keys are their first channels. `mask` [T, 1, M] is added to the scores
    of the last M keys.
    """
    if products == "fused":
        return _attend_fused(q, keys, values, mask)
    if products == "queries by keys":
        scores = q @ keys.mT
    elif keys.ndim == 3:
        scores = (keys @ q.mT).mT.contiguous()
    else:
        scores = (keys @ q.flatten(0, 1).T).T.contiguous().view(*q.shape[:2], -1)
    if mask is not None:
        scores[..., -mask.shape[-1] :] += mask
    weights = scores.softmax(-1)
    lse = scores.amax(-1).float() - weights.amax(-1).float().log() if with_lse else None
    return weights @ values, lse


def _attend_fused(
    q: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, mask: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor]:
    # The fused kernel takes one width for keys and values.
    width = values.shape[-1]
    if width < keys.shape[-1]:
        values = keys
    if mask is not None:
        mask = torch.nn.functional.pad(mask, (keys.shape[-2] - mask.shape[-1], 0))[None]
    keys, values = (rows.view(1, -1, *rows.shape[-2:]) for rows in (keys, values))
    out, lse = _fused(q[None], keys, values, attn_mask=mask, scale=1.0)
    return out[0, ..., :width], lse[0]


def merge(
    parts: list[tuple[torch.Tensor, torch.Tensor | None]], sink: torch.Tensor, out: torch.Tensor
) -> None:
    """Joins results over different keys, and the sink [H], into out [T, H, Dv]."""
    lses = torch.stack([*(lse for _, lse in parts), sink.expand(out.shape[:2])])
    weights = lses.softmax(0).to(out.dtype)[..., None]
    torch.mul(parts[0][0], weights[0], out=out)
    for i in range(1, len(parts)):
        out.addcmul_(parts[i][0], weights[i])
