"""Seeded weights that behave like trained ones: no bias is zero, no gain is one, and activations are of size one."""

import torch
from torch import Tensor, nn

_PRODUCTS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.ConvTranspose1d, nn.ConvTranspose2d)


@torch.no_grad()
def seed_weights(model: nn.Module, examples: tuple[Tensor, ...]) -> None:
    """Draw every parameter, then scale each product so that its result on `examples` has a mean square near one."""
    statistics = [(name, x) for name, x in model.named_buffers() if name.endswith(("running_mean", "running_var"))]
    for name, x in [*model.named_parameters(), *statistics]:
        if "bias" in name.rpartition(".")[2] or name.endswith("running_mean"):
            x.normal_(0, 0.1)
        elif x.squeeze().ndim <= 1:
            x.uniform_(0.7, 1.3)
        else:
            x.normal_(0, x[0].numel() ** -0.5)
    for module in model.modules():
        if isinstance(module, nn.Embedding):
            module.weight.normal_(0, 0.5)
        elif isinstance(module, nn.PReLU):
            module.weight.uniform_(0.1, 0.3)

    hooks = [module.register_forward_hook(_rescale) for module in model.modules() if isinstance(module, _PRODUCTS)]
    model(*examples)
    for hook in hooks:
        hook.remove()


def _rescale(module: nn.Module, inputs: tuple[Tensor, ...], result: Tensor) -> Tensor:
    size = result.square().mean().sqrt()
    for parameter in module.parameters():
        parameter /= size
    return result / size
