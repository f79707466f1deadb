"""A step of Adam as one kernel."""

from torch import Tensor

from asyncrl.engine.layout import AdamCall
from asyncrl.engine.library import pack_arguments
from asyncrl.engine.runner import Engine, launch


def adam_step(
    engine: Engine,
    parameters: Tensor,
    gradient: Tensor,
    state: dict[str, Tensor],
    *,
    loss: Tensor,
    lr: Tensor,
    constants: Tensor,
) -> Tensor:
    """Step the flat `parameters`, and return the results that `AdamCall` describes.

    `state` has the `momentum`, the `second_moment` and the count of `steps`.
    """
    if gradient.shape != parameters.shape:
        raise ValueError(f"the gradient has {gradient.numel()} entries, not {parameters.numel()}")
    results = parameters.new_empty(3)
    arrays = state | {
        "parameters": parameters,
        "gradient": gradient.contiguous(),
        "loss": loss.float(),
        "lr": lr.float(),
        "constants": constants,
        "results": results,
    }
    call = AdamCall(parameters.numel(), **{name: x.data_ptr() for name, x in arrays.items()})
    launch(engine.library.adam_step, [pack_arguments(call)])
    return results
