"""ASRD's update of the input embeddings."""

from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from vllm_dllm.kernels.switches import enabled

MIN_SQUARED_NORM = 1e-12


def split_centroid(embeds: Tensor, centroid: Tensor) -> tuple[Tensor, Tensor]:
    """The centroid's parts along each embedding and across it. Both are 0 for a zero embedding."""
    norm = (embeds * embeds).sum(-1, keepdim=True)
    share = (centroid * embeds).sum(-1, keepdim=True) / norm.clamp(min=MIN_SQUARED_NORM)
    usable = norm >= MIN_SQUARED_NORM
    parallel = share * usable * embeds
    return parallel, centroid * usable - parallel


def guide_and_probe(
    embeds: Tensor,  # [requests, width, hidden], float32
    centroid: Tensor,  # [requests, 1, hidden]
    blend: Tensor,  # [requests, width]: how far to move towards the centroid
    push: Tensor,  # [requests, width]: how much of its orthogonal part to add
) -> Tensor:
    is_traced = get_proxy_mode() is not None  # the compiler fuses the twin with its neighbours
    if embeds.is_cuda and enabled("embedding") and not is_traced:
        from vllm_dllm.kernels import embedding_triton

        return embedding_triton.guide_and_probe(embeds, centroid, blend, push, MIN_SQUARED_NORM)
    return guide_and_probe_in_torch(embeds, centroid, blend, push)


def guide_and_probe_in_torch(
    embeds: Tensor, centroid: Tensor, blend: Tensor, push: Tensor
) -> Tensor:
    # The result is a weighted sum of the embedding and the centroid, so find the two weights.
    norm = (embeds * embeds).sum(-1)
    push = push * (norm >= MIN_SQUARED_NORM)
    share = (embeds * centroid).sum(-1) / norm.clamp(min=MIN_SQUARED_NORM)
    own, other = 1 - blend - push * share, blend + push
    return (own[..., None] * embeds).addcmul_(other[..., None], centroid)
