"""`Engine`'s weight updates: the server's two-phase commit, for one replica and without a loop."""

import tempfile
from collections.abc import Mapping

import torch
from safetensors.torch import save_file
from torch import Tensor

from outrider.cluster.core.inproc_client import InprocClient
from outrider.configs.errors import RequestError
from outrider.workers import control


def update_weights(client: InprocClient, stage: control.Stage, name: str | None) -> None:
    before = client.core.status
    if "weights" in before.released:
        raise RequestError(control.WEIGHTS_ARE_RELEASED)
    try:
        client.control(stage)
    except RequestError:
        is_cut = client.core.status.num_missing > before.num_missing
        is_cut |= before.version.is_left_mixed(stage, client.paused_version)
        client.control(control.Discard(invalidates=is_cut))
        raise
    client.control(control.Commit(before.version.after(stage, name)))


def update_from_tensors(
    client: InprocClient,
    tensors: Mapping[str, Tensor],
    selector: control.Selector,
    name: str | None,
) -> None:
    """Ranks in other processes get the tensors through a file."""
    for key, tensor in tensors.items():
        if not (isinstance(key, str) and isinstance(tensor, Tensor)):
            raise RequestError(f"{key!r} is not the name of a torch tensor")
    if client.config.topology.world_size == 1:
        update_weights(client, control.StageTensors(dict(tensors), selector), name)
        return
    layout = torch.contiguous_format
    copies = {n: x.detach().to("cpu", copy=True, memory_format=layout) for n, x in tensors.items()}
    with tempfile.TemporaryDirectory() as folder:
        save_file(copies, path := f"{folder}/update.safetensors")
        update_weights(client, control.StageTensors(path, selector), name)
