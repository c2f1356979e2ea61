"""Writes a pretrained model as a run folder."""

import logging
import os

from rnnt import __version__
from rnnt.errors import Failure, UserError
from rnnt.pretrained.folder import PretrainedFolder
from rnnt.pretrained.opening import open_model
from rnnt.runs.folder import RunFolder
from rnnt.system import files
from rnnt.system.outputs import Outputs, check_folder

_log = logging.getLogger(__name__)

_UNFINISHED = "converting"


def convert(source: str | os.PathLike[str], output: str | os.PathLike[str], overwrite: bool = False) -> None:
    """Writes a run folder that needs neither the source nor the network. Its `run.json` credits the source.

    Args:
        source: `hf://OWNER/NAME[@REVISION]`, or a folder in the layout of `transformers`.
        output: A folder that is new, empty, or left by an earlier conversion.
        overwrite: Allows a folder with other files, though never a run that has been trained.

    Raises:
        UserError: If `output` holds other files, or `source` is no supported model.
        Failure: If the download fails, or the disk is full.
    """
    run, outputs = RunFolder(output), Outputs("convert", overwrite)
    _check_free(run, overwrite)
    outputs.check(run.file("config.gin"))
    model = open_model(source)
    if not isinstance(model, PretrainedFolder):
        raise UserError(
            f"{model.name} is no pretrained model. Give hf://OWNER/NAME, or a folder with a config.json and "
            "model.safetensors. A run folder needs no converting."
        )
    record, (weights, _) = model.record(), model.weights()
    record["source"]["licence"] = _licence(model)
    files.make_dirs(run.path)
    files.write(run.file(_UNFINISHED), "")
    files.remove(run.file("run.json"))
    outputs.write(run.file("config.gin"), model.training_config().text())
    if not record.get("encoder_only"):
        with model.config().active():
            model.build_recipe().tokenizer.save(run.tokenizer)
    run.checkpoints.save(0, weights.with_prefix("weights/"))
    run.write_record({**record, "corpus": None, "versions": {"rnnt": __version__}})
    files.remove(run.file(_UNFINISHED))
    _log.info(
        "Wrote %s. Its weights keep the licence of %s: %s.",
        run.path,
        model.name,
        record["source"]["licence"] or "see its card",
    )


def _check_free(run: RunFolder, overwrite: bool) -> None:
    is_run = files.exists(run.file("run.json"))
    if is_run and (run.record().get("corpus") or any(run.checkpoints.steps())):
        raise UserError(f"{run.path} is a run that has been trained. Choose another --output, or delete it first.")
    check_folder(run.path, is_ours=is_run or files.exists(run.file(_UNFINISHED)), overwrite=overwrite)


def _licence(model: PretrainedFolder) -> str | None:
    try:
        licence = model.licence()
    except Failure as failure:  # The weights may well be cached on a machine without a network.
        _log.warning("%s", str(failure).splitlines()[0])
        licence = None
    if licence is None:
        _log.warning(
            "The licence of %s is not known, so run.json names none. Look it up before you share it.", model.name
        )
    return licence
