"""From a model's name to its config, tokenizer and weights."""

import os

from rnnt.pretrained.tuned_run import TunedRun
from rnnt.runs.folder import ModelFolder


def open_model(name: str | os.PathLike[str]) -> ModelFolder:
    """Opens what `--model_dir`, `INIT_FROM` or `Recognizer.load` was given, for reading.

    Args:
        name: A run folder, `hf://OWNER/NAME[@REVISION]`, or a local folder in the layout of `transformers`.

    Returns:
        A `ModelFolder`. It is a `RunFolder`, which need not exist yet, unless the model is a pretrained one.

    Raises:
        UserError: If a pretrained model does not exist, or is not supported.
        Failure: If its download fails.
    """
    run = TunedRun(name, open_model)
    on_hub = run.path.startswith("hf://")
    if not on_hub and (os.path.exists(run.file("run.json")) or not os.path.exists(run.file("config.json"))):
        return run
    # Only a pretrained model pays for importing the Hub's client.
    from rnnt.pretrained.folder import PretrainedFolder
    from rnnt.pretrained.hub import HubModel

    return PretrainedFolder(HubModel.parse(run.path) if on_hub else run.path)
