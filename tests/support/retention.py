"""A `brumby` model in the quadratic form of power retention. It has no state, and shares no code with kvrelay's."""

import torch
from torch.nn import functional
from transformers.models.qwen3.modeling_qwen3 import Qwen3ForCausalLM, apply_rotary_pos_emb

from tests.support import tiny


class QuadraticRetention(torch.nn.Module):
    """This takes the place of a Qwen3 layer's attention, and keeps its projections and norms."""

    def __init__(self, attention):
        super().__init__()
        for name, child in attention.named_children():
            self.add_module(name, child)
        self.head_dim, self.group = attention.head_dim, attention.num_key_value_groups
        self.g_proj = torch.nn.Linear(
            self.k_proj.in_features, self.k_proj.out_features // self.head_dim, bias=self.k_proj.bias is not None
        )

    def forward(self, hidden_states, position_embeddings, **_):
        q, k, v = (
            projection(hidden_states).unflatten(2, (-1, self.head_dim)).transpose(1, 2)
            for projection in (self.q_proj, self.k_proj, self.v_proj)
        )
        q, k = apply_rotary_pos_emb(self.q_norm(q), self.k_norm(k), *position_embeddings)
        running = functional.logsigmoid(self.g_proj(hidden_states).double()).cumsum(1).transpose(1, 2)
        k, v, running = (part.double().repeat_interleave(self.group, 1) for part in (k, v, running))
        decay = (running[..., :, None] - running[..., None, :]).tril().exp().tril()
        weights = (q.double() @ k.mT / self.head_dim**0.5) ** 2 * decay
        mixed = weights @ v / weights.sum(-1, keepdim=True)
        return self.o_proj(mixed.transpose(1, 2).flatten(2).to(hidden_states.dtype)), None


class BrumbyForCausalLM(Qwen3ForCausalLM):
    @torch.no_grad()
    def generate(self, ids, max_new_tokens, **_):
        """Decode greedily, and compute the whole sequence for each token."""
        for _ in range(max_new_tokens):
            ids = torch.cat((ids, self(ids, use_cache=False).logits[:, -1:].argmax(2)), dim=1)
        return ids

    def save_pretrained(self, folder, **options):
        super().save_pretrained(folder, **options)
        tiny.edit_config(folder, model_type="brumby")


def random_brumby(seed=0, **changes):
    """The gates' bias is near 4, so that folded tokens still weigh enough to change an answer."""
    model = tiny.random_model("qwen3", seed, **{"attention_bias": True, "p": 2} | changes)
    model.__class__ = BrumbyForCausalLM
    for layer in model.model.layers:
        layer.self_attn = retention = QuadraticRetention(layer.self_attn)
        if retention.g_proj.bias is not None:
            torch.nn.init.normal_(retention.g_proj.bias, mean=4.0, std=0.5)
    return model
