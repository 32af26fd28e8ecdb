"""Time a compiled BERT-base with random weights. docs/tutorial.md speeds this program up without editing it."""

import statistics
import time

import torch
import transformers

ROUNDS, BATCHES = 10, 10

torch.manual_seed(0)
config = transformers.BertConfig()
model = transformers.AutoModelForSequenceClassification.from_config(config, dtype=torch.bfloat16).cuda().eval()
compiled = torch.compile(model)
tokens = torch.randint(config.vocab_size, (128, 256), device="cuda")
mask = torch.ones_like(tokens)

milliseconds = []
with torch.no_grad():
    for _ in range(ROUNDS):
        started = time.perf_counter()
        for _ in range(BATCHES):
            logits = compiled(tokens, attention_mask=mask).logits
        torch.cuda.synchronize()
        milliseconds.append(1e3 * (time.perf_counter() - started) / BATCHES)

print(f"{statistics.median(milliseconds):.2f} ms a batch; the mean logit is {logits.float().mean():.3f}")
