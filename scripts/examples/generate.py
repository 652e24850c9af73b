"""Continues a text with a pretrained GPT-2 whose weights are split over the ranks.

pip install 'distrt[hub]' tokenizers
distrt run -n 2 scripts/examples/generate.py "The capital of France is"
"""

import argparse
from pathlib import Path

from tokenizers import Tokenizer

import distrt as flow

parser = argparse.ArgumentParser(description="Continue a text with a pretrained GPT-2.")
parser.add_argument("prompt", nargs="?", default="The capital of France is")
parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name or a folder")
parser.add_argument("--tokens", type=int, default=20, help="how many to add")
parser.add_argument("--temperature", type=float, default=0.0, help="0 takes the likeliest")
options = parser.parse_args()

placement = flow.placement.all("cuda" if flow.cuda.is_available() else "cpu")
model = flow.models.GPT.from_pretrained(options.model)
flow.distribute(model, placement, model.tensor_parallel_sbp())

if Path(options.model).is_dir():
    tokenizer = Tokenizer.from_file(str(Path(options.model, "tokenizer.json")))
else:
    tokenizer = Tokenizer.from_pretrained(options.model)
ids = tokenizer.encode(options.prompt).ids
prompt = flow.tensor([ids], placement=placement, sbp=flow.sbp.broadcast)
tokens = model.generate(prompt, options.tokens, temperature=options.temperature)
if flow.env.get_rank() == 0:
    print(tokenizer.decode(tokens[0].tolist()))
