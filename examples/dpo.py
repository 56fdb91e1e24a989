"""Direct preference optimisation with LoRA, and samples along the way. Needs `transformers` and `peft`.

oarlock run -n 2 --fsdp examples/dpo.py --data pairs.jsonl

Each line of the file has a "prompt", a "chosen" answer and a "rejected" one. Without a file, the model
learns to prefer capital letters.
"""

import argparse
import json
from pathlib import Path

import torch
import torch.nn.functional as F
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import oarlock

BETA = 0.1


def shouting():
    for a in range(2, 10):
        for b in range(2, 10):
            answer = f" The sum is {a + b}."
            yield {"prompt": f"What is {a} plus {b}?", "chosen": answer.upper(), "rejected": answer}


def margins(module, batch):
    """By how much each chosen answer is more likely than its rejected one."""
    ids, is_answer = batch["ids"].flatten(0, 1), batch["is_answer"].flatten(0, 1)
    logits = module(input_ids=ids, use_cache=False).logits
    losses = F.cross_entropy(logits[:, :-1].mT, ids[:, 1:], reduction="none")
    chosen, rejected = (losses * is_answer[:, 1:]).sum(1).view(-1, 2).unbind(1)
    return rejected - chosen


def loss_fn(module, batch):
    with torch.no_grad(), module.disable_adapter():
        reference = margins(module, batch)
    gains = margins(module, batch) - reference
    return -F.logsigmoid(BETA * gains).mean(), {"margin": gains.mean()}


def main():
    parser = argparse.ArgumentParser(description="Tune a causal language model on preferences, with LoRA.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name, or a folder")
    parser.add_argument("--data", type=Path, metavar="FILE")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--batch-size", type=int, default=8, help="over all ranks")
    parser.add_argument("--lr", type=float, default=5e-4)
    parser.add_argument("--every", type=int, default=8, metavar="STEPS", help="how often to print a sample")
    args = parser.parse_args()
    lines = args.data.read_bytes().splitlines() if args.data else []
    pairs = [json.loads(line) for line in lines if line.strip()] if args.data else list(shouting())

    tokenizer = AutoTokenizer.from_pretrained(args.model)

    def encode(text):
        return tokenizer(text, add_special_tokens=False).input_ids

    def collate(pairs):
        # Padding on the right needs no mask, since no real token looks ahead.
        rows = [
            (encode(pair["prompt"]), encode(pair[side])) for pair in pairs for side in ("chosen", "rejected")
        ]
        ids = [torch.tensor(prompt + answer) for prompt, answer in rows]
        is_answer = [torch.arange(len(prompt + answer)) >= len(prompt) for prompt, answer in rows]
        columns = {"ids": ids, "is_answer": is_answer}
        pad = torch.nn.utils.rnn.pad_sequence
        return {name: pad(each, batch_first=True).unflatten(0, (-1, 2)) for name, each in columns.items()}

    world = oarlock.init()
    world.print(world.summary())
    torch.manual_seed(0)
    lora = LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM")
    net = get_peft_model(AutoModelForCausalLM.from_pretrained(args.model), lora)
    model = oarlock.parallelize(net, dtype=torch.float32)
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr)
    batches = oarlock.Batches(pairs, args.batch_size, epochs=args.epochs, collate_fn=collate)
    prompt = torch.tensor([encode(pairs[0]["prompt"])])

    for batch in batches:
        loss, metrics = model.forward_backward(loss_fn, batch)
        optimizer.step()
        optimizer.zero_grad()
        world.print(f"step {batches.step:4} loss {loss:.4f} margin {metrics['margin']:.2f}")
        if batches.step % args.every == 0:
            # Only the first replica has a prompt, but every rank takes part.
            own = prompt[: world.layout.data_parallel_rank == 0]
            ids = model.generate(
                input_ids=own, attention_mask=torch.ones_like(own), max_new_tokens=12, do_sample=False
            )
            if world.is_primary:
                print(f"sample: {tokenizer.decode(ids[0])!r}")


if __name__ == "__main__":
    main()
