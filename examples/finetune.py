"""Fine-tunes a pretrained causal language model from Hugging Face on a text file. Needs `transformers`.

oarlock run -n 2 --pp 2 examples/finetune.py --model distilbert/distilgpt2 --text book.txt --output tuned
oarlock run -n 2 --fsdp examples/finetune.py --text book.txt --lora 8 --lr 1e-3 --output adapter  # needs peft

Then from_pretrained("tuned") loads the result. The losses are those of one process, in every layout.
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
    parser.add_argument("--lora", type=int, default=0, metavar="RANK", help="tune adapters of this rank only")
    parser.add_argument("--dropout", action="store_true", help="use the model's; its masks vary by layout")
    parser.add_argument("--every", type=int, default=25, metavar="STEPS", help="how often to save")
    parser.add_argument("--checkpoint", metavar="DIR", help="save here, and resume from here")
    parser.add_argument("--output", metavar="DIR", help="for the tuned model; by default, --checkpoint")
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
    net = AutoModelForCausalLM.from_pretrained(args.model)  # In its own dtype, it maps the files.
    net.config.dtype = torch.float32
    if args.lora:
        from peft import LoraConfig, get_peft_model

        lora = LoraConfig(
            r=args.lora, lora_alpha=2 * args.lora, target_modules="all-linear", task_type="CAUSAL_LM"
        )
        net = get_peft_model(net, lora)
    elif args.checkpoint and world.is_primary:
        # So that `oarlock export DIR DIR/model.safetensors` completes the folder at any time.
        net.config.save_pretrained(args.checkpoint)
        tokenizer.save_pretrained(args.checkpoint)
    model = oarlock.parallelize(net.train(args.dropout), dtype=torch.float32)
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
            oarlock.save(args.checkpoint, model, optimizer, batches, trainable_only=bool(args.lora))

    if output := args.output or args.checkpoint:
        model.save_pretrained(output)
        if world.is_primary:
            tokenizer.save_pretrained(output)
        world.print(f"saved to {output}")


if __name__ == "__main__":
    main()
