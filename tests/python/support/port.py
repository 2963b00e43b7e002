"""A port of one layer's attention to bfloat16, in PyTorch, into which a fault can be planted."""

import shutil

import torch


def read_raw(path):
    return torch.frombuffer(bytearray(path.read_bytes()), dtype=torch.bfloat16)


def write_raw(path, tensor):
    tensor.bfloat16().contiguous().view(torch.int16).numpy().tofile(path)


def run_port(reference, folder, fault=None):
    """Takes the input and the weights from the raw folder `reference`, and dumps its stages to `folder`."""
    shutil.copytree(reference, folder)
    shape = dict(line.split("=") for line in (folder / "shape.txt").read_text().split())
    tokens, width, heads, kv_heads, head_width = (int(shape[key]) for key in ("S", "D", "Hq", "Hkv", "Dh"))
    given = {path.stem: read_raw(path) for path in folder.glob("*.bin")}

    def planted(name, wrong, right):
        return wrong if fault == name else right

    def norm(x, weight, eps=float(shape["eps"])):
        if weight is None:
            return x
        return (x.float() * (x.float().square().mean(-1, keepdim=True) + eps).rsqrt()).bfloat16() * weight

    def project(x, name):
        weight = given[f"w_{name}_proj"]
        weight = planted(f"{name} transposed", weight.view(x.shape[1], -1).T, weight.view(-1, x.shape[1]))
        return torch.nn.functional.linear(x, weight, given.get(f"b_{name}_proj"))

    def angles(kind):
        theta = float(shape["theta"]) * planted(f"theta in {kind}", 100, 1)
        first = int(shape.get("start", 0)) + planted(f"position in {kind}", 1, 0)
        positions = torch.arange(first, first + tokens).float()
        return torch.outer(positions, 1 / theta ** (torch.arange(0, head_width, 2) / head_width)).repeat(1, 2)

    def rope(x, turns):
        cos, sin = (
            turns.cos().bfloat16()[:, None],
            turns.sin().bfloat16()[:, None] * planted("sin flipped", -1, 1),
        )
        if fault == "interleaved":
            x = torch.cat([x[..., 0::2], x[..., 1::2]], -1)
        low, high = x.chunk(2, -1)
        turned = x * cos + torch.cat([-high, low], -1) * sin
        return planted("interleaved", torch.stack(turned.chunk(2, -1), -1).flatten(-2), turned)

    x = given["x_input"].view(tokens, width)
    weight = given["w_input_norm"]
    normed = planted("eps", norm(x, weight, 1e-3), norm(x, planted("1 + weight", 1 + weight, weight)))
    normed = planted("no input norm", x, normed)
    q, k, v = (project(normed, name).view(tokens, -1, head_width) for name in "qkv")
    q = planted("no q norm", q, norm(q, given.get("w_q_norm")))
    k = planted("no k norm", k, norm(k, given.get(planted("norms swapped", "w_q_norm", "w_k_norm"))))
    table = angles("table")
    turns = angles("rope") if fault in ("theta in rope", "position in rope") else table
    q_roped, k_roped = rope(q, turns), planted("k not roped", k, rope(k, turns))

    kv_of = planted(
        "heads in turn", torch.arange(heads) % kv_heads, torch.arange(heads) // (heads // kv_heads)
    )
    scores = torch.einsum("thd,shd->hts", q_roped, k_roped[:, kv_of]) * planted(
        "no scale", 1, head_width**-0.5
    )
    ahead = planted("no mask", tokens, planted("mask off by one", 1, 0))
    scores = scores.masked_fill(torch.ones(tokens, tokens).triu(1 + ahead).bool(), -torch.inf)
    attended = torch.einsum("hts,shd->thd", scores.float().softmax(-1).bfloat16(), v[:, kv_of]).contiguous()
    if fault == "one head":
        attended[4, 2] = attended[3, 2]
    final = planted("no residual", 0, planted("normed residual", normed, x)) + project(
        attended.flatten(1), "o"
    )

    stages = {
        "x_input": planted("residual in place", final, planted("norm in place", normed, x)),
        "x_normed": normed,
        "q_normed": planted("rope in place", q_roped, q),
        "k_normed": planted("heads first", k.transpose(0, 1), k),
        "cos": table.cos(),
        "sin": table.sin(),
        "q_roped": q_roped,
        "k_roped": k_roped,
        "attn_out": attended,
        "final_out": planted("not waited for", 0 * final, final),
    }
    for name, value in stages.items():
        write_raw(folder / f"{name}.bin", value)
    return folder
