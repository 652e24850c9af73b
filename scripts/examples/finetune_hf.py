"""Fine-tunes a language model of transformers on a text file, in layouts that distrt chooses.

pip install 'distrt[torch]' transformers
distrt run -n 2 scripts/examples/finetune_hf.py HuggingFaceTB/SmolLM2-135M-Instruct book.txt

Stop it at any time. Run it again, on any number of ranks, and it goes on from its last checkpoint.
Each rank reads only its own shards of the weights. At the end the model is gathered, and written
for transformers to load.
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
    parser.add_argument("--parallel", choices=["auto", "zero"], default="auto", help="or ZeRO-3")
    parser.add_argument("--memory", type=float, help="GiB per rank for auto; default: the device's")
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
    with torch.device("meta"):
        empty = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    model = flow.from_torch(empty)
    strategy = flow.auto.Strategy(placement, (flow.sbp.split(0),), zero_stage=3)
    if options.parallel == "auto":
        example = flow.zeros(
            min(options.batch_size, len(windows)), options.length, dtype=flow.int64
        )
        memory = options.memory and options.memory * 2**30
        strategy = flow.auto.search(model, loss_fn, (example,), placement, memory=memory)
        report(f"{strategy}\n")
    optimizer = flow.optim.AdamW(model.parameters(), options.lr)
    strategy.apply(model, optimizer)
    layout = {"placement": strategy.placement, "sbp": strategy.batch_sbp}
    loader = DataLoader(TensorDataset(windows), options.batch_size, True, **layout)

    state = {"model": model, "optimizer": optimizer, "loader": loader}
    step = 0
    if flow.checkpoint.exists(options.checkpoint):
        step = flow.checkpoint.load(options.checkpoint, state)["step"]
        report(f"Resuming from {options.checkpoint} after {step} steps")
    else:
        model.load_pretrained(options.model)

    while step < options.steps:
        for (tokens,) in loader:
            optimizer.zero_grad()
            loss = loss_fn(model, tokens)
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


def loss_fn(model: flow.nn.Module, tokens: flow.Tensor) -> flow.Tensor:
    return model(input_ids=tokens, labels=tokens, use_cache=False).loss


def report(line: str) -> None:
    if flow.env.get_rank() == 0:
        print(line, flush=True)


if __name__ == "__main__":
    main()
