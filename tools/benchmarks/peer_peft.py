"""Updates of low-rank adapters with `transformers` and `peft`, in float32. It runs in an environment of its own.

It takes the model's name and a JSON file with the rows of each update. The adapters have rank 16, and lie on the
attention's four projections and the feed-forward layers of every block.
"""

from __future__ import annotations

import json
import sys
from collections.abc import Callable

import numpy as np
import peft
import torch
import transformers

from tools.benchmarks import clips

_LAYERS = r"encoder\.layers\.\d+\..*\.(q_proj|k_proj|v_proj|o_proj|linear1|linear2)"


def main(name: str, listing: str, _: str) -> None:
    name, trained = name.removeprefix("hf://"), {}

    def load() -> Callable[[list[np.ndarray], list[str]], float]:
        processor = transformers.AutoProcessor.from_pretrained(name)
        model = transformers.ParakeetForTDT.from_pretrained(name, dtype=torch.float32)
        model = peft.get_peft_model(model, peft.LoraConfig(r=16, lora_alpha=32, target_modules=_LAYERS))
        model.eval()  # No dropout, and frozen batch statistics.
        weights = [weight for weight in model.parameters() if weight.requires_grad]
        trained["trained_weights"] = sum(weight.numel() for weight in weights)
        optimizer = torch.optim.AdamW(weights, lr=1e-5)

        def update(audio: list[np.ndarray], texts: list[str]) -> float:
            loss = model(**processor(audio, text=texts, sampling_rate=clips.SAMPLE_RATE)).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(weights, 5.0)
            optimizer.step()
            optimizer.zero_grad()
            return loss.item()

        return update

    print(json.dumps(clips.measure_updates(load, listing) | trained))


if __name__ == "__main__":
    main(*sys.argv[1:])
