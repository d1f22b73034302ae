"""The loss of each trained token in one forward pass."""

from typing import Any

import numpy as np
import torch
from torch.nn import functional

from nodeagent.engine import devices
from nodeagent.engine.examples import Sequence


def token_losses(model: Any, sequences: list[Sequence]) -> torch.Tensor:
    """Returns one fp32 loss for each trained token, in the order of `sequences`."""
    # Padding goes on the right, where causal attention hides it without a mask.
    ids = np.zeros((len(sequences), max(map(len, sequences))), np.int64)
    trained = np.zeros(ids.shape, bool)
    for row, sequence in enumerate(sequences):
        ids[row, : len(sequence)] = sequence.ids
        trained[row, : len(sequence)] = sequence.trained
    tokens = torch.from_numpy(ids).to(model.device)
    predicts = torch.from_numpy(trained[:, 1:]).to(model.device)

    # Only the positions that carry loss reach the vocabulary. Picking them at the head's door leaves the
    # model's own treatment of logits, such as a soft cap, in place.
    hook = model.get_output_embeddings().register_forward_pre_hook(
        lambda _, hidden: hidden[0][predicts][None]
    )
    try:
        with devices.autocast(model.device, model.dtype):
            logits = model(input_ids=tokens[:, :-1], use_cache=False).logits[0]
    finally:
        hook.remove()
    return functional.cross_entropy(logits.float(), tokens[:, 1:][predicts], reduction="none")
