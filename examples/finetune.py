"""Fine-tunes a pretrained causal language model from Hugging Face on a text file. Needs `transformers`.

oarlock run -n 2 --pp 2 examples/finetune.py --model distilbert/distilgpt2 --text book.txt --checkpoint tuned
oarlock export tuned tuned/model.safetensors    # now from_pretrained("tuned") loads it
"""

import argparse
from itertools import islice
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import oarlock


def loss_fn(model, tokens):
    return model(input_ids=tokens, labels=tokens, use_cache=False).loss


def main():
    parser = argparse.ArgumentParser(description="Fine-tune a pretrained causal language model on a text.")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the Hub, or a folder")
    parser.add_argument("--text", type=Path, required=True, metavar="FILE")
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--batch-size", type=int, default=8, help="over all ranks")
    parser.add_argument("--context", type=int, default=128, help="tokens in a row")
    parser.add_argument("--lr", type=float, default=5e-5)
    parser.add_argument("--every", type=int, default=25, metavar="STEPS", help="how often to save")
    parser.add_argument("--checkpoint", metavar="DIR", help="save here, and resume from here")
    args = parser.parse_args()
    if not args.text.is_file():
        parser.error(f"there is no file {args.text}")

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokens = torch.tensor(tokenizer(args.text.read_text("utf-8", "replace"), verbose=False).input_ids)
    if len(tokens) < args.context:
        parser.error(f"{args.text} has {len(tokens)} tokens, fewer than --context {args.context}")
    rows = tokens.unfold(0, args.context, args.context)

    world = oarlock.init()
    world.print(world.summary())
    torch.manual_seed(0)
    module = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).train()
    if args.checkpoint and world.is_primary:
        module.config.save_pretrained(args.checkpoint)
        tokenizer.save_pretrained(args.checkpoint)
    model = oarlock.parallelize(module)
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr)
    batches = oarlock.Batches(rows, args.batch_size, epochs=args.steps)  # --steps ends the loop
    if args.checkpoint and oarlock.load(args.checkpoint, model, optimizer, batches, missing_ok=True):
        world.print(f"resumed at step {batches.step}")

    for batch in islice(batches, max(args.steps - batches.step, 0)):
        loss = model.forward_backward(loss_fn, batch)
        model.clip_grad_norm(1.0)
        optimizer.step()
        optimizer.zero_grad()
        world.print(f"step {batches.step:4} loss {loss:.4f}")
        if args.checkpoint and (batches.step % args.every == 0 or batches.step == args.steps):
            oarlock.save(args.checkpoint, model, optimizer, batches)


if __name__ == "__main__":
    main()
