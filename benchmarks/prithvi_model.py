"""The flood model's architecture at full size, with random weights."""

import sys

import yaml
from harness import CACHE, SHARED, measure

CHIPS = sorted((SHARED / "data/scenes/sen1floods11").glob("*_S2Hand.tif"))
FOLDER = CACHE / "prithvi-300m"


def full_size_model():
    if not (FOLDER / "config.yaml").exists():
        measure(sys.executable, __file__)  # in its own process, whose memory no later measurement inherits
    return FOLDER


def _save():
    import torch

    from mmtool.models.prithvi.config import TaskConfig
    from mmtool.models.prithvi.encoder import position_table
    from mmtool.models.prithvi.network import Network, VersionQuirks

    config = yaml.safe_load((SHARED / "checkpoints/prithvi/a-flood-upernet/config.yaml").read_text())
    arguments = config["model"]["init_args"]["model_args"]
    for name in ("embed_dim", "depth", "num_heads"):
        del arguments[f"backbone_{name}"]
    arguments["decoder_channels"], arguments["necks"][0]["indices"] = 256, [5, 11, 17, 23]
    torch.manual_seed(0)
    network = Network(TaskConfig.parse(config), VersionQuirks()).requires_grad_(False)
    network.encoder.pos_embed[0, 1:] = position_table(1, 14, 14, 1024).flatten(0, 2)
    # Settle the norms and centre the logits, or one class would cover every mask.
    for module in network.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
    noise = torch.randn(2, 6, 1, 1, 1) + torch.randn(2, 6, 1, 14, 14).repeat_interleave(16, 3).repeat_interleave(16, 4)
    network.head["head"][2].bias -= network(noise).mean(dim=(0, 2, 3))
    FOLDER.mkdir(parents=True, exist_ok=True)
    torch.save(
        {"state_dict": {f"model.{key}": value for key, value in network.state_dict().items()}}, FOLDER / "model.pt"
    )
    (FOLDER / "config.yaml").write_text(yaml.safe_dump(config))


if __name__ == "__main__":
    _save()
