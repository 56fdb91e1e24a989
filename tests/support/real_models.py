"""Tiny random configurations of well-known models."""

import torch
import torch.nn.functional as F
import transformers as hf
from support.parity import Case
from torch import nn
from transformers import (
    BertForMaskedLM,
    GPT2LMHeadModel,
    LlamaForCausalLM,
    MixtralForCausalLM,
    Qwen3ForCausalLM,
    T5ForConditionalGeneration,
    ViTForImageClassification,
)

SIZES = {"hidden_size": 32, "intermediate_size": 36, "num_hidden_layers": 4, "num_attention_heads": 4}
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
DECODER = {**SIZES, "vocab_size": 50, "num_key_value_heads": 2, "pad_token_id": 30}


def text(rows, step):
    """Padded to a length that changes from step to step. Some rows have no label at all."""
    length = 6 + 3 * step % 5
    ids = torch.randint(50, (rows, length))
    mask = torch.arange(length) < torch.randint(2, length + 1, (rows, 1))
    labels = ids.masked_fill(~mask, -100)
    labels[4:6] = -100
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": labels}


def own_loss(model, batch):
    return model(**batch).loss


def next_tokens(batch):
    return (batch["labels"][:, 1:] != -100).sum()


def tokens(batch):
    return (batch["labels"] != -100).sum()


def images(rows, _):
    return torch.randn(rows, 3, 8, 8), torch.randint(5, (rows,))


def llama(**options):
    return LlamaForCausalLM(hf.LlamaConfig(**DECODER, tie_word_embeddings=True, **options))


def self_checkpointing_llama():
    model = llama()
    model.gradient_checkpointing_enable()
    return model


def mixtral():
    return MixtralForCausalLM(hf.MixtralConfig(**DECODER, num_local_experts=4))


def with_router_penalty(model, batch):
    """The library's own balancing loss is no mean over rows, so no split of the batch could give it."""
    output = model(input_ids=batch["input_ids"], output_router_logits=True, output_hidden_states=True)
    penalty = torch.stack(output.router_logits).square().mean() + output.hidden_states[1].abs().mean()
    return output.logits.square().mean() + penalty


def gpt2():
    sizes = {"n_embd": 32, "n_layer": 4, "n_head": 4, "n_positions": 16, "bos_token_id": 0, "eos_token_id": 0}
    return GPT2LMHeadModel(hf.GPT2Config(vocab_size=51, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, **sizes))


def bert():
    return BertForMaskedLM(hf.BertConfig(vocab_size=50, max_position_embeddings=16, **SIZES, **NO_DROPOUT))


def vit():
    return ViTForImageClassification(
        hf.ViTConfig(image_size=8, patch_size=4, num_labels=5, **SIZES, **NO_DROPOUT)
    )


def t5():
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 36, "num_layers": 3, "num_heads": 4}
    return T5ForConditionalGeneration(
        hf.T5Config(vocab_size=50, dropout_rate=0.0, decoder_start_token_id=0, **sizes)
    )


class GptBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(16), nn.Linear(16, 48), nn.Linear(16, 16)
        self.mlp = nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 36), nn.GELU(), nn.Linear(36, 16))

    def forward(self, x):
        heads = self.qkv(self.norm(x)).unflatten(-1, (-1, 3, 4)).permute(3, 0, 2, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Gpt(nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.tokens = nn.Linear(16, 50, bias=False), nn.Embedding(50, 16)
        self.tokens.weight = self.head.weight
        self.blocks = nn.Sequential(*(GptBlock() for _ in range(4)))
        self.positions = nn.Parameter(torch.randn(16, 16))

    def forward(self, ids):
        return self.head(self.blocks(self.tokens(ids) + self.positions[: ids.shape[1]]))


def cnn():
    return nn.Sequential(
        nn.Conv2d(3, 6, 3, padding=1),
        nn.ReLU(inplace=True),
        nn.Conv2d(6, 7, 3),
        nn.ReLU(inplace=True),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(63, 16),
        nn.ReLU(),
        nn.Linear(16, 5),
    ).to(memory_format=torch.channels_last)


def transformer_encoder():
    layer = nn.TransformerEncoderLayer(24, 4, 16, dropout=0.0, batch_first=True)
    return nn.Sequential(
        nn.Flatten(2), nn.Linear(64, 24), nn.TransformerEncoder(layer, 4), nn.Flatten(), nn.Linear(72, 5)
    )


def classify(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


LLAMA = Case("llama", llama, own_loss, text, next_tokens)
REAL = [
    LLAMA,
    Case(
        "qwen3", lambda: Qwen3ForCausalLM(hf.Qwen3Config(**DECODER, head_dim=8)), own_loss, text, next_tokens
    ),
    Case("mixtral", mixtral, with_router_penalty, text),
    Case("self_checkpointing_llama", self_checkpointing_llama, own_loss, text, next_tokens),
    Case(
        "gpt2",
        gpt2,
        own_loss,
        text,
        next_tokens,
        {
            "transformer.h.*.attn.c_attn": "colwise_gather_output",
            "transformer.h.*.attn.c_proj": "rowwise_split_input",
            "transformer.h.*.mlp.c_fc": "colwise",
            "transformer.h.*.mlp.c_proj": "rowwise",
            "lm_head": "colwise_gather_output",
        },
    ),
    Case(
        "bert",
        bert,
        own_loss,
        text,
        tokens,
        {
            **{
                f"bert.encoder.layer.*.attention.self.{name}": "colwise" for name in ("query", "key", "value")
            },
            "bert.encoder.layer.*.attention.output.dense": "rowwise",
            "bert.encoder.layer.*.intermediate.dense": "colwise",
            "bert.encoder.layer.*.output.dense": "rowwise",
            "bert.embeddings.word_embeddings": "embedding_rowwise",
        },
    ),
    Case(
        "vit",
        vit,
        lambda model, batch: model(batch[0], labels=batch[1]).loss,
        images,
        plan={"vit.layers.*.mlp.fc1": "colwise", "vit.layers.*.mlp.fc2": "rowwise"},
    ),
    Case(
        "t5",
        t5,
        own_loss,
        text,
        tokens,
        {"*.block.*.layer.*.DenseReluDense.wi": "colwise", "*.block.*.layer.*.DenseReluDense.wo": "rowwise"},
    ),
    Case(
        "gpt",
        Gpt,
        lambda model, batch: F.cross_entropy(model(batch["input_ids"]).transpose(1, 2), batch["labels"]),
        text,
        tokens,
        {f"blocks.*.{name}": "colwise" for name in ("qkv", "mlp.1")}
        | {f"blocks.*.{name}": "rowwise" for name in ("out", "mlp.3")}
        | {"tokens": "embedding_rowwise"},
    ),
    Case("cnn", cnn, classify, images, plan={"6": "colwise", "8": "rowwise"}),
    Case(
        "transformer_encoder",
        transformer_encoder,
        classify,
        images,
        plan={"2.layers.*.linear1": "colwise", "2.layers.*.linear2": "rowwise"},
    ),
]
