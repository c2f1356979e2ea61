"""Writes a small random model of each kind that `rnnt.pretrained` loads, with what `transformers` computes from it.

Run it in the environment of `transformers`, not in this package's:

  .peers/transformers/bin/python tools/make_pretrained_fixtures.py tests/fixtures/pretrained
"""

from __future__ import annotations

import json
import shutil
import string
import sys
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import soundfile
import tokenizers
import torch
import transformers
from transformers.loss.loss_tdt import tdt_loss

SPEECH = Path(__file__).resolve().parent.parent / "rnnt/assets/demo/sample.wav"
STARTS = [4000 + 1500 * clip for clip in range(8)]
LENGTHS = [160 * frames + extra for frames, extra in enumerate([0, 159, 1, 40, 41, 80, 0, 120], start=48)]
"""Every remainder of 8 frames, and ends on either side of a hop and of a window."""
PIECES = ["<unk>", "<pad>", "▁", *string.ascii_lowercase, "▁t", "▁a", "A", "."]
BLANK = len(PIECES)
LABELS = [[2, 7, 7], [30]]
ENCODER = {
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 32,
    "conv_kernel_size": 5,
    "subsampling_conv_channels": 4,
    "num_mel_bins": 16,
}
DECODER = {"vocab_size": BLANK + 1, "blank_token_id": BLANK, "pad_token_id": 1, "decoder_hidden_size": 8}
LOOKAHEADS = [1, 3, 0]


def make_models() -> dict[str, Any]:
    """Between them they take each branch of the conversion. The first has the settings of parakeet-tdt-0.6b-v3."""
    plain = {"attention_bias": False, "convolution_bias": False, "scale_input": False, "num_mel_bins": 128}
    window = {"sliding_window": 5, "default_num_lookahead_tokens": LOOKAHEADS[0]}
    ctc = {"encoder_config": ENCODER | {"attention_bias": False}, "vocab_size": BLANK + 1, "pad_token_id": BLANK}
    few = DECODER | {"max_symbols_per_step": 3}
    return {
        "tdt": transformers.ParakeetForTDT(transformers.ParakeetTDTConfig(encoder_config=ENCODER | plain, **DECODER)),
        "rnnt": transformers.ParakeetForRNNT(transformers.ParakeetRNNTConfig(encoder_config=dict(ENCODER), **few)),
        "streaming": transformers.NemotronAsrStreamingForRNNT(
            transformers.NemotronAsrStreamingConfig(encoder_config=ENCODER | window, **few)
        ),
        "ctc": transformers.ParakeetForCTC(transformers.ParakeetCTCConfig(**ctc)),
    }


def make_processor(kind: str, bins: int) -> Any:
    vocabulary = {piece: token for token, piece in enumerate(PIECES)}
    library: Any = tokenizers  # The release that transformers needs may not be the one that this package has.
    backend = library.Tokenizer(library.models.BPE(vocabulary, [("▁", "t"), ("▁", "a")], unk_token="<unk>"))
    backend.pre_tokenizer, backend.decoder = library.pre_tokenizers.Metaspace(), library.decoders.Metaspace()
    backend.add_special_tokens(["<unk>", "<pad>", "<blank>"])
    tokenizer = transformers.ParakeetTokenizer(tokenizer_object=backend, unk_token="<unk>", pad_token="<pad>")
    if kind != "streaming":
        return transformers.ParakeetProcessor(transformers.ParakeetFeatureExtractor(bins), tokenizer)
    extractor = transformers.NemotronAsrStreamingFeatureExtractor(bins)
    return transformers.NemotronAsrStreamingProcessor(extractor, tokenizer, supported_num_lookahead_tokens=LOOKAHEADS)


