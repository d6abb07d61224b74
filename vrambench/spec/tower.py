"""A vision tower: the transformer that turns an image's patches into the decoder's tokens."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Tower:
    """Its dimensions, and the largest inputs that its processor lets through."""

    layers: int
    hidden_size: int
    intermediate_size: int
    gated_mlp: bool
    layer_parameters: int
    outer_parameters: int  # the patch and position embeddings, and the projection into the decoder
    patch_elements: int  # the pixel values of one patch
    patches_per_token: int
    output_size: int  # for each token, with the features that are added to later layers
    image_tokens: int  # of the largest image
    token_pixels: int = 0  # the area of one token; 0: `max_pixels` does not apply
    video_tokens: int = 0  # of the largest video, or of one step of it if `long_videos`; 0: it takes none
    long_videos: bool = False  # the processor bounds each frame, and not the whole video
    square_mask: bool = False  # a batch's images are kept apart by a mask over all their patches

    @property
    def parameters(self) -> int:
        """Every element."""
        return self.layers * self.layer_parameters + self.outer_parameters

    @property
    def adapter_width(self) -> int:
        """Adapter elements per unit of rank, with one on each projection of each layer."""
        hidden = self.hidden_size
        return self.layers * (8 * hidden + (2 + self.gated_mlp) * (hidden + self.intermediate_size))
