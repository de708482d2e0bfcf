"""Internal: an agent's named models, their target networks, and observation encoding."""

from keras_noisy.networks._boards import has_board
from keras_noisy.networks._builder import JOINED_INPUT, USUAL_WIDTHS, Builder
from keras_noisy.networks._choice import EncoderChoice, checked_encoder
from keras_noisy.networks._encoders import Encoder, has_units
from keras_noisy.networks._image_encoders import ImageEncoder
from keras_noisy.networks._images import (
    background_layer,
    describe_images,
    has_large_image,
    has_screen,
    image_axes,
    is_image,
    is_screen,
)
from keras_noisy.networks._inputs import encoded_shape, one_hot
from keras_noisy.networks._network import (
    Network,
    check_space,
    layers_of,
    require_one_value,
    require_policy,
    require_scores,
)
from keras_noisy.networks._networks import Networks, Target
from keras_noisy.networks._recurrent import Unrolled, require_no_keras_mask