def randomize(model: Any, kind: str, inputs: Any) -> None:
    """Leaves no bias at 0 and no scale at 1, which would hide a wrong mapping. Blanks and labels both come up."""
    for name, weight in model.state_dict().items():
        if name.endswith("running_var") or ("norm" in name and name.endswith("weight")):
            weight.uniform_(0.5, 1.5)
        elif weight.is_floating_point():
            weight.normal_(0, 0.2 if weight.ndim == 1 else weight[0].numel() ** -0.5)
    if kind == "ctc":
        model.to(torch.bfloat16).to(torch.float32)
        return
    # A random encoder's frames are much alike, so the joiner is made to see their differences.
    frames = model.get_audio_features(**inputs).pooler_output.detach()[:, :6].flatten(0, 1)
    model.encoder_projector.weight.data /= frames.std(0)[:, None]
    model.encoder_projector.bias.data = (model.encoder_projector.bias.data - frames.mean(0)) / frames.std(0)
    model.decoder.embedding.weight.data *= 8
    model.decoder.decoder_projector.weight.data *= 6
    model.joint.head.weight.data *= 2
    model.joint.head.weight.data[BLANK] = 0
    model.joint.head.bias.data[BLANK] = 2.5
    if kind == "tdt":
        model.joint.head.bias.data[BLANK + 1 :] = torch.tensor([0.5, 1.5, 0.0, -1.0, -1.0])
    model.generation_config.decoder_start_token_id = BLANK
    model.generation_config.suppress_tokens = list(range(BLANK + 1, model.joint.head.out_features)) or None


def outputs(model: Any, processor: Any, kind: str, clips: list[np.ndarray]) -> dict[str, Any]:
    inputs = processor(clips, sampling_rate=16000)
    encoded = model.encoder(**inputs)
    found = {
        "features": inputs["input_features"],
        "feature_lengths": inputs["attention_mask"].sum(1),
        "encoded": encoded.last_hidden_state,
        "encoded_lengths": encoded.attention_mask.sum(1),
    }
    if kind == "streaming":
        for lookahead in LOOKAHEADS:
            chunked = model.encoder(**{**inputs, "num_lookahead_tokens": lookahead})
            found[f"encoded_in_chunks_of_{lookahead + 1}"] = chunked.last_hidden_state
    if kind != "ctc":
        alone = (model.generate(**processor(clip, sampling_rate=16000), max_new_tokens=99) for clip in clips)
        found["texts"] = [processor.batch_decode(each.sequences, skip_special_tokens=True)[0] for each in alone]
        print(kind, found["texts"])
    return {name: np.asarray(value) for name, value in found.items()}


def tdt_losses(model: Any, processor: Any, clips: list[np.ndarray]) -> torch.Tensor:
    inputs, counts = processor(clips, sampling_rate=16000), torch.tensor([len(row) for row in LABELS])
    labels = torch.nn.utils.rnn.pad_sequence([torch.tensor(row) for row in LABELS], batch_first=True)
    logits = model(**inputs, decoder_input_ids=torch.nn.functional.pad(labels, (1, 0), value=BLANK)).logits
    frames = model.encoder(**inputs).attention_mask.sum(1)
    tokens, durations = logits[..., : BLANK + 1], logits[..., BLANK + 1 :]
    return tdt_loss(tokens, durations, labels, frames, counts, BLANK, model.config.durations, reduction="none")


def save(model: Any, processor: Any, kind: str, folder: Path) -> None:
    """One model is stored in shards, and one in bfloat16 with the older file for its features."""
    processor.save_pretrained(folder)
    if kind == "ctc":
        (folder / "processor_config.json").unlink()
        processor.feature_extractor.save_pretrained(folder)
        model.to(torch.bfloat16)
    model.save_pretrained(folder, max_shard_size="20KB" if kind == "rnnt" else "1GB")
    for unread in ("generation_config.json", "tokenizer_config.json"):
        (folder / unread).unlink(missing_ok=True)


def main(output: str) -> None:
    speech = soundfile.read(SPEECH, dtype="float32")[0]
    clips = [speech[start : start + length] for start, length in zip(STARTS, LENGTHS, strict=True)]
    for kind, model in make_models().items():
        folder = Path(output, kind)
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        torch.manual_seed(0)
        processor = make_processor(kind, model.config.encoder_config.num_mel_bins)
        randomize(model.eval(), kind, processor(clips, sampling_rate=16000))
        with torch.no_grad():
            expected = outputs(model, processor, kind, clips)
        if kind == "tdt":
            losses = tdt_losses(model, processor, [clips[-1], clips[0]])
            losses.sum().backward()
            expected["losses"] = losses.detach().numpy()
            gradients = {name: weight.grad for name, weight in model.named_parameters()}
            (folder / "gradients").mkdir()
            safetensors.torch.save_file(gradients, folder / "gradients/model.safetensors")
        np.savez_compressed(folder / "expected.npz", **expected)
        save(model, processor, kind, folder)
    inputs = {"starts": STARTS, "lengths": LENGTHS, "labels": LABELS, "transformers": transformers.__version__}
    Path(output, "inputs.json").write_text(json.dumps(inputs) + "\n")


if __name__ == "__main__":
    main(sys.argv[1])
