"""Fine-tunes a language model of transformers on a text file, with ZeRO-3.

pip install 'distrt[torch]' transformers
distrt run -n 2 scripts/examples/finetune_hf.py HuggingFaceTB/SmolLM2-135M-Instruct book.txt

Stop it at any time. Run it again, on any number of ranks, and it goes on from its last checkpoint.
No rank holds the whole model until the end, when it is written for transformers to load.
"""

import argparse
import json
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import distrt as flow
from distrt.utils.data import DataLoader, TensorDataset


def main() -> None:
    parser = argparse.ArgumentParser(description="Fine-tune a language model on a text file.")
    parser.add_argument("model", help="a hub name or a folder")
    parser.add_argument("text", type=Path, help="UTF-8 or UTF-16")
    parser.add_argument("--output", default="tuned", help="the folder for the trained model")
    parser.add_argument("--checkpoint", default="hf-checkpoint", help="a folder to resume from")
    parser.add_argument("--save-every", type=int, default=50, help="steps between checkpoints")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--batch-size", type=int, default=8, help="over all ranks")
    parser.add_argument("--length", type=int, default=128, help="tokens per sample")
    parser.add_argument("--lr", type=float, default=5e-5)
    options = parser.parse_args()

    try:
        content = options.text.read_bytes()
        text = content.decode(json.detect_encoding(content)).replace("\r\n", "\n")
        config = AutoConfig.from_pretrained(options.model)
        tokenizer = AutoTokenizer.from_pretrained(options.model)
    except (OSError, ValueError) as error:
        parser.error(f"cannot read {options.text} or {options.model}: {error}")
    ids = tokenizer.encode(text, verbose=False)
    if len(ids) < options.length:
        parser.error(f"{options.text} has {len(ids)} tokens, too few for --length {options.length}")
    windows = flow.tensor(ids).unfold(0, options.length, options.length)

    flow.manual_seed(0)
    placement = flow.placement.all("cuda" if flow.cuda.is_available() else "cpu")
    loader = DataLoader(TensorDataset(windows), options.batch_size, True, placement=placement)
    with torch.device("meta"):
        empty = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    model = flow.distribute(flow.from_torch(empty), placement)
    optimizer = flow.optim.AdamW(model.parameters(), options.lr)
    flow.nn.parallel.enable_zero(model, optimizer, stage=3)

    state = {"model": model, "optimizer": optimizer, "loader": loader}
    step = 0
    if flow.checkpoint.exists(options.checkpoint):
        step = flow.checkpoint.load(options.checkpoint, state)["step"]
        report(f"Resuming from {options.checkpoint} after {step} steps")
    else:
        model.load_pretrained(options.model)

    while step < options.steps:
        for (tokens,) in loader:
            loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
            optimizer.zero_grad()
            loss.backward()
            flow.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            step += 1
            report(f"step {step} loss {loss.item():.4f}")
            if step % options.save_every == 0 or step == options.steps:
                flow.checkpoint.save(options.checkpoint, state | {"step": step})
            if step == options.steps:
                break

    trained = flow.to_torch(model)
    if flow.env.get_rank() == 0:
        trained.save_pretrained(options.output)
        tokenizer.save_pretrained(options.output)
    report(f"Wrote {options.output}")


def report(line: str) -> None:
    if flow.env.get_rank() == 0:
        print(line, flush=True)


if __name__ == "__main__":
    main()
